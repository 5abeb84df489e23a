//! The two ends of a `compute`. In between, a mark in the key's state says that no write has come.

use std::sync::Arc;

use scopeguard::guard;

use super::{Engine, Slot};
use crate::contain::contain;
use crate::expiry::Metadata;
use crate::tags::Watch;
use crate::{Expiry, Key, Value};

/// What [`compute`](crate::Table::compute) is to do with its key.
///
/// ```
/// # tokio_test::block_on(async {
/// use ebbcache::{Change, Table};
/// let table = Table::<&str, u32>::new();
/// let stored = table.compute("tide", |_| async { Ok::<_, ()>(Change::Set(4)) }).await;
/// assert_eq!(stored, Ok(Some(4)));
/// # });
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change<V> {
    /// Nothing.
    Keep,
    /// A [`set`](crate::Table::set).
    Set(V),
    /// A [`set_with`](crate::Table::set_with).
    SetWith(V, Expiry),
    /// A [`delete`](crate::Table::delete).
    Delete,
}

impl<K: Key, V: Value> Engine<K, V> {
    /// Waits for earlier callers with this key. The turn lasts until the result is dropped.
    pub(crate) async fn take_turn(&self, key: &K) -> impl Send + Sync {
        let locks = self.compute_turns.get_or_init(Default::default);
        let lock = Arc::clone(&locks.entry(key.clone()).or_default());
        // The last caller to leave takes the key's lock away.
        let lock = guard(lock, |lock| {
            drop(lock);
            contain(&self.name, || locks.remove_if(key, |_, lock| Arc::strong_count(lock) == 1));
        });
        (Arc::clone(&lock).lock_owned().await, lock)
    }

    /// Gives the live value. The caller has the key's turn.
    pub(crate) fn begin_compute(&self, key: &K) -> Option<V> {
        let hash = self.hash(key);
        let mut writer = self.write(hash);
        writer.edit_state(hash, key, |_, state| state.is_computing = true);
        writer.live(hash, key).map(|(_, slot)| slot.value())
    }

    /// Makes the change unless a write has come first, and gives the live value.
    pub(crate) fn end_compute(
        &self,
        key: &K,
        change: Change<V>,
        watch: Option<&Watch>,
    ) -> Option<V> {
        let (hash, deletes) = (self.hash(key), matches!(change, Change::Delete));
        let mut wanted = match change {
            Change::Keep | Change::Delete => None,
            Change::Set(value) => Some((value, Expiry::DEFAULT)),
            Change::SetWith(value, expiry) => Some((value, expiry)),
        }
        .map(|(value, expiry)| {
            let share = self.share(key, &value);
            self.make_room(Some(share.weight));
            (self.limits(expiry, key, &value), share, key.clone(), value)
        });
        let mut new;
        let mut writer = self.write(hash);
        let stands = writer.end_compute(hash, key);
        let may_store =
            |(_, _, key, value): &mut (_, _, K, V)| stands && !self.is_outdated(watch, key, value);
        if let Some((limits, share, key, value)) = wanted.take_if(may_store) {
            new = Some((key, Slot::new(hash, value, Metadata::new(writer.now, limits))));
            writer.put(&mut new, share);
        } else if stands && deletes {
            writer.delete_unseen(hash, key);
        }
        writer.live(hash, key).map(|(_, slot)| slot.value())
    }
}
