//! Waits for a future on any thread, even one that is running a task.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use crossbeam_utils::sync::{Parker, Unparker};

struct Unpark(Unparker);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Says whether `future` ended within `limit` of real time.
pub(crate) fn block_on(future: impl Future, limit: Duration) -> bool {
    let (mut future, parker, start) = (pin!(future), Parker::new(), Instant::now());
    let waker = Waker::from(Arc::new(Unpark(parker.unparker().clone())));
    while future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
        #[cfg(test)]
        if super::explore::is_exploring() {
            super::yield_now();
            continue;
        }
        let Some(left) = limit.checked_sub(start.elapsed()) else { return false };
        parker.park_timeout(left);
    }
    true
}
