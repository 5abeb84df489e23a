//! Tables by name.

use std::any::{Any, type_name};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use futures::future::join_all;

use crate::engine::{LinkScope, Measured, invalidate_together};
use crate::pace::run_in_slices;
use crate::stats::Counter;
use crate::table_handle::{SharedTags, TableHandle, TableParts};
use crate::{Builder, Error, ErrorKind, Key, Table, TableInfo, Value};

/// A set of named tables. Clones share them, and a table lives until it is dropped from here.
///
/// It holds no entries itself. What moka calls a `Cache` is a [`Table`] here.
///
/// ```
/// # tokio_test::block_on(async {
/// let cache = ebbcache::Cache::new();
/// cache.table("tides")?.set("dover", 4).await;
/// assert_eq!(cache.table::<&str, i32>("tides")?.get("dover").await, Some(4));
/// assert_eq!(cache.tables()[0].len, 1);
///
/// assert!(cache.drop_table("tides"));
/// assert!(cache.find::<&str, i32>("tides")?.is_none());
/// # Ok::<(), ebbcache::Error>(()) }).unwrap();
/// ```
#[derive(Clone, Default)]
pub struct Cache {
    tables: Arc<RwLock<BTreeMap<String, Arc<Named>>>>,
}

struct Named {
    /// What is in memory.
    local: Arc<dyn Measured>,
    /// The plain `Table` on that engine. A shared table has none, since its writes would be lost.
    table: Option<Box<dyn Any + Send + Sync>>,
    shared: Option<Box<dyn SharedTags>>,
    /// What `table_with` built. `None` for a table made with defaults.
    handle: Option<Box<dyn Any + Send + Sync>>,
    type_name: &'static str,
}

impl Named {
    fn of<K: Key, V: Value, T: TableHandle<K, V>>(handle: T) -> Self {
        let TableParts { table, shared } = handle.parts();
        Self {
            local: table.engine.clone(),
            table: shared.is_none().then(|| Box::new(table) as _),
            shared,
            handle: Some(Box::new(handle)),
            type_name: type_name::<T>(),
        }
    }

    fn local<K: Key, V: Value>(&self, name: &str) -> Result<Table<K, V>, Error> {
        let table = self.table.as_ref().and_then(|table| table.downcast_ref().cloned());
        table.ok_or_else(|| self.mismatch::<Table<K, V>>(name))
    }

    fn mismatch<Asked>(&self, name: &str) -> Error {
        let [held, asked] = [self.type_name, type_name::<Asked>()].map(without_our_paths);
        Error::new(ErrorKind::TypeMismatch, format!("table `{name}` is a {held}, not a {asked}"))
    }
}

/// This crate's modules are private, so their names would only mislead.
fn without_our_paths(type_name: &str) -> String {
    let parts = type_name.split_inclusive(['<', ' ', '(', '[']);
    parts
        .filter_map(|part| match part.starts_with("ebbcache::") {
            true => part.rsplit("::").next(),
            false => Some(part),
        })
        .collect()
}

impl Cache {
    /// An empty set.
    ///
    /// ```
    /// assert!(ebbcache::Cache::new().tables().is_empty());
    /// ```
    pub fn new() -> Self {
        Self::default()
    }

    /// The process's own set.
    ///
    /// ```
    /// use ebbcache::Cache;
    /// let table = Cache::global().table::<String, u32>("tides")?;
    /// assert_eq!(table.name(), "tides");
    /// # Ok::<(), ebbcache::Error>(())
    /// ```
    pub fn global() -> &'static Self {
        static GLOBAL: LazyLock<Cache> = LazyLock::new(Cache::new);
        &GLOBAL
    }

    /// Finds a table, or makes one with defaults. For a loading table's name it gives the plain
    /// table, which calls no loader.
    ///
    /// It fails with `TypeMismatch` if the name has other key or value types, or is that of a
    /// shared table. [`table_with`](Self::table_with) finds one of those.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let cache = ebbcache::Cache::new();
    /// cache.table("tides")?.set("dover", 4).await;
    /// assert_eq!(cache.table::<&str, i32>("tides")?.get("dover").await, Some(4));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn table<K: Key, V: Value>(&self, name: &str) -> Result<Table<K, V>, Error> {
        let build =
            || Named { handle: None, ..Named::of(Table::<K, V>::builder().name(name).build()) };
        self.find_or_add(name, build).local(name)
    }

    /// Finds a table, or builds one if the name is new. `build` runs under no lock, and may run
    /// in several racing callers, which all get the one table that wins.
    ///
    /// It fails with `TypeMismatch` if the name has other types, and with `Config` if
    /// [`table`](Self::table) has already made it with defaults.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let cache = ebbcache::Cache::new();
    /// let doubles = cache.table_with("doubles", |builder| {
    ///     builder.max_entries(100).loader_fn(|n: u32| async move { Ok(Some(n * 2)) }).build()
    /// })?;
    /// assert_eq!(doubles.get(&2).await?, Some(4));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn table_with<K: Key, V: Value, T>(
        &self,
        name: &str,
        build: impl FnOnce(Builder<K, V>) -> T,
    ) -> Result<T, Error>
    where
        T: TableHandle<K, V>,
    {
        let named = self.find_or_add(name, || Named::of(build(Table::builder().name(name))));
        let Some(handle) = &named.handle else {
            named.local::<K, V>(name)?;
            let cause =
                format!("table `{name}` was made with defaults before it was given settings");
            return Err(Error::config(cause));
        };
        handle.downcast_ref().cloned().ok_or_else(|| named.mismatch::<T>(name))
    }

    /// Adds a table that was built elsewhere, such as a shared one, under its own name.
    ///
    /// It fails with `Config` if the table has no name, or another table has that name.
    ///
    /// ```
    /// let cache = ebbcache::Cache::new();
    /// let tides = || ebbcache::Table::<u32, u32>::builder().name("tides").build();
    /// assert!(cache.add(&tides()).is_ok() && cache.add(&tides()).is_err());
    /// assert_eq!(cache.tables()[0].name, "tides");
    /// ```
    pub fn add<K: Key, V: Value, T>(&self, handle: &T) -> Result<(), Error>
    where
        T: TableHandle<K, V>,
    {
        let table = handle.parts().table;
        let name = table.name();
        if name.is_empty() {
            return Err(Error::config("a table needs a name to be in a cache"));
        }
        let held = self.find_or_add(name, || Named::of(handle.clone()));
        if !std::ptr::addr_eq(Arc::as_ptr(&held.local), Arc::as_ptr(&table.engine)) {
            return Err(Error::config(format!("another table is named `{name}`")));
        }
        Ok(())
    }

    /// Finds a table, and never makes one. It fails as [`table`](Self::table) does.
    ///
    /// ```
    /// let cache = ebbcache::Cache::new();
    /// assert!(cache.find::<u32, u32>("tides")?.is_none());
    /// cache.table::<u32, u32>("tides")?;
    /// assert!(cache.find::<u32, u32>("tides")?.is_some());
    /// # Ok::<(), ebbcache::Error>(())
    /// ```
    pub fn find<K: Key, V: Value>(&self, name: &str) -> Result<Option<Table<K, V>>, Error> {
        self.named(name).map(|named| named.local(name)).transpose()
    }

    /// Frees the name, and says whether it was taken. Handles that are out keep working.
    ///
    /// ```
    /// let cache = ebbcache::Cache::new();
    /// cache.table::<u32, u32>("tides")?;
    /// assert!(cache.drop_table("tides") && !cache.drop_table("tides"));
    /// # Ok::<(), ebbcache::Error>(())
    /// ```
    pub fn drop_table(&self, name: &str) -> bool {
        let dropped = self.tables.write().unwrap_or_else(PoisonError::into_inner).remove(name);
        dropped.is_some()
    }

    /// Every table, by name.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let cache = ebbcache::Cache::new();
    /// cache.table("tides")?.set("dover", 4).await;
    /// let info = &cache.tables()[0];
    /// assert_eq!((info.name.as_str(), info.len), ("tides", 1));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn tables(&self) -> Vec<TableInfo> {
        let tables = self.tables.read().unwrap_or_else(PoisonError::into_inner);
        tables.iter().map(|(name, named)| named.local.info(name)).collect()
    }

    /// One [`Table::invalidate_tag`] over all its tables that have tags, and for linked and shared
    /// ones on every node. No table keeps a loaded value with the tag that was made from an entry
    /// which this call removes from another, unless the two are on different stores.
    ///
    /// It can fail only if it has a shared table. The local tables are then done all the same, and
    /// the node repeats the rest when it can.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let cache = ebbcache::Cache::new();
    /// let by_owner = |builder: ebbcache::Builder<u32, String>| {
    ///     builder.tags_by(|_, owner| [owner.clone()]).build()
    /// };
    /// let carts = cache.table_with("carts", by_owner)?;
    /// let orders = cache.table_with("orders", by_owner)?;
    /// carts.set(1, "acme".into()).await;
    /// orders.set(2, "acme".into()).await;
    /// cache.invalidate_tag("acme").await?;
    /// assert!(carts.is_empty() && orders.is_empty());
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn invalidate_tag(&self, tag: &str) -> Result<(), Error> {
        let tables = self.tables.read().unwrap_or_else(PoisonError::into_inner).clone();
        let local = tables.values().filter(|named| named.shared.is_none());
        let shared = Vec::from_iter(tables.values().filter_map(|named| named.shared.as_deref()));
        let local = Vec::from_iter(local.map(|named| named.local.clone()));
        let mut links = Vec::new();
        for (table, link) in local.iter().filter_map(|it| Some((it, it.link_for_tag(tag)?))) {
            table.counters().add(Counter::InvalidationsSent, 1);
            links.push(link);
        }
        let tell_other_nodes = || {
            if let Some(first) = links.first() {
                first.send_together(&links, &LinkScope::Tag(tag.into()));
            }
        };
        scopeguard::defer!(tell_other_nodes());
        let Some(first) = shared.first() else {
            run_in_slices(invalidate_together(local, tag)).await;
            return Ok(());
        };
        // Each kind of value may be made from the other. So the local entries go first, and the tag
        // stays under way in their tables until the shared ones have gone.
        let _under_way = Vec::from_iter(local.iter().filter_map(|table| table.begin_tag(tag)));
        let in_stores = first.invalidate_in_all(&shared, tag);
        run_in_slices(invalidate_together(local, tag)).await;
        // No tag stays under way on other nodes, so their linked tables hear it before and after.
        tell_other_nodes();
        join_all(links.iter().map(|link| link.flush())).await;
        in_stores.await
    }

    fn named(&self, name: &str) -> Option<Arc<Named>> {
        self.tables.read().unwrap_or_else(PoisonError::into_inner).get(name).cloned()
    }

    fn find_or_add(&self, name: &str, build: impl FnOnce() -> Named) -> Arc<Named> {
        self.named(name).unwrap_or_else(|| {
            // A table that loses the race is dropped after the lock, since its values may use us.
            let built = Arc::new(build());
            let mut tables = self.tables.write().unwrap_or_else(PoisonError::into_inner);
            tables.entry(name.into()).or_insert_with(|| built.clone()).clone()
        })
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("tables", &self.tables()).finish()
    }
}
