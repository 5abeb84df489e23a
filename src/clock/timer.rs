//! A time limit for a caller, whatever runs it.

use std::cell::Cell;
use std::future::poll_fn;
use std::panic::catch_unwind;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Id};
use tokio::time::sleep;

use super::{NEVER, Tick};

/// The spare timer's thread ends once nobody has used it for up to this long.
const SPARE_LINGERS: Duration = Duration::from_secs(1);

/// How a wait ended.
pub(crate) enum Waited<T> {
    Done(T),
    TimeIsUp,
    /// The caller is now polled on another runtime, and its timer may never fire. It asks again.
    Moved,
}

/// Waits for `future`, for at most `span`.
pub(crate) async fn within<F: Future>(span: Tick, future: F) -> Waited<F::Output> {
    let runtime = current_runtime();
    let limit = Duration::from_micros(span);
    let spare = (span != NEVER && !has_timers()).then(spare_timer);
    let alarm = match &spare {
        None if span == NEVER => None,
        None => Some(sleep(limit)),
        Some(spare) => spare.as_ref().map(|spare| {
            let _entered = spare.enter();
            sleep(limit)
        }),
    };
    let (mut future, mut alarm) = (pin!(future), pin!(alarm));
    poll_fn(|cx| {
        if let Poll::Ready(output) = future.as_mut().poll(cx) {
            return Poll::Ready(Waited::Done(output));
        }
        if current_runtime() != runtime {
            return Poll::Ready(Waited::Moved);
        }
        let alarm = alarm.as_mut().as_pin_mut();
        alarm.map_or(Poll::Pending, |alarm| alarm.poll(cx).map(|()| Waited::TimeIsUp))
    })
    .await
}

pub(crate) fn current_runtime() -> Option<Id> {
    Handle::try_current().ok().map(|runtime| runtime.id())
}

/// Whether this thread is in a runtime that has its timers enabled.
pub(crate) fn has_timers() -> bool {
    thread_local!(static HAS_NONE: Cell<Option<Id>> = const { Cell::new(None) });
    let runtime = current_runtime();
    if runtime.is_none() || runtime == HAS_NONE.get() {
        return false;
    }
    // Tokio has no way to ask: making a timer panics if they are off.
    let has_timers = catch_unwind(|| sleep(Duration::ZERO)).is_ok();
    if !has_timers {
        HAS_NONE.set(runtime);
    }
    has_timers
}

/// A runtime on a thread of its own, for callers that have no timers. `None` if no thread starts.
fn spare_timer() -> Option<Arc<Handle>> {
    static SPARE: Mutex<Weak<Handle>> = Mutex::new(Weak::new());
    let mut spare = SPARE.lock();
    if let Some(running) = spare.upgrade() {
        return Some(running);
    }
    let runtime = Builder::new_current_thread().enable_time().build().ok()?;
    let handle = Arc::new(runtime.handle().clone());
    let own = handle.clone();
    // If the thread does not start, the runtime is dropped here, where it must not block.
    let runtime = scopeguard::guard(runtime, |runtime| runtime.shutdown_background());
    let serve = move || {
        loop {
            runtime.block_on(async { sleep(SPARE_LINGERS).await });
            // Under the lock, so that no caller gets a runtime that is about to end.
            let mut spare = SPARE.lock();
            if Arc::strong_count(&own) == 1 {
                *spare = Weak::new();
                return;
            }
        }
    };
    std::thread::Builder::new().name("ebbcache-timer".into()).spawn(serve).ok()?;
    *spare = Arc::downgrade(&handle);
    Some(handle)
}
