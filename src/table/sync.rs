//! A table's calls for code that is not async.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;

use super::Table;
use crate::engine::Engine;
use crate::hash::Alike;
use crate::{Entry, Equivalent, Expiry, Key, Value};

/// A [`Table`]'s calls without `async`, from [`Table::sync`]. They work on any thread, inside a
/// task, in a `Drop`, and with no runtime. Each follows the rules of the async call with its name,
/// and does its whole job before it returns.
///
/// The rules for [user code](Table#user-code) hold here too: the `Drop` of this table's own keys
/// and values may only look.
///
/// ```
/// use std::time::Duration;
/// let table = ebbcache::Table::new();
/// let tides = table.sync();
/// tides.set("dover", 4);
/// tides.set_with("calais", 5, Duration::from_secs(60));
/// assert!(!tides.set_if_absent("calais", 6, Duration::MAX));
/// assert_eq!(tides.update("dover", |n| n + 2), Some(6));
/// assert_eq!(tides.upsert("ostend", Duration::MAX, |n| n.map_or(1, |n| n + 1)).value, 1);
/// assert!(tides.touch("dover") && tides.expire("dover", Duration::from_secs(5)));
/// assert_eq!((tides.get("dover"), tides.get_equivalent(&"calais")), (Some(6), Some(5)));
/// assert_eq!((tides.delete_if("dover", |n| *n > 9), tides.delete("dover")), (None, Some(6)));
///
/// tides.retain(|_, height| *height > 1);
/// tides.resize(100);
/// assert_eq!(table.len(), 1);
/// tides.clear();
/// assert!(table.is_empty());
/// ```
pub struct SyncTable<'a, K, V> {
    pub(super) engine: &'a Engine<K, V>,
}

impl<K, V> Table<K, V> {
    /// Its calls for code that is not async. [`SyncTable`] has an example.
    #[inline]
    pub fn sync(&self) -> SyncTable<'_, K, V> {
        SyncTable { engine: &self.engine }
    }
}

impl<K: Key, V: Value> SyncTable<'_, K, V> {
    /// The key's live value: see [`Table::get`].
    #[inline]
    pub fn get<Q>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine.access(key, |slot, _| slot.value())
    }

    /// A `get` by anything that stands for a key: see [`Table::get_equivalent`].
    #[inline]
    pub fn get_equivalent<Q: Hash + Equivalent<K> + ?Sized>(&self, key: &Q) -> Option<V> {
        self.engine.access(Alike(key), |slot, _| slot.value())
    }

    /// A `get` without the clone: see [`Table::touch`].
    pub fn touch<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine.access(key, |_, _| ()).is_some()
    }

    /// Stores a new entry, and gives the live value that it replaced: see [`Table::set`].
    #[inline]
    pub fn set(&self, key: K, value: V) -> Option<V> {
        self.engine.set(key, value, Expiry::DEFAULT)
    }

    /// A `set` with its own expiry: see [`Table::set_with`].
    pub fn set_with(&self, key: K, value: V, expiry: impl Into<Expiry>) -> Option<V> {
        self.engine.set(key, value, expiry.into())
    }

    /// Stores an entry unless the key is live: see [`Table::set_if_absent`].
    pub fn set_if_absent(&self, key: K, value: V, expiry: impl Into<Expiry>) -> bool {
        self.engine.set_if_absent(key, value, expiry.into())
    }

    /// Changes a live value atomically: see [`Table::update`].
    pub fn update<Q>(&self, key: &Q, f: impl FnOnce(&V) -> V) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine.update(key, f)
    }

    /// An `update` that makes the entry if the key is not live: see [`Table::upsert`].
    pub fn upsert(
        &self,
        key: K,
        if_new: impl Into<Expiry>,
        f: impl FnOnce(Option<&V>) -> V,
    ) -> Entry<V> {
        self.engine.upsert(key, if_new.into(), f)
    }

    /// Gives a live entry a new expiry: see [`Table::expire`].
    pub fn expire<Q>(&self, key: &Q, expiry: impl Into<Expiry>) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine.expire(key, expiry.into())
    }

    /// Removes the key, and gives its live value: see [`Table::delete`].
    pub fn delete<Q>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.delete_if(key, |_| true)
    }

    /// A `delete`, unless `f` says no to the live value: see [`Table::delete_if`].
    pub fn delete_if<Q>(&self, key: &Q, f: impl FnOnce(&V) -> bool) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine.delete_if(key, f)
    }

    /// Deletes the entries that `keep` says no to: see [`Table::retain`].
    pub fn retain(&self, keep: impl FnMut(&K, &V) -> bool) {
        self.engine.retain(keep).for_each(drop);
    }

    /// Deletes every entry: see [`Table::clear`].
    pub fn clear(&self) {
        self.engine.clear().for_each(drop);
        tracing::debug!(table = &*self.engine.name, "cleared");
    }

    /// Deletes all that has this tag: see [`Table::invalidate_tag`].
    pub fn invalidate_tag(&self, tag: &str) {
        self.engine.invalidate_own_tag(tag).for_each(drop);
    }

    /// Sets the budget, and evicts until it is met: see [`Table::resize`].
    pub fn resize(&self, max: u64) {
        self.engine.resize(max).for_each(drop);
        tracing::debug!(table = &*self.engine.name, max, "resized");
    }
}

impl<K, V> Copy for SyncTable<'_, K, V> {}

impl<K, V> Clone for SyncTable<'_, K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> fmt::Debug for SyncTable<'_, K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SyncTable").field("name", &self.engine.name).finish_non_exhaustive()
    }
}
