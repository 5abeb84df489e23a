//! The code that users put behind misses.

use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use async_trait::async_trait;
use foldhash::fast::RandomState;
use futures::future::BoxFuture;
use smallvec::SmallVec;

use super::outage::Outage;
use crate::sync::Mutex;
use crate::{BoxError, Error, Key, Value};

/// Fetches one key's value from its source.
///
/// ```
/// # tokio_test::block_on(async {
/// use ebbcache::{BoxError, Loader, Table, async_trait};
///
/// struct Lengths;
///
/// #[async_trait]
/// impl Loader<String, usize> for Lengths {
///     async fn load(&self, word: &String) -> Result<Option<usize>, BoxError> {
///         Ok(Some(word.len()))
///     }
/// }
///
/// let table = Table::builder().loader(Lengths).build();
/// assert_eq!(table.get("tide").await.unwrap(), Some(4));
/// # });
/// ```
///
/// It runs in a `load` span, inside its first caller's span.
///
/// A loader may read other tables, and its own through the weak handle from `downgrade`. An
/// `ebbcache::Error` that it returns keeps its kind. Loads that it asks of its own table do not
/// queue under `max_concurrent_loads`.
///
/// A loader that asks for its own key, directly or through other loads, fails at once with `Cycle`.
/// So do separate loads that wait for each other, as far as a search of 256 waits reaches. Tokio
/// does not tell which task spawned another, so a circle through a spawned task ends at
/// `load_timeout`.
#[async_trait]
pub trait Loader<K, V>: Send + Sync + 'static {
    /// The key's value, or `None` if there is no such key. The future is dropped at
    /// [`load_timeout`](crate::Builder::load_timeout), and when the table is.
    async fn load(&self, key: &K) -> Result<Option<V>, BoxError>;
}

/// Fetches many keys' values from their source at once.
///
/// ```
/// # tokio_test::block_on(async {
/// use ebbcache::{BatchLoader, BoxError, Table, async_trait};
/// use std::collections::HashMap;
///
/// struct Halves;
///
/// #[async_trait]
/// impl BatchLoader<u32, u32> for Halves {
///     async fn load_many(&self, keys: &[u32]) -> Result<HashMap<u32, u32>, BoxError> {
///         Ok(keys.iter().filter(|n| *n % 2 == 0).map(|n| (*n, n / 2)).collect())
///     }
/// }
///
/// let table = Table::builder().batch_loader(Halves).build();
/// assert_eq!(table.get_many([2, 3, 4]).await.unwrap(), HashMap::from([(2, 1), (4, 2)]));
/// # });
/// ```
///
/// Each caller has its own `load_timeout`, and a write revokes only its own key. A batch runs in
/// its first caller's span, and callers on different runtimes do not share one. While
/// `max_concurrent_loads` holds a batch back, it goes on filling.
///
/// # When a batch fails
///
/// One caller's malformed key can fail a whole query. That error may quote the key, so no other
/// caller gets it. The table tries a few callers' keys by themselves, and once one of them loads,
/// it splits the rest in halves until the bad keys are alone. One bad key among 100 costs about 15
/// more queries, within `max_concurrent_loads`. A panic is treated in the same way.
///
/// If the tries of four callers in a row fail with the same error, the source counts as down, and
/// the other callers get that error. If the errors differ in any word, their causes included, it
/// takes eight, and the others get a `Loader` error that quotes none of them. Until a query
/// succeeds, failed batches then cost one more try a second.
///
/// The keys of one `get_many` fail together. They are tried apart only if another caller waits for
/// one, or `error_backoff` would remember the error.
///
/// # Batch loaders that use tables
///
/// Lookups that an init or a loader makes side by side merge too, and wait 1 ms at most. So a page
/// that looks up fifty customers inside its init makes two queries.
///
/// A key can be in the very batch that needs it, and two batches can need each other. That key then
/// loads again alone. Only if it then needs itself again is that a `Cycle`.
///
/// A task that the loader spawns looks like any other caller. So once a batch has run for 1 s, or
/// an eighth of `load_timeout` if that is less, the keys that callers have asked for since it began
/// load alone. One more starts each second, and more as these succeed, so a source that is only
/// slow gets few of them. If one fails, the batch has half of the key's remaining time to bring a
/// value. They need a free turn under `max_concurrent_loads`.
#[async_trait]
pub trait BatchLoader<K, V>: Send + Sync + 'static {
    /// The values of `keys`, which are distinct. A key that is left out does not exist, and one
    /// that was not asked for is ignored. The table merges its callers' keys: see
    /// [`batch_window`](crate::Builder::batch_window). If such a batch fails, its keys are tried
    /// again in smaller ones, so that one caller's bad key fails no other.
    ///
    /// The future is dropped at [`load_timeout`](crate::Builder::load_timeout), and when the
    /// table is.
    async fn load_many(&self, keys: &[K]) -> Result<HashMap<K, V>, BoxError>;
}

#[derive(Clone)]
pub(crate) enum UserLoader<K, V> {
    Single(Arc<dyn Loader<K, V>>),
    Batch(Arc<dyn BatchLoader<K, V>>, Arc<Outage>),
    /// A caller's own load, until it begins.
    Once(Arc<Mutex<Option<Load<V>>>>),
}

impl<K: Key, V: Value> UserLoader<K, V> {
    /// A loader for one call: it runs `load`.
    pub(crate) fn once(load: Option<Load<V>>) -> Self {
        Self::Once(Arc::new(Mutex::new(load)))
    }

    pub(crate) fn takes_batches(&self) -> bool {
        matches!(self, Self::Batch(..))
    }

    pub(super) fn outage(&self) -> Option<&Outage> {
        match self {
            Self::Single(_) | Self::Once(_) => None,
            Self::Batch(_, outage) => Some(outage),
        }
    }

    /// A value or `None` for each key, in order.
    pub(super) async fn call(&self, keys: &[K]) -> Result<Values<V>, BoxError> {
        let load = match self {
            Self::Single(loader) => loader.load(&keys[0]),
            Self::Once(load) => load.lock().take().ok_or("a per-call load cannot run twice")?,
            // Boxed, so that the task of a single key stays small.
            Self::Batch(loader, outage) => {
                return Box::pin(call_batch(&**loader, outage, keys)).await;
            }
        };
        Ok([load.await?].into())
    }
}

async fn call_batch<K: Key, V: Value>(
    loader: &dyn BatchLoader<K, V>,
    outage: &Outage,
    keys: &[K],
) -> Result<Values<V>, BoxError> {
    // A key that is written and then missed again while it waits has two claims.
    let mut seen = HashSet::with_capacity_and_hasher(keys.len(), RandomState::default());
    let distinct = Vec::from_iter(keys.iter().filter(|key| seen.insert(*key)).cloned());
    let mut found = loader.load_many(&distinct).await?;
    outage.note_success();
    let has_repeats = distinct.len() < keys.len();
    let value = |key| if has_repeats { found.get(key).cloned() } else { found.remove(key) };
    Ok(keys.iter().map(value).collect())
}

/// A value or `None` for each key of a query, in order.
pub(super) type Values<V> = SmallVec<[Option<V>; 1]>;

pub(crate) type Load<V> = BoxFuture<'static, Result<Option<V>, BoxError>>;

/// A panic in `make` becomes the load's failure, so that it reaches every caller.
pub(crate) fn make_load<V, F>(make: impl FnOnce() -> F) -> Load<V>
where
    F: Future<Output = Result<Option<V>, BoxError>> + Send + 'static,
{
    let made = catch_unwind(AssertUnwindSafe(make)).map_err(Error::from_panic);
    Box::pin(async { made?.await })
}

pub(crate) struct FnLoader<F>(pub(crate) F);

#[async_trait]
impl<K: Key, V: Value, F, Fut> Loader<K, V> for FnLoader<F>
where
    F: Fn(K) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<Option<V>, BoxError>> + Send + 'static,
{
    async fn load(&self, key: &K) -> Result<Option<V>, BoxError> {
        (self.0)(key.clone()).await
    }
}
