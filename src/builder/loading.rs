//! The settings that say how a table loads what it misses.

use std::sync::Arc;
use std::time::Duration;

use super::{Builder, WithLoader};
use crate::clock;
use crate::load::{FnLoader, UserLoader};
use crate::{BatchLoader, BoxError, Key, Loader, Value};

impl<K: Key, V: Value, L> Builder<K, V, L> {
    /// Puts `loader` behind misses. With no bound and no expiry, a local table that has any kind of
    /// loader keeps 100,000 entries: see [`max_entries`](Self::max_entries).
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// use ebbcache::{BoxError, Loader, Table, async_trait};
    ///
    /// struct Prices {
    ///     tax: u32,
    /// }
    ///
    /// #[async_trait]
    /// impl Loader<u32, u32> for Prices {
    ///     async fn load(&self, net: &u32) -> Result<Option<u32>, BoxError> {
    ///         Ok(Some(net + self.tax))
    ///     }
    /// }
    ///
    /// let prices = Table::builder().loader(Prices { tax: 2 }).build();
    /// assert_eq!(prices.get(&10).await?, Some(12));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn loader(self, loader: impl Loader<K, V>) -> Builder<K, V, WithLoader<K, V>> {
        self.with_loader(UserLoader::Single(Arc::new(loader)))
    }

    /// Puts a loader of many keys at once behind misses.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// use ebbcache::{BatchLoader, BoxError, Table, async_trait};
    /// use std::collections::HashMap;
    ///
    /// struct Squares;
    ///
    /// #[async_trait]
    /// impl BatchLoader<u32, u32> for Squares {
    ///     async fn load_many(&self, keys: &[u32]) -> Result<HashMap<u32, u32>, BoxError> {
    ///         Ok(keys.iter().map(|n| (*n, n * n)).collect())
    ///     }
    /// }
    ///
    /// let squares = Table::builder().batch_loader(Squares).build();
    /// assert_eq!(squares.get_many([2, 3]).await?, HashMap::from([(2, 4), (3, 9)]));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn batch_loader(self, loader: impl BatchLoader<K, V>) -> Builder<K, V, WithLoader<K, V>> {
        self.with_loader(UserLoader::Batch(Arc::new(loader), Arc::default()))
    }

    /// Has `f` fetch what the table misses. `f` gives `None` if there is no such key. Its future
    /// runs in a task, so clone a pool or a client into it. End it with `Ok(query.await?)`, which
    /// turns your own error into a [`BoxError`].
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// use std::{collections::HashMap, sync::Arc};
    /// let database = Arc::new(HashMap::from([(1, "dover")]));
    /// let load = move |id: u32| {
    ///     let database = database.clone();
    ///     async move { Ok(database.get(&id).copied()) }
    /// };
    /// let ports = ebbcache::Table::builder().loader_fn(load).build();
    /// assert_eq!((ports.get(&1).await?, ports.get(&2).await?), (Some("dover"), None));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn loader_fn<F>(
        self,
        f: impl Fn(K) -> F + Send + Sync + 'static,
    ) -> Builder<K, V, WithLoader<K, V>>
    where
        F: Future<Output = Result<Option<V>, BoxError>> + Send + 'static,
    {
        self.loader(FnLoader(f))
    }

    fn with_loader(mut self, loader: UserLoader<K, V>) -> Builder<K, V, WithLoader<K, V>> {
        self.settings.has_loader = true;
        self.settings.has_batch_loader = loader.takes_batches();
        let Self { settings, local_ttl, keep_reports_for, link, follows, .. } = self;
        Builder { settings, local_ttl, keep_reports_for, link, follows, loader: WithLoader(loader) }
    }

    /// Drops a load that has taken this long, queueing included, and fails its callers with
    /// `TimedOut`. An [init](crate::Table::get_or_init) is not dropped: a caller that waits for it
    /// takes over. It also limits how long one [`compute`](crate::Table::compute) keeps another
    /// waiting. It is 30 s by default.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use ebbcache::{ErrorKind, Table};
    /// let table = Table::<u32, u32>::builder()
    ///     .load_timeout(std::time::Duration::from_secs(2))
    ///     .max_concurrent_loads(16)
    ///     .loader_fn(|_| std::future::pending())
    ///     .build();
    /// assert_eq!(table.get(&1).await.unwrap_err().kind(), ErrorKind::TimedOut);
    /// # }
    /// ```
    pub fn load_timeout(mut self, d: Duration) -> Self {
        self.settings.loading.timeout = d;
        self
    }

    /// Runs at most `n` loads at once, and at least 1; the rest queue, with misses ahead of
    /// refreshes. A batch is one load, and a load that another of this table's loads needs does not
    /// queue. By default there is no limit.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), ebbcache::Error> {
    /// let (second, start) = (std::time::Duration::from_secs(1), tokio::time::Instant::now());
    /// let slow = move |n: u32| async move {
    ///     tokio::time::sleep(second).await;
    ///     Ok(Some(n))
    /// };
    /// let table = ebbcache::Table::builder().max_concurrent_loads(2).loader_fn(slow).build();
    /// table.get_many(0..6).await?;
    /// assert_eq!(start.elapsed(), 3 * second);
    /// # Ok(()) }
    /// ```
    pub fn max_concurrent_loads(mut self, n: usize) -> Self {
        self.settings.max_concurrent_loads = Some(n.max(1));
        self
    }

    /// Remembers for this long that the loader found nothing. It is off by default. A
    /// shared table remembers it for no longer than [`local_ttl`](Self::local_ttl).
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::<u32, u32>::builder()
    ///     .not_found_ttl(std::time::Duration::from_secs(60))
    ///     .loader_fn(|_| async { Ok(None) })
    ///     .build();
    /// assert_eq!((table.get(&1).await?, table.get(&1).await?), (None, None));
    /// assert_eq!(table.stats().loads, 1);
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    ///
    /// Only calls that can load see remembered misses and errors. They count against the budget:
    ///
    /// - Under `max_entries`, a remembered miss or error counts as one entry.
    /// - Under `max_weight`, it weighs about the bytes that it takes, with its key and message. In
    ///   case your unit is not the byte, it never weighs more than 1/1,024 of the budget, or 1 if
    ///   that is more.
    /// - An error beside a live or stale value weighs nothing, so that it does not evict that
    ///   value.
    pub fn not_found_ttl(mut self, d: Duration) -> Self {
        self.settings.loading.not_found_ttl = clock::span(d);
        self
    }

    /// Answers with a key's last error for this long, without calling the loader. An init rests
    /// for this long too, if a stale value can answer in its place. It is off by default.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::<u32, u32>::builder()
    ///     .error_backoff(std::time::Duration::from_secs(60))
    ///     .loader_fn(|_| async { Err("down".into()) })
    ///     .build();
    /// assert!(table.get(&1).await.is_err() && table.get(&1).await.is_err());
    /// assert_eq!(table.stats().loads, 1);
    /// # });
    /// ```
    pub fn error_backoff(mut self, d: Duration) -> Self {
        self.settings.loading.error_backoff = clock::span(d);
        self
    }

    /// Once an entry is this old, a read that can load gets it at once, and reloads it in the
    /// background. An init reloads it in its own caller instead. It is off by default.
    ///
    /// The new value gets the table's expiry. A failure keeps the value and its deadline, and is
    /// tried again no sooner than [`error_backoff`](Self::error_backoff) and 1 s. `None` deletes
    /// the entry.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// let minute = std::time::Duration::from_secs(60);
    /// let table = ebbcache::Table::builder()
    ///     .refresh_after(minute)
    ///     .loader_fn(|_: u32| async { Ok(Some("new")) })
    ///     .build();
    /// table.set(1, "old").await;
    /// tokio::time::sleep(2 * minute).await;
    /// let mut changes = table.watch(&1);
    /// assert_eq!(table.get(&1).await.unwrap(), Some("old"));
    /// assert_eq!(changes.recv().await.unwrap().value(), Some(&"new"));
    /// # }
    /// ```
    pub fn refresh_after(mut self, d: Duration) -> Self {
        self.settings.loading.refresh_after = clock::span(d);
        self
    }

    /// For this long after its deadline, a value answers callers whose load or init fails. It is
    /// off by default. A value that was deleted, evicted or replaced never answers.
    ///
    /// On a shared table it is an expired copy, so the time counts from the copy's end, which may
    /// be [`local_ttl`](Self::local_ttl).
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// let minute = std::time::Duration::from_secs(60);
    /// let table = ebbcache::Table::builder()
    ///     .stale_if_error(10 * minute)
    ///     .loader_fn(|_: u32| async { Err("down".into()) })
    ///     .build();
    /// table.set_with(1, "old", minute).await;
    /// tokio::time::sleep(2 * minute).await;
    /// let entry = table.get_entry(&1).await.unwrap().unwrap();
    /// assert_eq!((entry.value, entry.stale), ("old", true));
    /// # }
    /// ```
    pub fn stale_if_error(mut self, d: Duration) -> Self {
        self.settings.loading.stale_if_error = clock::span(d);
        self
    }

    /// Once a load has taken this long, callers get the value that
    /// [`stale_if_error`](Self::stale_if_error) keeps, if there is one, and the load goes on. With
    /// zero they get it at once. It is off by default.
    ///
    /// The time counts from the load's start, queueing included, so later callers do not wait
    /// again. A call of `refresh` always waits.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// let second = std::time::Duration::from_secs(1);
    /// let table = ebbcache::Table::builder()
    ///     .stale_if_error(600 * second)
    ///     .stale_if_slow(second)
    ///     .loader_fn(|_: u32| std::future::pending())
    ///     .build();
    /// table.set_with(1, "old", second).await;
    /// tokio::time::sleep(2 * second).await;
    /// let entry = table.get_entry(&1).await.unwrap().unwrap();
    /// assert_eq!((entry.value, entry.stale), ("old", true));
    /// # }
    /// ```
    pub fn stale_if_slow(mut self, d: Duration) -> Self {
        self.settings.loading.stale_if_slow = clock::span(d);
        self
    }

    /// The longest that a miss waits for other callers' misses, to share one call of a
    /// [`BatchLoader`]. It waits only while a batch is running, and only until one ends or its own
    /// is full. It is 1 ms by default. With zero, each caller's keys go by themselves.
    ///
    /// ```
    /// # use ebbcache::{BatchLoader, BoxError, Table, async_trait};
    /// # use std::collections::HashMap;
    /// /// Gives each key the size of its batch.
    /// struct Sizes;
    ///
    /// #[async_trait]
    /// impl BatchLoader<u32, usize> for Sizes {
    ///     async fn load_many(&self, keys: &[u32]) -> Result<HashMap<u32, usize>, BoxError> {
    ///         Ok(keys.iter().map(|key| (*key, keys.len())).collect())
    ///     }
    /// }
    ///
    /// # tokio_test::block_on(async {
    /// let window = std::time::Duration::from_millis(5);
    /// let table = Table::builder().batch_window(window).max_batch(2).batch_loader(Sizes).build();
    /// let sizes = tokio::try_join!(table.get(&1), table.get(&2), table.get(&3), table.get(&4));
    /// assert_eq!(sizes.unwrap(), (Some(1), Some(2), Some(2), Some(1)));
    /// # });
    /// ```
    pub fn batch_window(mut self, d: Duration) -> Self {
        self.settings.batch_window = Some(d);
        self
    }

    /// Gives a [`BatchLoader`] at most `n` keys in a call, and at least 1. By default merging stops
    /// at 1,000 keys, and one `get_many` is never split.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// # use ebbcache::{BatchLoader, BoxError, Table, async_trait};
    /// # use std::collections::HashMap;
    /// # struct Sizes;
    /// # #[async_trait]
    /// # impl BatchLoader<u32, usize> for Sizes {
    /// #     async fn load_many(&self, keys: &[u32]) -> Result<HashMap<u32, usize>, BoxError> {
    /// #         Ok(keys.iter().map(|key| (*key, keys.len())).collect())
    /// #     }
    /// # }
    /// // `Sizes` gives each key the size of its batch.
    /// let table = Table::builder().max_batch(50).batch_loader(Sizes).build();
    /// let sizes = table.get_many(0..200).await?;
    /// assert!(sizes.values().all(|size| *size == 50));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn max_batch(mut self, n: usize) -> Self {
        self.settings.loading.max_batch = Some(n.max(1));
        self
    }
}
