//! Accesses, which count and extend a life, and looks, which do not.

use std::borrow::Borrow;
use std::hash::Hash;
use std::time::Duration;

use super::{Table, cooperate};
use crate::clock::NEVER;
use crate::{Entry, Key, Stats, Ttl, Value};

impl<K: Key, V: Value> Table<K, V> {
    /// The key's live value. It counts as a hit and restarts the entry's idle time.
    ///
    /// Cancelling it has no effect.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// table.set("tide".to_string(), 4).await;
    /// assert_eq!(table.get("tide").await, Some(4));
    /// # });
    /// ```
    #[inline]
    pub async fn get<Q>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ?Sized,
    {
        cooperate().await;
        self.core.access(key, |slot, _| slot.value.clone())
    }

    /// A [`get`](Self::get) without the clone. It says whether the key is live.
    ///
    /// Cancelling it has no effect.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// table.set("tide", 4).await;
    /// assert!(table.touch("tide").await);
    /// assert_eq!(table.peek("tide").unwrap().hits, 1);
    /// # });
    /// ```
    pub async fn touch<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ?Sized,
    {
        cooperate().await;
        self.core.access(key, |_, _| ()).is_some()
    }

    /// The key's live entry, without counting an access. [`Entry`] has an example.
    pub fn peek<Q>(&self, key: &Q) -> Option<Entry<V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ?Sized,
    {
        self.core.look(key, |slot, _| slot.entry(&self.core.clock))
    }

    /// Whether the key is live, without counting an access.
    ///
    /// ```
    /// assert!(!ebbcache::Table::<String, u32>::new().contains("tide"));
    /// ```
    pub fn contains<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ?Sized,
    {
        self.core.look(key, |_, _| ()).is_some()
    }

    /// How long the key has left, or `None` if it is not live. [`Ttl`] has an example.
    pub fn ttl<Q>(&self, key: &Q) -> Option<Ttl>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ?Sized,
    {
        self.core.look(key, |slot, now| match slot.meta.deadline() {
            NEVER => Ttl::Never,
            deadline => Ttl::In(Duration::from_micros(deadline.saturating_sub(now))),
        })
    }

    /// The number of entries. It is exact when nothing is changing, and may count entries that
    /// are due but not yet reclaimed.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// table.set("tide", 4).await;
    /// assert_eq!((table.len(), table.is_empty(), table.weight()), (1, false, 1));
    /// # });
    /// ```
    pub fn len(&self) -> usize {
        self.core.counters.len()
    }

    /// Whether [`len`](Self::len), which has an example, is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The entries' total weight. With no weigher it is [`len`](Self::len), which has an example.
    pub fn weight(&self) -> u64 {
        self.core.weight()
    }

    /// Its counters. [`Stats`] has an example.
    pub fn stats(&self) -> Stats {
        self.core.counters.snapshot()
    }
}
