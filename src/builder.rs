//! A table's settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;

use crate::engine::{Engine, Settings};
use crate::load::{FnLoader, UserLoader};
use crate::{BatchLoader, BoxError, Expiry, Key, Loader, LoadingTable, Table, Value, clock, tags};

/// A broadcast channel allocates every slot up front.
const MAX_EVENT_BUFFER: usize = 1 << 20;

/// Settings for a new table. None of them panics: a value out of range is clamped.
///
/// ```
/// # tokio_test::block_on(async {
/// use std::time::Duration;
/// let table = ebbcache::Table::builder()
///     .name("tides")
///     .expiry(Duration::from_secs(600))
///     .jitter(0.1)
///     .expiry_workers(2)
///     .event_buffer(4_096)
///     .runtime(tokio::runtime::Handle::current())
///     .max_entries(1)
///     .build();
/// table.set("dover", 4).await;
/// table.set("calais", 5).await;
/// assert_eq!((table.len(), table.get("calais").await), (1, Some(5)));
/// # });
/// ```
#[must_use]
pub struct Builder<K, V, L = NoLoader> {
    pub(crate) settings: Settings<K, V>,
    pub(crate) local_ttl: Duration,
    pub(crate) keep_reports_for: Option<Duration>,
    pub(crate) loader: L,
}

/// The state of a [`Builder`] that builds a [`Table`].
#[derive(Debug)]
pub struct NoLoader(());

/// The state of a [`Builder`] that builds a [`LoadingTable`].
pub struct WithLoader<K, V>(pub(crate) UserLoader<K, V>);

impl<K: Key, V: Value> Table<K, V> {
    /// Settings for a new table. [`Builder`] has an example.
    pub fn builder() -> Builder<K, V> {
        Builder {
            settings: Settings::default(),
            local_ttl: Duration::from_secs(60),
            keep_reports_for: None,
            loader: NoLoader(()),
        }
    }
}

impl<K: Key, V: Value, L> Builder<K, V, L> {
    /// The name in its logs, its errors and a shared store. [`Builder`] has an example.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = name.into();
        self
    }

    /// The expiry of entries that are given none. By default they never expire. [`Expiry`] has
    /// an example.
    pub fn expiry(mut self, default: impl Into<Expiry>) -> Self {
        self.settings.rules.default = default.into();
        self
    }

    /// Chooses the expiry of each set or loaded entry that is given none. [`Expiry::DEFAULT`]
    /// falls back to [`expiry`](Self::expiry). `f` must not call the table.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// use std::time::Duration;
    /// let tokens = ebbcache::Table::builder()
    ///     .expiry_by(|_, seconds: &u64| Duration::from_secs(*seconds).into())
    ///     .build();
    /// tokens.set("spent", 0).await;
    /// tokens.set("good", 60).await;
    /// assert!(!tokens.contains("spent") && tokens.contains("good"));
    /// # });
    /// ```
    pub fn expiry_by(mut self, f: impl Fn(&K, &V) -> Expiry + Send + Sync + 'static) -> Self {
        self.settings.rules.by = Some(Box::new(f));
        self
    }

    /// Shortens each TTL that the table chooses by a random share of up to `fraction`, so that
    /// entries written together do not expire together. It is clamped to 0..=1, and NaN is 0.
    /// [`Builder`] has an example.
    pub fn jitter(mut self, fraction: f64) -> Self {
        self.settings.rules.jitter = if fraction.is_nan() { 0.0 } else { fraction.clamp(0.0, 1.0) };
        self
    }

    /// Caps the tasks that share a large backlog of due entries, the expirer included. It is 4
    /// by default, at least 1, and at most the runtime's worker count. [`Builder`] has an
    /// example.
    pub fn expiry_workers(mut self, n: usize) -> Self {
        self.settings.expiry_workers = n.max(1);
        self
    }

    /// How far a subscriber or a watch may fall behind before it lags. It is 1,024 by default,
    /// and is clamped to 1..=1,048,576. [`subscribe`](Table::subscribe) rounds it up to a power
    /// of two. [`Builder`] has an example.
    pub fn event_buffer(mut self, n: usize) -> Self {
        self.settings.event_buffer = n.clamp(1, MAX_EVENT_BUFFER);
        self
    }

    /// Where the expirer and loads run. By default that is the runtime of the call that starts
    /// them. It needs its timers enabled. [`Builder`] has an example.
    pub fn runtime(mut self, handle: Handle) -> Self {
        self.settings.runtime = Some(handle);
        self
    }

    /// Whether each entry records its [`hits`](crate::Entry::hits) and when it was last
    /// [`accessed`](crate::Entry::accessed). It does by default. Reads are faster without: `hits`
    /// then stays 0, and `accessed` moves only for an entry with an idle limit. Statistics, expiry
    /// and eviction work the same either way.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::builder().track_access(false).build();
    /// table.set("tide", 4).await;
    /// table.get("tide").await;
    /// assert_eq!((table.peek("tide").unwrap().hits, table.stats().hits), (0, 1));
    /// # });
    /// ```
    pub fn track_access(mut self, on: bool) -> Self {
        self.settings.tracks_access = on;
        self
    }

    /// Holds at most `n` entries. It replaces an earlier [`max_weight`](Self::max_weight).
    /// [`Builder`] has an example.
    pub fn max_entries(mut self, n: u64) -> Self {
        (self.settings.max, self.settings.weigher) = (Some(n), None);
        self
    }

    /// Holds entries of at most `max` total weight. One that weighs 0 is never evicted.
    /// `weigher` must not call the table. It replaces an earlier
    /// [`max_entries`](Self::max_entries).
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let pages = ebbcache::Table::builder().max_weight(10, |_, text: &&str| text.len() as u64).build();
    /// pages.set(1, "ebb and").await;
    /// pages.set(2, "flow").await;
    /// assert_eq!((pages.len(), pages.weight()), (1, 4));
    /// # });
    /// ```
    pub fn max_weight(
        mut self,
        max: u64,
        weigher: impl Fn(&K, &V) -> u64 + Send + Sync + 'static,
    ) -> Self {
        self.settings.max = Some(max);
        self.settings.weigher = Some(Box::new(weigher));
        self
    }

    /// Gives each entry tags, at every write, so that [`invalidate_tag`](Table::invalidate_tag)
    /// can delete all that have one. `f` must not call the table.
    ///
    /// An entry may have 64 tags of up to 1 KiB. Past that, a local table evicts it with a
    /// warning, and a shared one fails with `TooLarge`.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let orders = ebbcache::Table::builder()
    ///     .tags_by(|_: &u32, customer: &&str| [format!("customer:{customer}")])
    ///     .build();
    /// orders.set(1, "acme").await;
    /// orders.invalidate_tag("customer:acme").await;
    /// assert!(orders.is_empty());
    /// # });
    /// ```
    pub fn tags_by<I>(mut self, f: impl Fn(&K, &V) -> I + Send + Sync + 'static) -> Self
    where
        I: IntoIterator<Item: Into<String>>,
    {
        self.settings.tags_by = Some(Box::new(move |key, value| tags::collect(f(key, value))));
        self
    }

    /// Drops a load that has taken this long, queueing included, and fails its callers with
    /// `TimedOut`. An [init](Table::get_or_init) is not dropped: a caller that waits for it takes
    /// over. It is 30 s by default.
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

    /// Runs at most `n` loads at once, and at least 1; the rest queue. A batch is one load, and a
    /// load that another of this table's loads needs does not queue. By default there is no
    /// limit. [`load_timeout`](Self::load_timeout) has an example.
    pub fn max_concurrent_loads(mut self, n: usize) -> Self {
        self.settings.max_concurrent_loads = Some(n.max(1));
        self
    }

    /// Remembers for this long that the loader found nothing. It is off by default.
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
    pub fn not_found_ttl(mut self, d: Duration) -> Self {
        self.settings.loading.not_found_ttl = clock::span(d);
        self
    }

    /// Answers with a key's last error for this long, without calling the loader. It is off by
    /// default.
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

    /// A loading read of an entry this old returns it at once and reloads it in the background.
    /// It is off by default.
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

    /// For this long after its deadline, a value answers loading reads whose load fails. It is
    /// off by default. A value that was deleted, evicted or replaced never answers.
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
        self.settings.batch_window = d;
        self
    }

    /// Gives a [`BatchLoader`] at most `n` keys in a call, and at least 1. By default merging
    /// stops at 1,000 keys, and one `get_many` is never split.
    /// [`batch_window`](Self::batch_window) has an example.
    pub fn max_batch(mut self, n: usize) -> Self {
        self.settings.loading.max_batch = Some(n.max(1));
        self
    }

    /// The longest that a shared table keeps a copy in memory, and so the longest that a lost
    /// invalidation can go unnoticed. It is 60 s by default. Other tables ignore it.
    /// `build_shared` has an example.
    pub fn local_ttl(mut self, d: Duration) -> Self {
        self.local_ttl = d;
        self
    }

    /// Makes a shared table's store remember each entry that expires, until a listener from
    /// `expirations` takes it, or for `keep_for`, which is at least 1 s. The store then holds each
    /// value that has a deadline twice. Other tables ignore it. `Expirations` has an example.
    pub fn report_expirations(mut self, keep_for: Duration) -> Self {
        self.keep_reports_for = Some(keep_for.max(Duration::from_secs(1)));
        self
    }

    /// Puts `loader` behind misses. [`Loader`] has an example.
    pub fn loader(self, loader: impl Loader<K, V>) -> Builder<K, V, WithLoader<K, V>> {
        self.with_loader(UserLoader::Single(Arc::new(loader)))
    }

    /// Puts a loader of many keys at once behind misses. [`BatchLoader`] has an example.
    pub fn batch_loader(self, loader: impl BatchLoader<K, V>) -> Builder<K, V, WithLoader<K, V>> {
        self.with_loader(UserLoader::Batch(Arc::new(loader)))
    }

    /// Puts a function behind misses. [`LoadingTable`] has an example.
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
        self.settings.has_batch_loader = loader.takes_batches();
        let Self { settings, local_ttl, keep_reports_for, .. } = self;
        Builder { settings, local_ttl, keep_reports_for, loader: WithLoader(loader) }
    }
}

impl<K: Key, V: Value> Builder<K, V> {
    /// Builds the table. It needs no runtime, so it may run in a `static`. [`Builder`] has an
    /// example.
    pub fn build(self) -> Table<K, V> {
        build_table(self.settings)
    }
}

impl<K: Key, V: Value> Builder<K, V, WithLoader<K, V>> {
    /// Builds the table. It needs no runtime, so it may run in a `static`. [`LoadingTable`] has
    /// an example.
    pub fn build(self) -> LoadingTable<K, V> {
        LoadingTable::new(build_table(self.settings), self.loader.0)
    }
}

pub(crate) fn build_table<K: Key, V: Value>(settings: Settings<K, V>) -> Table<K, V> {
    let table = Table { engine: Engine::new(settings) };
    #[cfg(feature = "metrics")]
    crate::report::track(&table);
    table
}

impl<K, V, L> fmt::Debug for Builder<K, V, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("name", &self.settings.name).finish_non_exhaustive()
    }
}

impl<K, V> fmt::Debug for WithLoader<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WithLoader").finish_non_exhaustive()
    }
}
