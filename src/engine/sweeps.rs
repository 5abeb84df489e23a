//! The writes to the whole table that are under way, as loads must know of them.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::hash::KeyHash;
use crate::sync::{AtomicU32, AtomicUsize, Mutex};

/// A load that overlaps a sweep may be made from an entry that the sweep has yet to reach, and be
/// stored in a shard that it has passed. So `clear` and `retain` let none be kept, and
/// `retain_keys` looks at the key of each.
#[derive(Default)]
pub(super) struct Sweeps {
    pub(super) clears: AtomicUsize,
    pub(super) retains: AtomicUsize,
    /// It counts those two.
    pub(super) ended: AtomicU32,
    /// One for each call of `retain_keys`.
    logs: Mutex<Vec<Arc<LoadLog>>>,
    /// The length of `logs`, for a look without the lock.
    log_count: AtomicUsize,
}

impl Sweeps {
    pub(super) fn open_log(&self) -> Arc<LoadLog> {
        let log = Arc::new(LoadLog(Mutex::new(Some(Vec::new()))));
        self.logs.lock().push(log.clone());
        self.log_count.fetch_add(1, SeqCst);
        log
    }

    pub(super) fn drop_log(&self, log: &Arc<LoadLog>) {
        self.log_count.fetch_sub(1, SeqCst);
        self.logs.lock().retain(|other| !Arc::ptr_eq(other, log));
    }

    /// Logs a load that begins, under its shard's lock, and says whether it may be kept.
    #[inline]
    pub(super) fn log_load(&self, hash: KeyHash) -> bool {
        self.log_count.load(SeqCst) == 0 || self.logs.lock().iter().all(|log| log.add(hash))
    }
}

/// The hashes of the loads that have begun. It is `None` once it is closed.
pub(super) struct LoadLog(Mutex<Option<Vec<KeyHash>>>);

impl LoadLog {
    fn add(&self, hash: KeyHash) -> bool {
        self.0.lock().as_mut().map(|hashes| hashes.push(hash)).is_some()
    }

    /// Gives the hashes that were added since the last call. Once it `closes`, no load that begins
    /// is kept, until the log is dropped.
    pub(super) fn take(&self, closes: bool) -> Vec<KeyHash> {
        let next = (!closes).then(Vec::new);
        let mut hashes = std::mem::replace(&mut *self.0.lock(), next).unwrap_or_default();
        hashes.sort_unstable();
        hashes.dedup();
        hashes
    }
}
