//! One shard's events on their way out.

use smallvec::SmallVec;

use super::{Burst, Event};
use crate::hash::KeyHash;
use crate::sync::Mutex;

pub(crate) struct Outbox<K, V> {
    staged: Mutex<Staged<K, V>>,
    /// Held for a whole flush.
    pub(super) sending: Mutex<()>,
}

pub(super) struct Staged<K, V> {
    /// Most writes have one event, which then shares cache lines with its locks.
    pub(super) events: SmallVec<[(KeyHash, Event<K, V>); 1]>,
    /// Another write may flush a bulk job's events, so its burst goes with them.
    pub(super) burst: Burst,
}

impl<K, V> Staged<K, V> {
    fn new() -> Self {
        Self { events: SmallVec::new(), burst: Burst::NONE }
    }
}

impl<K, V> Outbox<K, V> {
    pub(crate) fn new() -> Self {
        Self { staged: Mutex::new(Staged::new()), sending: Mutex::new(()) }
    }

    /// The caller holds the shard's lock.
    pub(crate) fn stage(&self, hash: KeyHash, event: Event<K, V>, burst: Burst) {
        let mut staged = self.staged.lock();
        staged.events.push((hash, event));
        staged.burst = staged.burst.max(burst);
    }

    pub(super) fn take(&self) -> Staged<K, V> {
        std::mem::replace(&mut *self.staged.lock(), Staged::new())
    }
}
