//! An async lock for each key that a change is holding or waiting for.

use std::any::Any;
use std::ops::Deref;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use dashmap::{DashMap, Entry};
use foldhash::fast::RandomState;

use crate::Key;
use crate::catch_panic::catch_panic;
use crate::clock::Tick;
use crate::sync::{Held, LockGroup};

/// A map that has never had more locks than this is not worth shrinking.
const FEW_LOCKS: usize = 64;

pub(crate) struct KeyLocks<K> {
    locks: OnceLock<DashMap<K, Arc<KeyLock>, RandomState>>,
    /// The calls that are using one, and the most that there have been since the map shrank.
    users: AtomicUsize,
    peak: AtomicUsize,
}

#[derive(Default)]
pub(crate) struct KeyLock {
    pub(crate) turn: tokio::sync::Mutex<()>,
    pub(crate) holder: parking_lot::Mutex<Holder>,
}

/// The last `compute` to take a key's lock.
#[derive(Default)]
pub(crate) struct Holder {
    pub(crate) since: Tick,
    /// Its step in a chain of loads.
    pub(crate) step: Option<Weak<dyn Any + Send + Sync>>,
}

impl<K: Key> KeyLocks<K> {
    pub(super) fn new() -> Self {
        Self { locks: OnceLock::new(), users: AtomicUsize::new(0), peak: AtomicUsize::new(0) }
    }

    fn map(&self) -> &DashMap<K, Arc<KeyLock>, RandomState> {
        self.locks.get_or_init(DashMap::default)
    }

    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.map().is_empty()
    }

    /// The key's lock, not yet taken. The last user to drop it takes it out of the map.
    pub(crate) fn get(
        &self,
        key: &K,
        table: &str,
        group: LockGroup,
    ) -> impl Deref<Target = Arc<KeyLock>> + Send + Sync {
        let Self { users, peak, .. } = self;
        // The clone is user code, which may call the table.
        let owned = key.clone();
        let held = Held::new(group);
        let (lock, spare_key) = match self.map().entry(owned) {
            Entry::Occupied(found) => (found.get().clone(), Some(found.into_key())),
            Entry::Vacant(room) => (room.insert(Arc::default()).clone(), None),
        };
        drop(held);
        catch_panic(table, || drop(spare_key));
        peak.fetch_max(users.fetch_add(1, Relaxed) + 1, Relaxed);
        scopeguard::guard(lock, move |lock| {
            drop(lock);
            let left = users.fetch_sub(1, Relaxed) - 1;
            catch_panic(table, || {
                let _removed;
                let _held = Held::new(group);
                _removed = self.map().remove_if(key, |_, lock| Arc::strong_count(lock) == 1);
                if left * 8 + FEW_LOCKS < peak.load(Relaxed) {
                    peak.store(left, Relaxed);
                    self.map().shrink_to_fit();
                }
            });
        })
    }
}
