//! A node's pool of connections to PostgreSQL, and what it knows of the server.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant, SystemTime};

use deadpool::managed::{Object, Pool, QueueMode};
use parking_lot::Mutex;
use scopeguard::{ScopeGuard, guard};
use tokio::sync::Notify;
use tokio_postgres::Row;

use super::dialer::{Dialer, Greeting};
use super::floor::Floors;
use super::index_tables::IndexTables;
use super::schema::Schema;
use crate::store::contract::{ClockReading, Liveness, Reply, StoreSettings};
use crate::{Error, ErrorKind};

/// For creating the tables and for one sweep, which no caller's request waits on.
pub(super) const UPKEEP_LIMIT: Duration = Duration::from_secs(30);

pub(super) type Pooled = Object<Dialer>;

pub(crate) struct Postgres {
    pub(super) pool: Pool<Dialer>,
    /// Pooled connections that are older than this are not used again.
    recycled: Mutex<Instant>,
    /// What the pool's connections were when they opened.
    is_read_only: AtomicBool,
    pub(super) liveness: Liveness,
    /// From the last connection that opened, or the last look at the feed.
    pub(super) clock: Mutex<Option<ClockReading>>,
    /// This node has logged notices, and other nodes are to be told.
    pub(super) has_logged: Notify,
    pub(super) settings: StoreSettings,
    pub(super) schema: Schema,
    pub(super) index_tables: IndexTables,
    /// The log of invalidated tags is kept like the notices of this prefix, which no store has.
    pub(super) tag_log: String,
    /// The tags that are under way are kept like the entries of this table, which no store has.
    pub(super) tags_under_way: String,
    pub(super) is_cockroach: AtomicBool,
    /// `LISTEN` has worked. With a direct connection, that shows that its session is ours alone.
    pub(super) has_sessions: AtomicBool,
    /// A round trip has failed or was given up, so another node's session may hold its locks.
    pub(super) may_be_blocked: Notify,
    pub(super) floors: Floors,
}

impl Postgres {
    pub(crate) fn new(settings: &StoreSettings) -> Result<Self, Error> {
        let (dialer, url_schema) = Dialer::new(settings)?;
        // The session that answered last is the one whose memory the server still has cached.
        let pool = Pool::builder(dialer)
            .max_size(settings.pool_size)
            .queue_mode(QueueMode::Lifo)
            .build()
            .map_err(|cause| Error::caused(ErrorKind::Config, "cannot make a pool", cause))?;
        Ok(Self {
            pool,
            recycled: Mutex::new(Instant::now()),
            is_read_only: AtomicBool::new(false),
            liveness: Liveness::default(),
            clock: Mutex::new(None),
            has_logged: Notify::new(),
            settings: settings.clone(),
            schema: Schema::new(settings.schema.as_deref().or(url_schema.as_deref()))?,
            index_tables: IndexTables::default(),
            tag_log: format!("{}/tags", settings.prefix),
            tags_under_way: format!("{}{{tags}}", settings.prefix),
            is_cockroach: AtomicBool::new(false),
            has_sessions: AtomicBool::new(false),
            may_be_blocked: Notify::new(),
            floors: Floors::new(settings.timeout),
        })
    }

    pub(super) async fn pooled(&self) -> Reply<Pooled> {
        loop {
            let asked = Instant::now();
            let client = busy(self.pool.get().await?);
            let metrics = *Pooled::metrics(&client);
            let is_current = match metrics.recycle_count {
                0 => self.admits(client.greeting, asked),
                _ => metrics.created >= *self.recycled.lock(),
            };
            if is_current {
                return Ok(ScopeGuard::into_inner(client));
            }
        }
    }

    /// Connections that are in use are closed when they next come out of it.
    pub(super) fn empty_pool(&self) {
        *self.recycled.lock() = Instant::now();
        self.pool.retain(|_, _| false);
    }

    /// The least that the server's clock shows now.
    pub(super) fn server_time(&self) -> Option<SystemTime> {
        self.clock.lock().map(|reading| reading.at(tokio::time::Instant::now()))
    }

    /// The row has just come, and has the server's time in this column.
    pub(super) fn note_time(&self, row: &Row, column: usize) -> Reply<ClockReading> {
        let reading = ClockReading::just_received(row.try_get(column)?);
        *self.clock.lock() = Some(reading);
        Ok(reading)
    }

    /// Whether a new connection may join the pool. One that is read-only beside one that is not
    /// would miss this node's own writes, so the pool starts afresh when they differ.
    fn admits(&self, greeting: Greeting, asked: Instant) -> bool {
        let Greeting { is_read_only, clock, .. } = greeting;
        *self.clock.lock() = Some(clock);
        let mut recycled = self.recycled.lock();
        if asked >= *recycled && self.is_read_only.swap(is_read_only, SeqCst) != is_read_only {
            *recycled = Instant::now();
        }
        let is_current = asked >= *recycled;
        if is_current && is_read_only {
            self.liveness.strayed();
        }
        is_current
    }
}

/// Dropping it closes the connection: a statement that is given up on may still be running there.
pub(super) fn busy(client: Pooled) -> ScopeGuard<Pooled, fn(Pooled)> {
    guard(client, |client| drop(Pooled::take(client)))
}
