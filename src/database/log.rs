//! The log's state: whether the triggers log, since when, and how much has been trimmed.
//!
//! The triggers log only until a time that the nodes keep moving on. So the log stays bounded with
//! no node, and no user's transaction has to trim it. An unbroken stretch of logging is a *run*.

use tokio_postgres::{Client, SimpleQueryRow};

use super::answers::{SETTINGS, field, is_true, last_row, misconfigured, optional, unexpected};
use super::names::{LogNames, literal};
use super::scripts::{LOCK_CLASS, VERSION};
use super::snapshot::{Snapshot, Xid};
use crate::Error;
use crate::store::contract::{Fault, Reply, Trouble};

/// Seconds between renewals. A change stays in the log for one to two of these.
const RENEWAL: u32 = 20;
/// Seconds after a renewal for which nodes rely on the run.
const RUN_LIFE: u32 = 60;
/// The triggers go on a little longer, since racing renewals may set their times out of order.
const LOGGING_LIFE: u32 = RUN_LIFE + 10;

/// Tells one server, and one start of it, from another. Transaction numbers repeat between them.
const SERVER: &str = "pg_catalog.encode(
    pg_catalog.timestamptz_send(pg_catalog.pg_postmaster_start_time()), 'hex')";
const READ_ONLY: &str = "pg_catalog.current_setting('transaction_read_only') AS read_only";

/// A moment in the life of a primary.
#[derive(Clone, PartialEq)]
pub(super) struct Position {
    pub(super) server: String,
    pub(super) snapshot: Snapshot,
}

impl Position {
    /// While nothing commits, this is all that a poll asks.
    pub(super) async fn now(client: &Client) -> Reply<Self> {
        let query = format!(
            "SELECT pg_catalog.pg_current_snapshot() AS snapshot, {SERVER} AS server, {READ_ONLY}"
        );
        let row = last_row(client, &query).await?.ok_or_else(unexpected)?;
        Ok(Self { server: primary(&row)?, snapshot: field(&row, "snapshot")? })
    }
}

/// Each statement checks, since a pooler may lend sessions on an old primary and a new one in turn.
fn primary(row: &SimpleQueryRow) -> Reply<String> {
    if row.try_get("read_only")? == Some("off") { field(row, "server") } else { Err(read_only()) }
}

/// A standby does not know all the transactions that run, and an old primary hears of no more.
pub(super) fn read_only() -> Fault {
    let error = Error::config("the database is read-only, and only a primary can be followed");
    Fault { error, trouble: Trouble::NotPrimary }
}

pub(super) struct LogRun {
    pub(super) number: i64,
    /// A transaction before this one may have written while nothing was logged.
    pub(super) complete_from: Xid,
    /// The changes of the transactions that had ended by then may be gone.
    pub(super) trimmed: Snapshot,
    /// The triggers have logged ever since it began, on this server.
    pub(super) is_live: bool,
    pub(super) needs_renewal: bool,
}

pub(super) struct LoggingState {
    pub(super) server: String,
    /// A new log has none, nor has one after a crash or a promotion.
    pub(super) run: Option<LogRun>,
}

impl LoggingState {
    pub(super) fn query(names: &LogNames) -> String {
        let LogNames { state, version, .. } = names;
        format!(
            "SELECT {SERVER} AS server, {READ_ONLY}, version, run, complete_from, trimmed,
                {} AS is_live, {NEEDS_RENEWAL} AS needs_renewal
            FROM {version} LEFT JOIN {state} ON is_the_row",
            is_live(names)
        )
    }

    pub(super) fn read(row: &SimpleQueryRow) -> Reply<Self> {
        let version: i64 = field(row, "version")?;
        if version != VERSION {
            let cause = format!("the log has version {version}, and this release knows {VERSION}");
            return Err(misconfigured(cause));
        }
        let run = |number| -> Reply<LogRun> {
            Ok(LogRun {
                number,
                complete_from: field(row, "complete_from")?,
                trimmed: field(row, "trimmed")?,
                is_live: is_true(row, "is_live")?,
                needs_renewal: is_true(row, "needs_renewal")?,
            })
        };
        Ok(Self { server: primary(row)?, run: optional(row, "run")?.map(run).transpose()? })
    }
}

/// The server's clock may also have been set back.
const NEEDS_RENEWAL: &str =
    const_format::formatcp!("abs(date_part('epoch', now() - renewed_at)) > {RENEWAL}");

fn is_live(names: &LogNames) -> String {
    format!(
        "server = {SERVER} AND renewed_at + interval '{RUN_LIFE} s'
            BETWEEN clock_timestamp() AND to_timestamp(coalesce(pg_sequence_last_value({}), 0))",
        literal(&names.until)
    )
}

fn keep_logging(names: &LogNames) -> String {
    let until = literal(&names.until);
    format!("SELECT setval({until}, date_part('epoch', now())::int8 + {LOGGING_LIFE})")
}

/// Begins a run in place of `ended`, unless another node has.
///
/// The second transaction gets its number after the triggers have begun to log. So every
/// transaction with a later number is logged whole.
pub(super) async fn begin_run(client: &Client, names: &LogNames, ended: Option<i64>) -> Reply<()> {
    let (state, keep_logging) = (&names.state, keep_logging(names));
    let ended = ended.map_or("NULL".into(), |number| number.to_string());
    let statements = format!(
        "BEGIN; {SETTINGS}; {keep_logging}; COMMIT; {SETTINGS};
        INSERT INTO {state} AS last VALUES (true, {SERVER},
            (date_part('epoch', clock_timestamp()) * 1e6)::int8, pg_current_xact_id(), now(),
            pg_current_snapshot(), pg_current_snapshot())
        ON CONFLICT (is_the_row) DO UPDATE
        SET (server, run, complete_from, renewed_at, marked, trimmed) = (excluded.server,
            excluded.run, excluded.complete_from, now(), excluded.marked, excluded.trimmed)
        WHERE last.run = {ended}"
    );
    Ok(client.batch_execute(&statements).await?)
}

/// Says whether this node was the one to renew, and so has to trim.
///
/// The triggers' time moves first. If the run is still live after that, they have never paused.
pub(super) async fn renew(client: &Client, names: &LogNames) -> Reply<bool> {
    let (state, keep_logging, is_live) = (&names.state, keep_logging(names), is_live(names));
    let statements = format!(
        "{SETTINGS}; {keep_logging};
        WITH renewed AS (
            UPDATE {state} SET renewed_at = now(), trimmed = marked, marked = pg_current_snapshot()
            WHERE is_the_row AND {is_live} AND {NEEDS_RENEWAL} RETURNING 1)
        SELECT EXISTS (SELECT FROM renewed) AS has_renewed"
    );
    is_true(&last_row(client, &statements).await?.ok_or_else(unexpected)?, "has_renewed")
}

/// Goes by when a transaction ended: a row's own age says nothing, as it may have only just been
/// committed. Rows from the future were restored from another server.
pub(super) async fn trim(client: &Client, names: &LogNames) -> Reply<()> {
    let LogNames { log, state, .. } = names;
    let statements = format!(
        "{SETTINGS}; DELETE FROM {log}
        WHERE source >= 0 AND (SELECT pg_try_advisory_xact_lock({LOCK_CLASS}, hashtext({})))
            AND (xid >= (SELECT pg_snapshot_xmax(pg_current_snapshot()))
                OR pg_visible_in_snapshot(xid,
                    (SELECT trimmed FROM {state} WHERE is_the_row AND server = {SERVER})))",
        literal(log)
    );
    Ok(client.batch_execute(&statements).await?)
}
