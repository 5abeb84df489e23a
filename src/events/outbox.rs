//! One shard's events on their way to filtered subscriptions and watches.

use smallvec::SmallVec;

use super::{Burst, PackedEvent};
use crate::hash::KeyHash;
use crate::sync::Mutex;

pub(crate) struct Outbox<K, V> {
    staged: Mutex<Staged<K, V>>,
    /// Held for a whole flush.
    pub(super) sending: Mutex<()>,
}

pub(super) struct Staged<K, V> {
    /// Most writes have one event, which then shares cache lines with its locks.
    pub(super) events: SmallVec<[(KeyHash, PackedEvent<K, V>); 1]>,
    /// Another write may flush a bulk job's events, so its burst goes with them.
    pub(super) burst: Burst,
}

impl<K, V> Staged<K, V> {
    fn new() -> Self {
        Self { events: SmallVec::new(), burst: Burst::NONE }
    }
}

impl<K, V> Default for Outbox<K, V> {
    fn default() -> Self {
        Self { staged: Mutex::new(Staged::new()), sending: Mutex::new(()) }
    }
}

impl<K, V> Outbox<K, V> {
    /// The caller holds the shard's lock.
    pub(super) fn stage(&self, hash: KeyHash, event: PackedEvent<K, V>, burst: Burst) {
        let mut staged = self.staged.lock();
        staged.events.push((hash, event));
        staged.burst = staged.burst.max(burst);
    }

    pub(super) fn take(&self) -> Staged<K, V> {
        std::mem::replace(&mut *self.staged.lock(), Staged::new())
    }
}
