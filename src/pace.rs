//! How async calls let other tasks run.

use std::task::{Poll, ready};

use tokio::task::coop;

/// Entries handled between yields. A smaller job is done in one poll.
pub(crate) const ENTRIES_PER_YIELD: usize = 4_096;

/// A job for `run_in_slices`.
pub(crate) type Steps = Box<dyn Iterator<Item = usize> + Send>;

/// Spends one unit of the task's cooperative budget, and yields when there is none left.
#[inline]
pub(crate) fn cooperate() -> impl Future<Output = ()> {
    std::future::poll_fn(|cx| {
        let unit = ready!(coop::poll_proceed(cx));
        unit.made_progress();
        // Its `Drop` now does nothing, and is a call that cannot be inlined.
        std::mem::forget(unit);
        Poll::Ready(())
    })
}

/// Gives back the result of a write that has already taken effect.
#[inline]
pub(crate) async fn cooperate_after<T>(result: T) -> T {
    cooperate().await;
    result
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
