//! The user's handles on a database, and on the rows of one of its tables.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::sync::{Mutex, watch};
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::answers::within;
use super::common::{Common, PollOutcome};
use super::names::Trigger;
use super::poller::Poller;
use super::scripts::WhenBusy;
use super::setup::{self, SETUP_LIMIT};
use super::watch::Watch;
use super::{scripts, upkeep};
use crate::store::SqlConnection;
use crate::store::contract::{PROOF_LIFE, Reply};
use crate::{Error, ErrorKind};

/// Longer than a poll can take, with a reconnection. Only a task that does not run takes this long.
const CATCH_UP_LIMIT: Duration = Duration::from_secs(30);

/// A PostgreSQL database whose commits invalidate tables: see
/// [`Builder::follow`](crate::Builder::follow).
///
/// Clones share one connection and one task. Those end when the last clone, [`Rows`] and following
/// table is dropped.
///
/// A connection that breaks and comes straight back costs no entry. The node briefly opens a second
/// one to trim the log. When the triggers start logging again, after a time with no node, each
/// transaction that was open empties the tables as it ends.
///
/// ```
/// # async fn example(url: &str) -> Result<(), ebbcache::Error> {
/// use ebbcache::{Database, Outdated, Table};
/// let db = Database::connect(url).await?;
/// let rows = db.rows("users", &["id"]).await?;
/// let names = Table::builder()
///     .follow(&rows, |row| Ok(Outdated::Key(row.parse("id")?)))
///     .loader_fn(|id: i64| async move { Ok(Some(format!("user {id}"))) })
///     .build();
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Database(Arc<OpenDatabase>);

struct OpenDatabase {
    common: Arc<Common>,
    url_schema: Option<String>,
    last_poll: watch::Receiver<PollOutcome>,
    /// Calls that open a connection take turns, so that a node has few.
    turn: Mutex<()>,
    task: AbortHandle,
}

impl Drop for OpenDatabase {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// The changes to one SQL table, for any number of tables to [`follow`](crate::Builder::follow).
///
/// ```
/// # async fn example(db: ebbcache::Database) -> Result<(), ebbcache::Error> {
/// use ebbcache::{Outdated, Table};
/// let rows = db.rows("users", &["id", "team"]).await?;
/// let names = Table::<i64, String>::builder()
///     .follow(&rows, |row| Ok(Outdated::Key(row.parse("id")?)))
///     .build();
/// let members = Table::<String, Vec<i64>>::builder()
///     .follow(&rows, |row| Ok(Outdated::Key(row.parse("team")?)))
///     .build();
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Rows {
    pub(super) watch: Arc<Watch>,
    _database: Database,
}

impl Database {
    /// `client` has just answered.
    pub(super) fn start(
        common: Common,
        client: SqlConnection,
        url_schema: Option<String>,
        poll_interval: Duration,
    ) -> Self {
        let common = Arc::new(common);
        let (sender, last_poll) =
            watch::channel(PollOutcome { began: Instant::now(), result: Ok(()) });
        let poller = Poller::new(common.clone(), poll_interval, sender);
        let shared = common.clone();
        let task = tokio::spawn(async move {
            let (trim, enable) = (upkeep::keep_trimming(&shared), upkeep::keep_enabling(&shared));
            tokio::join!(poller.run(client), trim, enable);
        });
        let task = task.abort_handle();
        Self(Arc::new(OpenDatabase { common, url_schema, last_poll, turn: Mutex::new(()), task }))
    }

    /// The changes to `sql_table`, with the text of these columns. The table is written as in SQL,
    /// as `users` or `shop."Orders"`. Up to 100 columns are named exactly, with no quotes.
    ///
    /// It makes the table's trigger, and the log, if they are missing. Many nodes may do so at
    /// once. It waits for the table's lock 50 ms at a time, and fails with `Store` after 5 s
    /// of that, or 10 s behind other nodes.
    ///
    /// It fails with `Config` for an unknown table or column. So it does if the role lacks a right,
    /// and the error then has the [`setup_sql`](Self::setup_sql). If it is cancelled, the trigger
    /// is made whole or not at all.
    ///
    /// ```
    /// # async fn example(db: ebbcache::Database) -> Result<(), ebbcache::Error> {
    /// let seats = db.rows("travel.seats", &["flight", "seat"]).await?;
    /// # Ok(()) }
    /// ```
    pub async fn rows(&self, sql_table: &str, columns: &[&str]) -> Result<Rows, Error> {
        let common = &self.0.common;
        let turn = self.0.turn.lock().await;
        let set_up = async {
            let (client, trigger) = self.find(sql_table, columns).await?;
            setup::mend(common, &client, &trigger, |_| true).await?;
            Ok(trigger)
        };
        let watch = common.watch(within(SETUP_LIMIT, set_up).await.map_err(|fault| fault.error)?);
        drop(turn);

        // So a table that is built next is trusted at once.
        self.next_poll().await?;
        watch.flaw().map_or(Ok(Rows { watch, _database: self.clone() }), Err)
    }

    /// The SQL that [`rows`](Self::rows) would run, for a migration. It also lets the role of this
    /// connection follow. It is one statement, and may be run again.
    ///
    /// Run it again if a partitioned table gets a new owner.
    ///
    /// ```
    /// # async fn example(db: ebbcache::Database) -> Result<(), ebbcache::Error> {
    /// println!("{}", db.setup_sql("users", &["id"]).await?);
    /// # Ok(()) }
    /// ```
    pub async fn setup_sql(&self, sql_table: &str, columns: &[&str]) -> Result<String, Error> {
        let common = &self.0.common;
        let _turn = self.0.turn.lock().await;
        let write = async {
            let (client, trigger) = self.find(sql_table, columns).await?;
            setup::flaw(common, &client, &trigger).await?;
            Ok(scripts::setup(&common.names, &trigger, &common.role, WhenBusy::Wait))
        };
        within(SETUP_LIMIT, write).await.map_err(|fault| fault.error)
    }

    /// The SQL that removes the log in this schema, and every trigger that writes to it, whichever
    /// service made it. A store's tables stay.
    ///
    /// ```
    /// # fn example(db: ebbcache::Database) {
    /// println!("{}", db.removal_sql());
    /// # }
    /// ```
    pub fn removal_sql(&self) -> String {
        scripts::removal(&self.0.common.names)
    }

    /// Waits until every commit that ended before the call has taken effect on this node. Await it
    /// after a write to read that write back. Calls at the same time share their round trips.
    ///
    /// It fails as [`health`](Self::health) does. Cancelling it changes nothing.
    ///
    /// ```
    /// # use ebbcache::{BoxError, Database, LoadingTable};
    /// # type Names = LoadingTable<i64, String>;
    /// # async fn example(db: Database, sql: tokio_postgres::Client, names: Names)
    /// # -> Result<(), BoxError> {
    /// sql.execute("UPDATE users SET name = 'new' WHERE id = 7", &[]).await?;
    /// db.catch_up().await?;
    /// assert_eq!(names.get(&7).await?.as_deref(), Some("new"));
    /// # Ok(()) }
    /// ```
    pub async fn catch_up(&self) -> Result<(), Error> {
        self.next_poll().await?;
        self.check_triggers()
    }

    /// Says why this node cannot prove that it follows all its [`Rows`]. It makes no round trip.
    ///
    /// The error is `Store` while the server is out of reach. It is `Config` for a trigger, table
    /// or column that is gone, and for a server that has become read-only.
    ///
    /// ```
    /// # fn example(db: ebbcache::Database) {
    /// if let Err(cause) = db.health() {
    ///     eprintln!("entries live 1 s for now: {cause}");
    /// }
    /// # }
    /// ```
    pub fn health(&self) -> Result<(), Error> {
        let PollOutcome { began, result } = self.0.last_poll.borrow().clone();
        result?;
        if began.elapsed() >= PROOF_LIFE {
            return Err(Error::new(ErrorKind::Store, "the database has gone silent"));
        }
        self.check_triggers()
    }

    fn check_triggers(&self) -> Result<(), Error> {
        self.0.common.watches().iter().find_map(|watch| watch.flaw()).map_or(Ok(()), Err)
    }

    async fn find(&self, sql_table: &str, columns: &[&str]) -> Reply<(SqlConnection, Trigger)> {
        let OpenDatabase { common, url_schema, .. } = &*self.0;
        let client = common.connect().await?;
        let found = setup::find(&client, &common.names, url_schema.as_deref(), sql_table, columns);
        let trigger = found.await?;
        Ok((client, trigger))
    }

    /// The outcome of a poll that begins after this call.
    async fn next_poll(&self) -> Result<(), Error> {
        let called = Instant::now();
        self.0.common.is_awaited.store(true, SeqCst);
        self.0.common.poll_now.notify_one();
        let mut last_poll = self.0.last_poll.clone();
        let wait = async {
            let ended = |_| Error::new(ErrorKind::NoRuntime, "the database's runtime shut down");
            last_poll.wait_for(|poll| poll.began > called).await.map_err(ended)?.result.clone()
        };
        let stalled = |_| Err(Error::new(ErrorKind::Store, "the database's task does not run"));
        tokio::time::timeout(CATCH_UP_LIMIT, wait).await.unwrap_or_else(stalled)
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Database").field("health", &self.health()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let trigger = &self.watch.trigger;
        f.debug_struct("Rows")
            .field("sql_table", &trigger.quoted_table())
            .field("columns", &trigger.columns)
            .finish()
    }
}
