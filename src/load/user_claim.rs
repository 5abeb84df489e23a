//! A claim in the user's hands: an init whose code is not in a closure.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::{Arc, OnceLock};

use super::landing::{Landing, Sent};
use super::{InitSource, Pass, Reader, sure};
use crate::clock::Tick;
use crate::engine::{Engine, KeyState, Slot, Tether};
use crate::pace::{cooperate, cooperate_briefly};
use crate::stats::Counter;
use crate::{Error, Expiry, Key, Value};

/// The right to load a missing key, from [`get_or_claim`](crate::Table::get_or_claim). Other
/// callers wait while you hold it. End it with [`fill`](Self::fill) or [`pass`](Self::pass).
///
/// A write to the key beats it: the callers that are waiting get its value, and the table does not
/// keep that. If it is dropped, or held past [`load_timeout`](crate::Builder::load_timeout), one of
/// them takes over. It may move to another task, and does not keep its table alive.
///
/// ```
/// # tokio_test::block_on(async {
/// let pages = ebbcache::Table::<String, &str>::new();
/// let claim = pages.get_or_claim("/").await.unwrap_err();
/// pages.delete("/").await; // The page changes while it is being rendered.
/// claim.fill("old").await;
/// assert!(!pages.contains("/"));
/// # });
/// ```
#[must_use = "dropping a claim stores nothing"]
pub struct Claim<K: Key, V: Value>(Box<Claimed<K, V>>);

/// It is boxed, so that the result of a hit is no larger than it must be.
struct Claimed<K: Key, V: Value> {
    landing: Landing<K, V>,
    tether: Arc<Tether<K, V>>,
    key: K,
    started: Tick,
    /// The key had a live value, which was due for a refresh.
    is_refresh: bool,
    /// What `stale` has lent out.
    stale: OnceLock<Slot<V>>,
}

impl<K: Key, V: Value> Claim<K, V> {
    /// Gives the value to the callers that wait, and stores it unless a write has beaten the claim.
    /// On a shared table it waits for the store.
    ///
    /// Once it has been polled, cancelling it does not stop that. Before then it drops the claim.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let tides = ebbcache::Table::<String, u32>::new();
    /// tides.get_or_claim("dover").await.unwrap_err().fill(4).await;
    /// assert_eq!(tides.get("dover").await, Some(4));
    /// # });
    /// ```
    pub async fn fill(self, value: V) {
        self.fill_with(value, Expiry::DEFAULT).await;
    }

    /// A [`fill`](Self::fill) with its own expiry.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// let minute = std::time::Duration::from_secs(60);
    /// let tides = ebbcache::Table::<String, u32>::new();
    /// tides.get_or_claim("dover").await.unwrap_err().fill_with(4, minute).await;
    /// assert_eq!(tides.ttl("dover"), Some(ebbcache::Ttl::In(minute)));
    /// # }
    /// ```
    pub async fn fill_with(self, value: V, expiry: impl Into<Expiry>) {
        if let Some(sent) = self.end(Ok(value), expiry.into()) {
            sent.landed().await;
        }
        cooperate().await;
    }

    /// Says that this answer cannot be cached or shared. Every caller that waits gets a claim at
    /// once, where dropping this one would let them go one at a time. At most one of their values
    /// is kept.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let pages = ebbcache::Table::<String, &str>::new();
    /// let claim = pages.get_or_claim("/me").await.unwrap_err();
    /// let wait = || pages.get_or_claim("/me");
    /// let (first, second, ()) = futures::join!(wait(), wait(), async { claim.pass() });
    /// assert!(first.is_err() && second.is_err());
    /// # });
    /// ```
    pub fn pass(self) {
        self.end(Err(Pass::error()), Expiry::DEFAULT);
    }

    /// A value to answer with if your load fails: the expired one that
    /// [`stale_if_error`](crate::Builder::stale_if_error) has kept, or the one that
    /// [`refresh_after`](crate::Builder::refresh_after) wants renewed. It is `None` once that value
    /// has been invalidated.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// let minute = std::time::Duration::from_secs(60);
    /// let tides = ebbcache::Table::builder().stale_if_error(10 * minute).build();
    /// tides.set_with(1, "old", minute).await;
    /// tokio::time::sleep(2 * minute).await;
    /// let claim = tides.get_or_claim(&1).await.unwrap_err();
    /// assert_eq!(claim.stale(), Some(&"old"));
    /// tides.delete(&1).await;
    /// assert_eq!(claim.stale(), None);
    /// # }
    /// ```
    pub fn stale(&self) -> Option<&V> {
        let Claimed { landing, tether, key, is_refresh, stale, .. } = &*self.0;
        let engine = tether.engine.upgrade()?;
        let hash = engine.hash(key);
        let mut writer = engine.write(hash);
        let is_renewing = *is_refresh && writer.state_of(hash, landing.flight()).is_some();
        let held = match writer.live(hash, key) {
            Some((_, live)) => is_renewing.then_some(live),
            None => writer.state(hash, key).and_then(KeyState::stale),
        }?;
        let lent = stale.get_or_init(|| held.clone());
        (lent.meta.created() == held.meta.created()).then_some(&lent.value)
    }

    /// `None` if the table is gone.
    fn end(self, answer: Result<V, Error>, expiry: Expiry) -> Option<Sent<V>> {
        let Claimed { landing, tether, started, .. } = *self.0;
        let engine = tether.engine.upgrade()?;
        engine.counters.add(Counter::LoadMicros, engine.clock.recent().saturating_sub(started));
        Some(landing.send(&engine, answer, expiry))
    }

    fn new(engine: &Engine<K, V>, key: K, landing: Landing<K, V>, is_refresh: bool) -> Self {
        engine.counters.add(Counter::Loads, 1);
        let (tether, started) = (engine.tether(), landing.started(engine));
        Self(Box::new(Claimed {
            landing,
            tether,
            key,
            started,
            is_refresh,
            stale: OnceLock::new(),
        }))
    }
}

impl<K: Key, V: Value> fmt::Debug for Claim<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim").field("table", &self.0.tether.name).finish_non_exhaustive()
    }
}

/// For a source whose terms name `Pass`.
impl<K: Key, V: Value, S: InitSource<K, V>> Reader<'_, K, V, S> {
    #[expect(clippy::manual_async_fn, reason = "an `async fn` would hold its arguments twice")]
    #[inline]
    pub(crate) fn read_or_claim<Q>(self, key: &Q) -> impl Future<Output = Result<V, Claim<K, V>>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        async move {
            cooperate_briefly().await;
            // Boxed, so that a hit's future stays small.
            let claiming = match self.hit(key, Slot::value) {
                Some((value, false)) => return Ok(value),
                old => Box::pin(self.claim(key.to_owned().into(), old.map(|(old, _)| old))),
            };
            claiming.await
        }
    }

    async fn claim(mut self, key: K, mut old: Option<V>) -> Result<V, Claim<K, V>> {
        match self.take_turn(&key, &mut old).await {
            Continue(landing) => Err(Claim::new(self.engine, key, landing, old.is_some())),
            Break(result) => Ok(sure(result)),
        }
    }
}
