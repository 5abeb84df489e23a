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
/// ```
/// let table = ebbcache::Table::new();
/// std::thread::scope(|scope| _ = scope.spawn(|| table.sync().set("tide", 4)));
/// assert_eq!(table.sync().get("tide"), Some(4));
/// ```
pub struct SyncTable<'a, K, V> {
    pub(super) engine: &'a Engine<K, V>,
}

impl<K, V> Table<K, V> {
    /// Its calls for code that is not async.
    ///
    /// ```
    /// let table = ebbcache::Table::new();
    /// table.sync().set("tide", 4);
    /// assert_eq!(table.sync().get("tide"), Some(4));
    /// ```
    #[inline]
    pub fn sync(&self) -> SyncTable<'_, K, V> {
        SyncTable { engine: &self.engine }
    }
}

impl<K: Key, V: Value> SyncTable<'_, K, V> {
    /// The key's live value: see [`Table::get`].
    ///
    /// ```
    /// let table = ebbcache::Table::new();
    /// table.sync().set("tide", 4);
    /// assert_eq!(table.sync().get("tide"), Some(4));
    /// ```
    #[inline]
    pub fn get<Q>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine.access(key, |slot, _| slot.value())
    }

    /// A `get` by anything that stands for a key: see [`Table::get_equivalent`].
    ///
    /// ```
    /// #[derive(Hash)]
    /// struct Berth<'a>(&'a str, u8);
    ///
    /// impl ebbcache::Equivalent<(String, u8)> for Berth<'_> {
    ///     fn equivalent(&self, (port, number): &(String, u8)) -> bool {
    ///         self.0 == port && self.1 == *number
    ///     }
    /// }
    ///
    /// let table = ebbcache::Table::new();
    /// table.sync().set(("dover".to_string(), 2), "ferry");
    /// assert_eq!(table.sync().get_equivalent(&Berth("dover", 2)), Some("ferry"));
    /// ```
    #[inline]
    pub fn get_equivalent<Q: Hash + Equivalent<K> + ?Sized>(&self, key: &Q) -> Option<V> {
        self.engine.access(Alike(key), |slot, _| slot.value())
    }

    /// A `get` without the clone: see [`Table::touch`].
    ///
    /// ```
    /// let table = ebbcache::Table::new();
    /// table.sync().set("tide", 4);
    /// assert!(table.sync().touch("tide") && !table.sync().touch("wind"));
    /// ```
    pub fn touch<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine.access(key, |_, _| ()).is_some()
    }

    /// Stores a new entry, and gives the live value that it replaced: see [`Table::set`].
    ///
    /// ```
    /// let table = ebbcache::Table::new();
    /// table.sync().set("tide", 4);
    /// assert_eq!(table.sync().set("tide", 5), Some(4));
    /// ```
    #[inline]
    pub fn set(&self, key: K, value: V) -> Option<V> {
        self.engine.set(key, value, Expiry::DEFAULT)
    }

    /// A `set` with its own expiry: see [`Table::set_with`].
    ///
    /// ```
    /// let minute = std::time::Duration::from_secs(60);
    /// let table = ebbcache::Table::new();
    /// table.sync().set_with("tide", 4, minute);
    /// assert!(table.peek("tide").unwrap().deadline.is_some());
    /// ```
    pub fn set_with(&self, key: K, value: V, expiry: impl Into<Expiry>) -> Option<V> {
        self.engine.set(key, value, expiry.into())
    }

    /// Stores an entry unless the key is live: see [`Table::set_if_absent`].
    ///
    /// ```
    /// let table = ebbcache::Table::new();
    /// table.sync().set("tide", 4);
    /// assert!(!table.sync().set_if_absent("tide", 5, ebbcache::Expiry::DEFAULT));
    /// ```
    pub fn set_if_absent(&self, key: K, value: V, expiry: impl Into<Expiry>) -> bool {
        self.engine.set_if_absent(key, value, expiry.into())
    }

    /// Changes a live value atomically: see [`Table::update`].
    ///
    /// ```
    /// let table = ebbcache::Table::new();
    /// table.sync().set("tide", 4);
    /// assert_eq!(table.sync().update("tide", |n| n + 1), Some(5));
    /// ```
    pub fn update<Q>(&self, key: &Q, f: impl FnOnce(&V) -> V) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine.update(key, f)
    }

    /// An `update` that makes the entry if the key is not live: see [`Table::upsert`].
    ///
    /// ```
    /// let minute = std::time::Duration::from_secs(60);
    /// let visits = ebbcache::Table::<&str, u32>::new();
    /// let visit = || visits.sync().upsert("/", minute, |n| n.map_or(1, |n| n + 1)).value;
    /// assert_eq!((visit(), visit()), (1, 2));
    /// ```
    pub fn upsert(
        &self,
        key: K,
        if_new: impl Into<Expiry>,
        f: impl FnOnce(Option<&V>) -> V,
    ) -> Entry<V> {
        self.engine.upsert(key, if_new.into(), f)
    }

    /// Gives a live entry a new expiry: see [`Table::expire`].
    ///
    /// ```
    /// let table = ebbcache::Table::new();
    /// table.sync().set("tide", 4);
    /// assert!(table.sync().expire("tide", std::time::Duration::ZERO));
    /// assert!(!table.contains("tide"));
    /// ```
    pub fn expire<Q>(&self, key: &Q, expiry: impl Into<Expiry>) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine.expire(key, expiry.into())
    }

    /// Removes the key, and gives its live value: see [`Table::delete`].
    ///
    /// ```
    /// let table = ebbcache::Table::new();
    /// table.sync().set("tide", 4);
    /// assert_eq!(table.sync().delete("tide"), Some(4));
    /// ```
    pub fn delete<Q>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.delete_if(key, |_| true)
    }

    /// A `delete`, unless `f` says no to the live value: see [`Table::delete_if`].
    ///
    /// ```
    /// let table = ebbcache::Table::new();
    /// table.sync().set("tide", 4);
    /// assert_eq!(table.sync().delete_if("tide", |height| *height > 5), None);
    /// assert!(table.contains("tide"));
    /// ```
    pub fn delete_if<Q>(&self, key: &Q, f: impl FnOnce(&V) -> bool) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.engine.delete_if(key, f)
    }

    /// Deletes the entries that `keep` says no to: see [`Table::retain`].
    ///
    /// ```
    /// let table = ebbcache::Table::new();
    /// table.sync().set("tide", 4);
    /// table.sync().set("flood", 9);
    /// table.sync().retain(|_, height| *height > 5);
    /// assert!(table.contains("flood") && !table.contains("tide"));
    /// ```
    pub fn retain(&self, keep: impl FnMut(&K, &V) -> bool) {
        self.engine.retain(keep).for_each(drop);
    }

    /// Deletes the keys that `keep` says no to: see [`Table::retain_keys`].
    ///
    /// ```
    /// let table = ebbcache::Table::new();
    /// table.sync().set("tide", 4);
    /// table.sync().set("wind", 9);
    /// table.sync().retain_keys(|name| name.starts_with('w'));
    /// assert!(table.contains("wind") && !table.contains("tide"));
    /// ```
    pub fn retain_keys(&self, keep: impl FnMut(&K) -> bool) {
        self.engine.retain_keys(keep).for_each(drop);
    }

    /// Deletes every entry: see [`Table::clear`].
    ///
    /// ```
    /// let table = ebbcache::Table::new();
    /// table.sync().set("tide", 4);
    /// table.sync().clear();
    /// assert!(table.is_empty());
    /// ```
    pub fn clear(&self) {
        self.engine.clear().for_each(drop);
        tracing::debug!(table = &*self.engine.name, "cleared");
    }

    /// Deletes all that has this tag: see [`Table::invalidate_tag`].
    ///
    /// ```
    /// let ports = ebbcache::Table::builder().tags_by(|_, country: &&str| [*country]).build();
    /// ports.sync().set("dover", "uk");
    /// ports.sync().invalidate_tag("uk");
    /// assert!(ports.is_empty());
    /// ```
    pub fn invalidate_tag(&self, tag: &str) {
        self.engine.invalidate_own_tag(tag).for_each(drop);
    }

    /// Sets the budget, and evicts until it is met: see [`Table::resize`].
    ///
    /// ```
    /// let table = ebbcache::Table::new();
    /// table.sync().set("tide", 4);
    /// table.sync().set("wind", 9);
    /// table.sync().resize(1);
    /// assert_eq!(table.len(), 1);
    /// ```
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
