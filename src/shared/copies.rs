//! A shared table's copies, as users see them.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;

use crate::{Entry, Event, Events, Iter, Key, Stats, Table, Ttl, Value};

/// The copies that this node keeps of a [`SharedTable`](crate::SharedTable)'s entries. It has looks,
/// statistics and events, and no writes: only the shared table's own reach the store.
///
/// Its events are about copies, which end sooner than entries do. `Expired` means only that a copy
/// has ended, and another node's write shows as `Deleted`. To learn when an entry ends, use
/// [`expirations`](crate::SharedTable::expirations).
///
/// ```compile_fail,E0599
/// async fn forget(tides: &ebbcache::SharedTable<u32, u32>) {
///     tides.local().delete(&1).await; // Other nodes would keep it.
/// }
/// ```
pub struct Copies<K, V> {
    pub(super) table: Table<K, V>,
}

impl<K: Key, V: Value> Copies<K, V> {
    /// The shared table's name.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// assert_eq!(tides.local().name(), "tides");
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn name(&self) -> &str {
        self.table.name()
    }

    /// The key's copy: see [`Table::peek`].
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// tides.set(1, 4).await?;
    /// assert_eq!(tides.local().peek(&1).unwrap().value, 4);
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn peek<Q>(&self, key: &Q) -> Option<Entry<V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ?Sized,
    {
        self.table.peek(key)
    }

    /// Whether the key has a copy.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// tides.set(1, 4).await?;
    /// assert!(tides.local().contains(&1) && !tides.local().contains(&2));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn contains<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ?Sized,
    {
        self.table.contains(key)
    }

    /// How long the key's copy has left.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// tides.set(1, 4).await?;
    /// assert!(matches!(tides.local().ttl(&1), Some(ebbcache::Ttl::In(_))));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn ttl<Q>(&self, key: &Q) -> Option<Ttl>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ?Sized,
    {
        self.table.ttl(key)
    }

    /// How many copies there are: see [`Table::len`].
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// tides.set(1, 4).await?;
    /// assert_eq!(tides.local().len(), 1);
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Whether there are none.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// assert!(tides.local().is_empty());
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// Their total weight: see [`Table::weight`].
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// tides.set(1, 4).await?;
    /// assert_eq!(tides.local().weight(), 1);
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn weight(&self) -> u64 {
        self.table.weight()
    }

    /// The most that they may weigh: see [`Table::budget`].
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Table::<u32, u32>::builder().name("tides").max_entries(100);
    /// let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// assert_eq!(tides.local().budget(), Some(100));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn budget(&self) -> Option<u64> {
        self.table.budget()
    }

    /// The shared table's counters on this node.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// tides.get(&1).await?;
    /// assert_eq!(tides.local().stats().misses, 1);
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn stats(&self) -> Stats {
        self.table.stats()
    }

    /// The copies, in no order: see [`Table::iter`].
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// tides.set(1, 4).await?;
    /// assert_eq!(tides.local().iter().count(), 1);
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn iter(&self) -> Iter<K, V> {
        self.table.iter()
    }

    /// The `n` copies with the most hits: see [`Table::most_accessed`].
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// tides.set(1, 4).await?;
    /// assert_eq!(tides.local().most_accessed(5)[0].0, 1);
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn most_accessed(&self, n: usize) -> Vec<(K, Entry<V>)> {
        self.table.most_accessed(n)
    }

    /// Every event of the copies: see [`Table::subscribe`].
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// let mut events = tides.local().subscribe();
    /// tides.set(1, 4).await?;
    /// assert_eq!(events.recv().await.unwrap().name(), "added");
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn subscribe(&self) -> Events<K, V> {
        self.table.subscribe()
    }

    /// The events that pass `keep`: see [`Table::subscribe_filtered`].
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// let mut high = tides.local().subscribe_filtered(8, |event| event.value() > Some(&3));
    /// tides.set(1, 4).await?;
    /// assert_eq!(high.recv().await.unwrap().key(), Some(&1));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn subscribe_filtered(
        &self,
        buffer: usize,
        keep: impl Fn(&Event<K, V>) -> bool + Send + Sync + 'static,
    ) -> Events<K, V> {
        self.table.subscribe_filtered(buffer, keep)
    }

    /// The events of one key's copies: see [`Table::watch`].
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// let mut events = tides.local().watch(&1);
    /// tides.set(1, 4).await?;
    /// assert_eq!(events.recv().await.unwrap().value(), Some(&4));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn watch<Q>(&self, key: &Q) -> Events<K, V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ToOwned<Owned: Into<K>> + ?Sized,
    {
        self.table.watch(key)
    }

    /// Changes the budget of the copies, and not the store: see [`Table::resize`].
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// # let tides = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// tides.set(1, 4).await?;
    /// tides.local().resize(0).await;
    /// assert_eq!((tides.local().len(), tides.get(&1).await?), (0, Some(4)));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn resize(&self, max: u64) {
        self.table.resize(max).await;
    }
}

impl<K, V> Clone for Copies<K, V> {
    fn clone(&self) -> Self {
        Self { table: self.table.clone() }
    }
}

impl<K, V> fmt::Debug for Copies<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.table.debug_as("Copies", f)
    }
}
