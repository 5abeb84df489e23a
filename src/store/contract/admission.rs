//! The limit on one table's calls that wait for the store.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::runtime::Handle;

use super::fault::overloaded;
use crate::Error;

const MAX_CALLS: usize = 65_536;
const MAX_BYTES: usize = 512 << 20;
/// A table with fewer calls waiting is not the cause of a backlog in Tokio's queue.
const QUIET_CALLS: usize = 256;

/// Made once, since only a cheap refusal clears a spike.
static FULL: LazyLock<Error> = LazyLock::new(|| overloaded("this table's queue is full"));

#[derive(Default)]
pub(crate) struct Admission {
    /// Keys in the store's queue.
    calls: AtomicUsize,
    bytes: AtomicUsize,
    /// Increments that wait for their key's next round trip, and are not in the queue yet.
    callers: AtomicUsize,
}

impl Admission {
    pub(crate) fn add(&self, calls: usize, bytes: usize) {
        self.calls.fetch_add(calls, Relaxed);
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn remove(&self, calls: usize, bytes: usize) {
        self.calls.fetch_sub(calls, Relaxed);
        self.bytes.fetch_sub(bytes, Relaxed);
    }

    /// Counts a caller until the guard is dropped.
    pub(crate) fn count_caller(&self) -> impl Drop {
        self.callers.fetch_add(1, Relaxed);
        scopeguard::guard(&self.callers, |callers| _ = callers.fetch_sub(1, Relaxed))
    }

    /// For a caller that has just come.
    pub(crate) fn check_caller(&self) -> Result<(), Error> {
        let mut waiting = self.calls.load(Relaxed) + self.callers.load(Relaxed);
        // When the processor is the limit, callers pile up in Tokio's queue instead of ours.
        if waiting >= QUIET_CALLS
            && let Ok(runtime) = Handle::try_current()
        {
            waiting += runtime.metrics().global_queue_depth();
        }
        self.check(waiting)
    }

    /// For a step of a call that was let in. Those who wait for it must not count against it.
    pub(crate) fn check_step(&self) -> Result<(), Error> {
        self.check(self.calls.load(Relaxed))
    }

    fn check(&self, waiting: usize) -> Result<(), Error> {
        if waiting >= MAX_CALLS || self.bytes.load(Relaxed) >= MAX_BYTES {
            return Err(FULL.clone());
        }
        Ok(())
    }
}
