//! What a shared table's handle gives without asking the store.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Weak};

use futures::future::BoxFuture;

use super::node::Node;
use super::{Copies, SharedTable};
use crate::store::contract::Space;
use crate::store::{Store, invalidate_tag_in};
use crate::table_handle::{SharedTags, TableHandle, TableParts};
use crate::{Error, Key, Stats, Value, WeakTable};

impl<K, V> SharedTable<K, V> {
    /// Its name.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// assert_eq!(tides.name(), "tides");
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn name(&self) -> &str {
        self.copies.table.name()
    }

    /// This node's copies, for looks and events.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// tides.set(1, 4).await?;
    /// assert!(tides.local().contains(&1));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn local(&self) -> &Copies<K, V> {
        &self.copies
    }

    /// A handle that does not keep the table alive.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// let weak = tides.downgrade();
    /// drop(tides);
    /// assert!(weak.upgrade().is_none());
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn downgrade(&self) -> WeakSharedTable<K, V> {
        WeakSharedTable { table: self.copies.table.downgrade(), node: Arc::downgrade(&self.node) }
    }
}

impl<K: Key, V: Value> SharedTable<K, V> {
    /// This node's counters for the table.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// tides.set(1, 4).await?;
    /// tides.get(&1).await?;
    /// assert_eq!(tides.stats().hit_ratio(), Some(1.0));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn stats(&self) -> Stats {
        self.copies.stats()
    }
}

impl<K, V> Clone for SharedTable<K, V> {
    fn clone(&self) -> Self {
        Self { copies: self.copies.clone(), node: self.node.clone() }
    }
}

impl<K, V> fmt::Debug for SharedTable<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.copies.table.debug_as("SharedTable", f)
    }
}

struct InStore(Store, Arc<Space>);

impl<K: Key, V: Value> TableHandle<K, V> for SharedTable<K, V> {
    fn parts(&self) -> TableParts<K, V> {
        let place = InStore(self.node.store.clone(), self.node.space.clone());
        TableParts { table: self.copies.table.clone(), shared: Some(Box::new(place)) }
    }
}

impl SharedTags for InStore {
    fn invalidate_in_all<'a>(
        &self,
        tables: &[&dyn SharedTags],
        tag: &'a str,
    ) -> BoxFuture<'a, Result<(), Error>> {
        let tables = tables.iter().filter_map(|table| (*table as &dyn Any).downcast_ref());
        let tagged = tables.filter(|Self(_, space)| space.is_tagged);
        let tagged = tagged.map(|Self(store, space)| (store.clone(), space.clone()));
        Box::pin(invalidate_tag_in(tagged.collect(), tag))
    }
}

/// A handle that does not keep its [`SharedTable`] alive, for use inside values and loaders.
///
/// ```
/// # tokio_test::block_on(async {
/// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
/// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
/// let weak: ebbcache::WeakSharedTable<u32, u32> = tides.downgrade();
/// assert!(weak.upgrade().is_some());
/// # Ok::<(), ebbcache::Error>(()) }).unwrap();
/// ```
pub struct WeakSharedTable<K, V> {
    table: WeakTable<K, V>,
    node: Weak<Node<K, V>>,
}

impl<K, V> WeakSharedTable<K, V> {
    /// The table, if it is still alive.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// tides.downgrade().upgrade().unwrap().set(1, 4).await?;
    /// assert_eq!(tides.get(&1).await?, Some(4));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn upgrade(&self) -> Option<SharedTable<K, V>> {
        let copies = Copies { table: self.table.upgrade()? };
        Some(SharedTable { copies, node: self.node.upgrade()? })
    }
}

impl<K, V> Clone for WeakSharedTable<K, V> {
    fn clone(&self) -> Self {
        Self { table: self.table.clone(), node: self.node.clone() }
    }
}

impl<K, V> fmt::Debug for WeakSharedTable<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WeakSharedTable").finish_non_exhaustive()
    }
}
