//! How async calls let other tasks run.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use tokio::task::coop;

/// Entries handled between yields. A smaller job is done in one poll.
pub(crate) const ENTRIES_PER_YIELD: usize = 4_096;

/// A job for `run_in_slices`.
pub(crate) type Steps = Box<dyn Iterator<Item = usize> + Send>;

/// Tokio's budget is slow to spend beside a hit, so this many brief calls share a unit.
const CALLS_PER_UNIT: u8 = 16;

thread_local!(static PAID_CALLS: Cell<u8> = const { Cell::new(0) });

/// Spends one unit of the task's cooperative budget, and yields when there is none left.
pub(crate) fn cooperate() -> impl Future<Output = ()> {
    std::future::poll_fn(spend)
}

/// A `cooperate` for a call that takes nanoseconds.
#[inline(always)]
pub(crate) fn cooperate_briefly() -> impl Future<Output = ()> {
    BriefCall
}

/// A `poll_fn` would reach the thread-local through a call that is not inlined.
struct BriefCall;

impl Future for BriefCall {
    type Output = ();

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let paid = PAID_CALLS.get();
        if paid == 0 {
            return spend(cx);
        }
        PAID_CALLS.replace(paid - 1);
        Poll::Ready(())
    }
}

/// Has this thread's next brief call spend a unit.
#[inline]
pub(crate) fn charge_next_call() {
    PAID_CALLS.set(0);
}

/// Has this thread's next brief call cost a quarter of a unit.
#[inline]
pub(crate) fn charge_a_quarter() {
    PAID_CALLS.set(PAID_CALLS.get().saturating_sub(CALLS_PER_UNIT / 4 - 1));
}

/// Spends what is left of the task's budget, so that other tasks run before its next call.
#[cold]
pub(crate) fn yield_at_next_call() {
    /// A task's whole budget. One that Tokio does not limit never runs out.
    const UNITS: usize = 128;
    let mut unused = Context::from_waker(Waker::noop());
    for _ in 0..UNITS {
        if !coop::has_budget_remaining() {
            break;
        }
        _ = spend(&mut unused);
    }
    charge_next_call();
}

#[inline(never)]
fn spend(cx: &mut Context<'_>) -> Poll<()> {
    ready!(coop::poll_proceed(cx)).made_progress();
    // Once the budget is gone, the very next call yields.
    PAID_CALLS.set(if coop::has_budget_remaining() { CALLS_PER_UNIT - 1 } else { 0 });
    Poll::Ready(())
}

/// Gives back the result of a write that has already taken effect.
#[inline]
pub(crate) async fn cooperate_after<T>(result: T) -> T {
    cooperate().await;
    result
}

/// Steps that run to their end even if they are dropped, unless one of them has panicked.
pub(crate) fn finishing(steps: impl Iterator<Item = usize>) -> impl Iterator<Item = usize> {
    let mut rest = scopeguard::guard(Some(steps), |rest| {
        // A panic from a `Drop` during another panic would abort the process.
        let finish = AssertUnwindSafe(|| rest.into_iter().flatten().for_each(drop));
        if std::thread::panicking() { _ = catch_unwind(finish) } else { finish() }
    });
    std::iter::from_fn(move || {
        let mut steps = rest.take()?;
        let handled = steps.next()?;
        *rest = Some(steps);
        Some(handled)
    })
}

/// Runs a job to its end. Each step says how many entries it handled.
pub(crate) async fn run_in_slices(steps: impl Iterator<Item = usize>) {
    let mut handled = 0_usize;
    for entries in steps {
        handled = handled.saturating_add(entries);
        if handled >= ENTRIES_PER_YIELD {
            handled = 0;
            tokio::task::yield_now().await;
        }
    }
    cooperate().await;
}
