//! A table with a loader behind its misses.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::fmt;
use std::hash::Hash;
use std::ops::Deref;
use std::sync::{Arc, Weak};

use crate::engine::{Guarantee, Slot};
use crate::load::{Closure, Reader, TableLoader, UserLoader};
use crate::{BoxError, Entry, Error, Key, Table, Value, WeakTable};

/// A [`Table`] that loads what it misses. Every call of `Table` works on it too, and those never
/// use the loader.
///
/// A key has one load at a time, and its value, error, panic or timeout reaches all its callers.
/// A write to the key beats the load: callers that are waiting get the loaded value, and the
/// table does not keep it.
///
/// ```
/// # tokio_test::block_on(async {
/// let squares = ebbcache::Table::builder().loader_fn(|n: u32| async move { Ok(Some(n * n)) }).build();
/// assert_eq!(squares.local().get(&3).await, None);
/// assert_eq!(squares.get(&3).await?, Some(9));
/// assert_eq!(squares.get_entry(&3).await?.unwrap().hits, 1);
/// assert_eq!(squares.delete(&3).await, Some(9));
/// # Ok::<(), ebbcache::Error>(()) }).unwrap();
/// ```
///
/// # Cancelling
///
/// A load runs in its own task. Cancelling a call does not stop it, unless it is still queued by
/// [`max_concurrent_loads`](crate::Builder::max_concurrent_loads) and has no other caller.
///
/// # What revokes a load
///
/// A write *revokes* a load when it beats it. Every call that changes the key revokes its load. So
/// do `delete`, `delete_if` and `update` when they find nothing. `clear` and `retain` revoke every
/// load that overlaps them, since it may be made from an entry that they are about to remove.
/// `retain_keys` revokes only the loads of the keys that it removes.
///
/// Expiry, eviction, `touch` and a `set_if_absent` that loses revoke nothing. Nor does `expire`,
/// until the expiry that it gives is over.
///
/// # Several runtimes
///
/// A load runs on the runtime of the caller that began it, and callers on other runtimes share it.
/// If that runtime ends, they load the key on their own. They do the same if it stands still, as a
/// current-thread runtime does between two calls of `block_on`. That takes up to 2 s to notice, or
/// a quarter of `load_timeout` if that is less. Either way, they wait no longer than `load_timeout`
/// in all. Loads on a runtime that stands still do not count against `max_concurrent_loads`.
///
/// A caller that has no Tokio timers has its time kept by a thread named `ebbcache-timer`, which
/// ends when no such caller is left.
pub struct LoadingTable<K, V> {
    table: Table<K, V>,
    loader: Arc<TableLoader<K, V>>,
}

impl<K: Key, V: Value> LoadingTable<K, V> {
    pub(crate) fn new(table: Table<K, V>, loader: UserLoader<K, V>) -> Self {
        let loader = Arc::new(TableLoader { loader, dispatcher: table.dispatcher.clone() });
        table.engine.attach(loader.clone());
        Self { table, loader }
    }

    fn reader(&self) -> Reader<'_, K, V, &TableLoader<K, V>> {
        Reader::new(&self.engine, &self.loader)
    }

    /// The key's value, loaded if it is not live, or `None` if the loader finds none. Cancelling it
    /// does not stop a load that has started.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Table::builder();
    /// let squares = builder.loader_fn(|n: u32| async move { Ok(Some(n * n)) }).build();
    /// assert_eq!((squares.get(&3).await?, squares.get(&3).await?), (Some(9), Some(9)));
    /// assert_eq!(squares.stats().loads, 1);
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    #[inline]
    pub async fn get<Q>(&self, key: &Q) -> Result<Option<V>, Error>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ToOwned<Owned: Into<K>> + ?Sized,
    {
        self.reader().read(key, Slot::value).await
    }

    /// A [`get`](Self::get) that gives the whole entry, and so shows whether it is stale.
    /// Cancelling it does not stop a load that has started.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Table::builder();
    /// let squares = builder.loader_fn(|n: u32| async move { Ok(Some(n * n)) }).build();
    /// let entry = squares.get_entry(&3).await?.unwrap();
    /// assert_eq!((entry.value, entry.stale), (9, false));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn get_entry<Q>(&self, key: &Q) -> Result<Option<Entry<V>>, Error>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ToOwned<Owned: Into<K>> + ?Sized,
    {
        self.reader().read(key, |slot| self.engine.describe(slot)).await
    }

    /// The values of the keys that exist. Those that are neither cached nor loading are loaded
    /// together. It fails if any key fails, and the rest stay cached.
    ///
    /// Cancelling it does not stop a load that has started.
    ///
    /// With a batch loader it takes up all its missing keys in one step, which does not yield. With
    /// a single-key loader it starts one load for each, and lets other tasks run after every 1,024
    /// keys. `max_concurrent_loads` then spares the source: a queued key has no task, and takes
    /// under 1 KB.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Table::builder();
    /// let squares = builder.loader_fn(|n: u32| async move { Ok(Some(n * n)) }).build();
    /// assert_eq!(squares.get_many([2, 3]).await?, [(2, 4), (3, 9)].into());
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn get_many(
        &self,
        keys: impl IntoIterator<Item = K>,
    ) -> Result<HashMap<K, V>, Error> {
        self.reader().read_many(keys.into_iter().collect()).await
    }

    /// A [`get`](Self::get) that uses `load` in place of the loader, for a load that needs this
    /// call's arguments. Cancelling it does not stop a load that has started.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::builder().loader_fn(|_: u32| async { Ok(Some("usual")) }).build();
    /// assert_eq!(table.get_via(&1, || async { Ok(Some("special")) }).await?, Some("special"));
    /// assert_eq!(table.refresh(&1).await?, Some("usual"));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn get_via<Q, F>(&self, key: &Q, load: impl FnOnce() -> F) -> Result<Option<V>, Error>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ToOwned<Owned: Into<K>> + ?Sized,
        F: Future<Output = Result<Option<V>, BoxError>> + Send + 'static,
    {
        let source =
            Closure { make: Some(load), guarantee: Guarantee::Loads, dispatcher: &self.dispatcher };
        Reader::new(&self.engine, source).read(key, Slot::value).await
    }

    /// Revokes any running load of the key and loads it now. The old value serves meanwhile, and
    /// stays if the load fails.
    ///
    /// Cancelling it does not stop a load that has started.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Table::builder();
    /// let squares = builder.loader_fn(|n: u32| async move { Ok(Some(n * n)) }).build();
    /// squares.set(3, 0).await;
    /// assert_eq!(squares.refresh(&3).await?, Some(9));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn refresh<Q>(&self, key: &Q) -> Result<Option<V>, Error>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ToOwned<Owned: Into<K>> + ?Sized,
    {
        self.reader().reload(key.to_owned().into()).await
    }
}

impl<K, V> LoadingTable<K, V> {
    /// The table without its loader.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Table::builder();
    /// let squares = builder.loader_fn(|n: u32| async move { Ok(Some(n * n)) }).build();
    /// assert_eq!(squares.local().get(&3).await, None);
    /// # });
    /// ```
    pub fn local(&self) -> &Table<K, V> {
        &self.table
    }

    /// A handle that does not keep the table alive.
    ///
    /// ```
    /// let builder = ebbcache::Table::builder();
    /// let squares = builder.loader_fn(|n: u32| async move { Ok(Some(n * n)) }).build();
    /// let weak = squares.downgrade();
    /// drop(squares);
    /// assert!(weak.upgrade().is_none());
    /// ```
    pub fn downgrade(&self) -> WeakLoadingTable<K, V> {
        WeakLoadingTable { table: self.table.downgrade(), loader: Arc::downgrade(&self.loader) }
    }
}

impl<K, V> Deref for LoadingTable<K, V> {
    type Target = Table<K, V>;

    fn deref(&self) -> &Table<K, V> {
        &self.table
    }
}

impl<K, V> AsRef<Table<K, V>> for LoadingTable<K, V> {
    fn as_ref(&self) -> &Table<K, V> {
        &self.table
    }
}

impl<K, V> Clone for LoadingTable<K, V> {
    fn clone(&self) -> Self {
        Self { table: self.table.clone(), loader: self.loader.clone() }
    }
}

impl<K, V> fmt::Debug for LoadingTable<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.table.debug_as("LoadingTable", f)
    }
}

/// A handle that does not keep its [`LoadingTable`] alive, for a loader that uses its own table.
///
/// ```
/// let table = ebbcache::Table::builder().loader_fn(|n: u32| async move { Ok(Some(n)) }).build();
/// let weak = table.downgrade();
/// assert!(weak.upgrade().is_some());
/// drop(table);
/// assert!(weak.upgrade().is_none());
/// ```
pub struct WeakLoadingTable<K, V> {
    table: WeakTable<K, V>,
    loader: Weak<TableLoader<K, V>>,
}

impl<K, V> WeakLoadingTable<K, V> {
    /// The table, if any handle to it is alive.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Table::builder();
    /// let squares = builder.loader_fn(|n: u32| async move { Ok(Some(n * n)) }).build();
    /// let weak = squares.downgrade();
    /// assert_eq!(weak.upgrade().unwrap().get(&3).await?, Some(9));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn upgrade(&self) -> Option<LoadingTable<K, V>> {
        Some(LoadingTable { table: self.table.upgrade()?, loader: self.loader.upgrade()? })
    }
}

impl<K, V> Clone for WeakLoadingTable<K, V> {
    fn clone(&self) -> Self {
        Self { table: self.table.clone(), loader: self.loader.clone() }
    }
}

impl<K, V> fmt::Debug for WeakLoadingTable<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WeakLoadingTable").finish_non_exhaustive()
    }
}
