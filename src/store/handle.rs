//! The handle of a store.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::announcement::Announcement;
use super::contract::{Digest, Invalidation, LogPosition, Operation, Reach, Space, StoreSettings};
use super::feed::Recipient;
use super::memory::Memory;
use super::tier::{self, Tier};
use super::{codec, names};
use crate::Error;
use crate::sync::Mutex;

/// Something with work under way in the store, such as leases, that it hands over when that closes.
pub(crate) trait EndsAtClose: Send + Sync {
    /// It queues its last calls before it returns, so that the close sends them.
    fn end(&self);
}

/// `None` once the store is closed.
type ToEnd = Option<Vec<Weak<dyn EndsAtClose>>>;

/// Where [`SharedTable`](crate::SharedTable)s keep their entries, and how
/// [linked](crate::Builder::link) tables reach each other. Clones share its connections, which
/// close when the last clone and the last table are gone.
///
/// It needs the feature for its server: `redis` or `postgres`. On Redis, its keys start with its
/// [prefix](crate::StoreBuilder::prefix). On PostgreSQL it opens up to six connections of its own,
/// and creates tables whose names start with `ebbcache_`.
///
/// ```
/// # tokio_test::block_on(async {
/// use ebbcache::{ErrorKind, Store, Table};
/// let table = Table::<u32, u32>::builder().name("tides").build_shared(&Store::memory()).await;
/// assert!(table.is_ok());
/// assert_eq!(Store::connect("mysql://localhost").await.unwrap_err().kind(), ErrorKind::Config);
/// # });
/// ```
///
/// # Overload
///
/// Each `Store` has one queue. A lone call leaves it at once. Calls that are waiting together share
/// a round trip: a pipeline or script on Redis, one statement and one commit on SQL. So a busier
/// node sends larger round trips, over the same connections.
///
/// - One node's writes to a key reach the store in order.
/// - The node's own checks of the store, and the renewals of its leases, do not wait behind calls.
/// - `get_many`, `set_many` and `delete_many` queue up to 500 keys or 4 MiB at a time, so they
///   cannot fill the queue.
/// - Once a table's calls are a timeout behind, every other round trip takes its newest. After a
///   spike, most new calls then pass the backlog, which is gone within five timeouts.
/// - A round trip takes up to 1,024 keys or 1 MiB, and less while round trips are slow.
/// - While a table has 256 keys or more waiting, the tasks in the runtime's global queue count
///   towards its limit of 65,536.
/// - While over 1,000 calls wait, the repeats of failed writes slow down to 2,500 keys a second for
///   each table.
///
/// # Outages
///
/// An outage begins when the server cannot be reached, or answers nothing on any connection for a
/// timeout. A round trip that times out while others are answered fails only its own calls. A call,
/// or each step of one that takes several, fails after eight timeouts at most. The pauses between
/// attempts to reconnect grow from 0.1 s to 1 s, or to 5 s if the login is refused.
///
/// While a slot of a Redis Cluster migrates, an atomic change or a write with reports may have to
/// wait for it. It is sent again for two timeouts, and then fails with nothing done.
#[derive(Clone)]
pub struct Store {
    pub(super) tier: Arc<dyn Tier>,
    to_end: Arc<Mutex<ToEnd>>,
    pub(super) prefix: Arc<str>,
    /// A position in the log of tags by which every invalidation has reached this node's copies.
    applied: Arc<AtomicU64>,
}

impl Store {
    /// A store inside this process, for tests. Tables built on its clones act as separate nodes,
    /// and it follows Tokio's paused clock.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let store = ebbcache::Store::memory();
    /// let node = || ebbcache::Table::<u32, u32>::builder().name("tides").build_shared(&store);
    /// let (here, there) = (node().await?, node().await?);
    /// here.set(1, 4).await?;
    /// assert_eq!(there.get(&1).await?, Some(4));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn memory() -> Self {
        Self::new(Arc::new(Memory::new()), StoreSettings::DEFAULT_PREFIX)
    }

    pub(super) fn new(tier: Arc<dyn Tier>, prefix: &str) -> Self {
        Self {
            tier,
            to_end: Arc::new(Mutex::new(Some(Vec::new()))),
            prefix: prefix.into(),
            applied: Arc::default(),
        }
    }

    /// Waits until every write that has returned, on any node, has reached this node's copies. A
    /// read that follows sees those writes. Calls that come together share one round trip. A write
    /// to a linked table counts once its node's [`flush`](Self::flush) has returned.
    ///
    /// It fails with `Store` while [`health`](Self::health) does, or after two timeouts.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let store = ebbcache::Store::memory();
    /// let node = || ebbcache::Table::<u32, u32>::builder().name("tides").build_shared(&store);
    /// let (here, there) = (node().await?, node().await?);
    /// there.set(1, 4).await?;
    /// store.catch_up().await?;
    /// assert_eq!(here.get(&1).await?, Some(4));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn catch_up(&self) -> Result<(), Error> {
        self.tier.catch_up().await?;
        self.tier.feed().settled().await;
        Ok(())
    }

    /// Waits until the store has every invalidation that this node made before the call: those of
    /// [linked](crate::Builder::link) tables, and those that failed on shared tables and are being
    /// repeated. A [`catch_up`](Self::catch_up) that follows, on any node, sees them.
    ///
    /// It fails with `Store` once the store is closed. It also does so, and names the tables, if
    /// five times the [`timeout`](crate::StoreBuilder::timeout) was not enough. The node then goes
    /// on trying.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let store = ebbcache::Store::memory();
    /// let tokens = ebbcache::Table::<u32, u32>::builder().link(&store, "tokens").build();
    /// tokens.delete(&7).await;
    /// store.flush().await?;
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn flush(&self) -> Result<(), Error> {
        self.tier.flush().await
    }

    /// `Ok` while calls and invalidations both work, and otherwise the cause. It makes no round
    /// trip. An overloaded store is healthy. Every node fails it together, so it suits an alert or
    /// a rollout's check better than a load balancer's.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let store = ebbcache::Store::memory();
    /// assert!(store.health().is_ok());
    /// store.close().await?;
    /// assert!(store.health().is_err());
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn health(&self) -> Result<(), Error> {
        self.tier.health()
    }

    /// Sends the calls and invalidations that are still waiting, frees this node's leases, ends
    /// its [`Expirations`](crate::Expirations) and closes the connections, for every clone.
    ///
    /// If the store is down, it gives up after five times the
    /// [`timeout`](crate::StoreBuilder::timeout), which makes 5 s by default. It then fails with
    /// `Store` if an invalidation was not delivered, and names its table. The old values stay in
    /// the store, or on the other nodes of a linked table, until they expire or are deleted.
    ///
    /// Later calls fail as they do in an outage, so loaders and inits still run. Once it has been
    /// polled, cancelling it does not stop it.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let store = ebbcache::Store::memory();
    /// let table = ebbcache::Table::builder().name("tides").build_shared(&store).await?;
    /// assert!(store.health().is_ok());
    /// store.close().await?;
    /// assert!(store.health().is_err() && table.set(1, 4).await.is_err());
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn close(&self) -> Result<(), Error> {
        let to_end = self.to_end.lock().take().unwrap_or_default();
        for holder in to_end.iter().filter_map(Weak::upgrade) {
            holder.end();
        }
        self.tier.close().await
    }
}

/// What tables use.
impl Store {
    pub(crate) fn path(&self, table: &str) -> Result<Arc<str>, Error> {
        Ok(format!("{}:{}", self.prefix, names::escape_table(table)?).into())
    }

    pub(crate) fn digest(&self, tag: &str) -> Digest {
        codec::digest(&self.prefix, tag)
    }

    pub(crate) fn hear_notices(&self, table: &str, recipient: &Arc<dyn Recipient>) {
        self.tier.feed().register_shared(table, recipient);
    }

    pub(crate) fn hear_links(&self, name: &str, recipient: &Arc<dyn Recipient>) {
        self.tier.feed().register_linked(name, recipient);
    }

    pub(crate) fn announce(&self, announcement: Announcement) {
        self.tier.announce(announcement);
    }

    /// Whether the two are clones.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.tier, &other.tier)
    }

    /// If the store is closed already, it ends now.
    pub(crate) fn end_at_close(&self, holder: &Arc<impl EndsAtClose + 'static>) {
        if let Some(to_end) = &mut *self.to_end.lock() {
            // Pruning only when the list would grow keeps the cost constant on average.
            if to_end.len() == to_end.capacity() {
                to_end.retain(|known| known.strong_count() > 0);
            }
            to_end.push(Arc::downgrade(holder) as _);
            return;
        }
        holder.end();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.to_end.lock().is_none()
    }

    /// The operations are for one table, and are queued before the future is first polled.
    pub(crate) fn call<O: Operation>(
        &self,
        operations: Vec<O>,
    ) -> impl Future<Output = Vec<Result<O::Output, Error>>> + Send {
        tier::call(&*self.tier, operations)
    }

    pub(crate) async fn call_one<O: Operation>(&self, operation: O) -> Result<O::Output, Error> {
        tier::call_one(&*self.tier, operation).await
    }

    /// Whether an `Increment` can win.
    pub(crate) fn can_add(&self) -> bool {
        self.tier.can_add()
    }

    /// It ends when a `Checkout` that has found nothing is worth repeating.
    pub(crate) fn wait_for_reports(&self, space: &Space) -> impl Future<Output = ()> + use<'_> {
        self.tier.wait_for_reports(space)
    }

    /// For a call that has failed or was cancelled.
    pub(crate) fn invalidate_later(&self, invalidation: Invalidation, reach: Reach) {
        // A loader can make any of its table's values again, whatever the value itself says.
        let reach = if invalidation.space.has_loader { Reach::All } else { reach };
        self.tier.invalidate_later(invalidation, reach);
    }

    /// For loads that have just seen the log of tags at these positions. Afterwards this node has
    /// no copy that an invalidation which had concluded by then was to remove.
    pub(crate) async fn catch_up_with_tags(&self, positions: &[LogPosition]) {
        let applied = self.applied.load(SeqCst);
        if let Some(position) = positions.iter().rev().find(|position| **position != applied) {
            if self.catch_up().await.is_err() {
                self.tier.feed().drop_all_with_tags();
            }
            self.applied.store(*position, SeqCst);
        }
    }

    /// A call that has waited this long for its turn is refused.
    pub(crate) fn longest_wait(&self) -> Duration {
        self.tier.longest_wait()
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
