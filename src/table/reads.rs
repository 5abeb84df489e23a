//! Accesses, which count and extend a life, and looks, which do not.

use std::borrow::Borrow;
use std::hash::Hash;
use std::time::Duration;

use futures::TryFutureExt;

use super::Table;
use crate::clock::NEVER;
use crate::engine::{Guarantee, Slot};
use crate::load::{Closure, Reader, found};
use crate::pace::cooperate_briefly;
use crate::{BoxError, Entry, Equivalent, Error, Key, Stats, Ttl, Value};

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
        cooperate_briefly().await;
        self.sync().get(key)
    }

    /// A [`get`](Self::get) by anything that stands for a key, so that a compound key need not be
    /// built. It must hash as that key does.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// #[derive(Hash)]
    /// struct Route<'a>(&'a str, &'a str);
    ///
    /// impl ebbcache::Equivalent<(String, String)> for Route<'_> {
    ///     fn equivalent(&self, (from, to): &(String, String)) -> bool {
    ///         self.0 == from && self.1 == to
    ///     }
    /// }
    ///
    /// let minutes = ebbcache::Table::new();
    /// minutes.set(("dover".to_string(), "calais".to_string()), 90).await;
    /// assert_eq!(minutes.get_equivalent(&Route("dover", "calais")).await, Some(90));
    /// # });
    /// ```
    #[inline]
    pub async fn get_equivalent<Q>(&self, key: &Q) -> Option<V>
    where
        Q: Hash + Equivalent<K> + Sync + ?Sized,
    {
        cooperate_briefly().await;
        self.sync().get_equivalent(key)
    }

    /// The key's live value, or else the one that `load` gives, which is then stored. Callers
    /// that miss together share one load, and the builder's loading settings apply.
    ///
    /// The load runs in its own task. Cancelling this call does not stop it, unless it is still
    /// queued and has no other caller.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::<String, u32>::new();
    /// assert_eq!(table.get_or_load("tide", || async { Ok(4) }).await?, 4);
    /// assert_eq!(table.get_or_load("tide", || async { Ok(5) }).await?, 4);
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn get_or_load<Q, F>(&self, key: &Q, load: impl FnOnce() -> F) -> Result<V, Error>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ToOwned<Owned: Into<K>> + ?Sized,
        F: Future<Output = Result<V, BoxError>> + Send + 'static,
    {
        let source = Closure {
            make: Some(|| load().map_ok(Some)),
            guarantee: Guarantee::Finds,
            dispatcher: &self.dispatcher,
        };
        found(Reader::new(&self.engine, source).read(key, Slot::value).await)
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
        cooperate_briefly().await;
        self.sync().touch(key)
    }

    /// The key's live entry, without counting an access.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// table.set("tide", 4).await;
    /// let entry = table.peek("tide").unwrap();
    /// assert_eq!((entry.value, entry.hits), (4, 0));
    /// # });
    /// ```
    pub fn peek<Q>(&self, key: &Q) -> Option<Entry<V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ?Sized,
    {
        self.engine.look(key, |slot, _| self.engine.describe(slot))
    }

    /// Whether the key is live, without counting an access.
    ///
    /// ```
    /// assert!(!ebbcache::Table::<String, u32>::new().contains("tide"));
    /// ```
    #[doc(alias = "contains_key")]
    pub fn contains<Q>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ?Sized,
    {
        self.engine.look(key, |_, _| ()).is_some()
    }

    /// How long the key has left, or `None` if it is not live.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// let minute = std::time::Duration::from_secs(60);
    /// let table = ebbcache::Table::new();
    /// table.set_with("tide", 4, minute).await;
    /// assert_eq!(table.ttl("tide"), Some(ebbcache::Ttl::In(minute)));
    /// # }
    /// ```
    pub fn ttl<Q>(&self, key: &Q) -> Option<Ttl>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ?Sized,
    {
        self.engine.look(key, |slot, now| match slot.meta.deadline() {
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
    /// assert_eq!(table.len(), 1);
    /// # });
    /// ```
    #[doc(alias = "entry_count")]
    pub fn len(&self) -> usize {
        self.engine.counters.len()
    }

    /// Whether [`len`](Self::len) is zero.
    ///
    /// ```
    /// assert!(ebbcache::Table::<String, u32>::new().is_empty());
    /// ```
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How much of its [`budget`](Self::budget) is in use: the table's bytes under `max_bytes`, the
    /// entries' total weight under `max_weight`, and otherwise [`len`](Self::len).
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let weigh = |_: &u32, text: &&str| text.len() as u64;
    /// let pages = ebbcache::Table::builder().max_weight(1_000, weigh).build();
    /// pages.set(1, "ebb and flow").await;
    /// assert_eq!(pages.weight(), 12);
    /// # });
    /// ```
    #[doc(alias = "weighted_size")]
    pub fn weight(&self) -> u64 {
        self.engine.weight()
    }

    /// The most that [`weight`](Self::weight) may be, as it was built or last
    /// [resized](Self::resize). It is `None` if there is no bound.
    ///
    /// ```
    /// let table = ebbcache::Table::<u32, u32>::new();
    /// assert_eq!(table.budget(), None);
    /// table.sync().resize(100);
    /// assert_eq!(table.budget(), Some(100));
    /// ```
    pub fn budget(&self) -> Option<u64> {
        self.engine.bound()
    }

    /// Its counters.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// table.set("tide", 4).await;
    /// table.get("tide").await;
    /// assert_eq!((table.stats().hits, table.stats().misses), (1, 0));
    /// # });
    /// ```
    pub fn stats(&self) -> Stats {
        self.engine.counters.snapshot()
    }
}
