//! The statements that run after connecting. Those that do not say otherwise suit both databases.
//!
//! Each is one transaction, so `now()` is the database's time when it began. Each locks its rows
//! in the order of their spaces and keys, and then the feed's counter, so none can deadlock.

pub(super) mod indexes;

use const_format::formatcp;

use crate::store::contract::PAGE;

/// `(now() + span * {MS})` is the moment `span` milliseconds from now, or null if `span` is.
const MS: &str = "INTERVAL '1 millisecond'";
/// `least` skips nulls, so with no limit it gives this date.
const NEVER: &str = "TIMESTAMPTZ '9999-01-01 00:00:00+00'";

/// A value that is larger than the read has `room` for comes as its size alone.
const FOUND: &str = "nth, CASE WHEN octet_length(value) <= room THEN value END,
    octet_length(value)::INT8, stamp, written_at, expired_at, idle_ms, leased_until, now(), ends_at";
/// Apart from `READ_MANY`, whose arrays would slow a lone read.
pub(super) const READ_ONE: &str = formatcp!(
    "SELECT {FOUND} FROM (SELECT 1::INT8 AS nth, $3 AS room) AS asked, ebbcache_entries
     WHERE space = $1 AND key = $2 AND expired_at > now()"
);
/// The `LIMIT` leaves the planner no way but one look in the primary key for each.
pub(super) const READ_MANY: &str = formatcp!(
    "SELECT {FOUND} FROM unnest($1, $2, $3) WITH ORDINALITY AS asked (space, key, room, nth),
         LATERAL (SELECT * FROM ebbcache_entries
                  WHERE space = asked.space AND key = asked.key LIMIT 1) AS e
     WHERE expired_at > now()"
);

/// The requests of a round trip, sorted: see `Asked`.
const ASKED: &str =
    "unnest($1, $2, $3, $4, $5, $6) AS asked (space, key, token, span, idle, bytes)";
const ENDS_AT: &str = formatcp!("(now() + span * {MS})");
const EXPIRED_AT: &str = formatcp!("least({ENDS_AT}, (now() + idle * {MS}), {NEVER})");

/// Locks the rows that were asked for, if the condition between these two holds.
const HOLD_IF: &str = formatcp!(
    "WITH held AS (SELECT asked.* FROM {ASKED}, LATERAL (SELECT 1 FROM ebbcache_entries AS e
         WHERE space = asked.space AND key = asked.key AND"
);
const LOCKED: &str = "FOR UPDATE) AS found)";
const IS_HELD: &str = "e.space = held.space AND e.key = held.key";
const IS_LIVE: &str = "(value IS NOT NULL AND expired_at > now())";
/// From the first three bytes of a value in format 3.
const IS_RELOADABLE: &str = "(substring(e.value, 1, 3)
    BETWEEN decode('eb0380', 'hex') AND decode('eb03ff', 'hex'))";
/// A written value that is younger than the `span`, and whose write the `token` does not undo.
const IS_SPARED: &str = formatcp!(
    "(e.value IS NOT NULL AND e.written_at > now() - asked.span * {MS} AND NOT {IS_RELOADABLE}
      AND (e.stamp = asked.token AND e.lease = asked.token) IS NOT TRUE) IS TRUE"
);
/// 0 until the deadline `$7`. After that it divides by zero, which is the one way that both
/// databases have to roll a statement back. It must come after the statement has its locks.
const ON_TIME: &str = "(1 % CASE WHEN clock_timestamp() < $7 THEN 1 ELSE 0 END)";

pub(super) const TOUCH: &str = formatcp!(
    "{HOLD_IF} idle_ms IS NOT NULL AND {IS_LIVE} {LOCKED}
     UPDATE ebbcache_entries AS e
     SET expired_at = greatest(expired_at, least(ends_at, (now() + idle_ms * {MS}), {NEVER}))
     FROM held WHERE {IS_HELD}"
);

const LEASE_IF: &str = formatcp!(
    "INSERT INTO ebbcache_entries AS e (space, key, lease, leased_until, expired_at)
     SELECT space, key, token, {ENDS_AT}, {ENDS_AT} FROM {ASKED}
     ON CONFLICT (space, key) DO UPDATE SET
         lease = excluded.lease,
         leased_until = excluded.leased_until,
         value = CASE WHEN e.expired_at > now() THEN e.value END,
         expired_at = CASE WHEN e.value IS NOT NULL AND e.expired_at > now()
                      THEN e.expired_at ELSE excluded.expired_at END
     WHERE"
);

/// `$7` has the stamps of unwanted values.
pub(super) const LEASE: &str = formatcp!(
    "{LEASE_IF} (e.leased_until IS NULL OR e.leased_until <= now())
       AND (e.value IS NULL OR e.expired_at <= now() OR e.stamp = ANY($7))
     RETURNING space, key, lease"
);

/// `({IS_LOCKED_BY} <> x)` holds while anyone but `x` has the key's lock.
const IS_LOCKED_BY: &str = "e.lease % 2 = 0 AND e.leased_until > now() AND e.lease";

pub(super) const LOCK_KEY: &str = formatcp!(
    "{LEASE_IF} ({IS_LOCKED_BY} <> excluded.lease) IS NOT TRUE RETURNING space, key, lease"
);

pub(super) const HOLD: &str = formatcp!(
    "{HOLD_IF} lease = asked.token {LOCKED}
     UPDATE ebbcache_entries AS e SET leased_until = {ENDS_AT},
         expired_at = CASE WHEN value IS NULL THEN {ENDS_AT} ELSE expired_at END
     FROM held WHERE {IS_HELD}"
);

pub(super) const FILL: &str = formatcp!(
    "{HOLD_IF} lease = asked.token {LOCKED}
     UPDATE ebbcache_entries AS e SET value = bytes, stamp = token, written_at = now(),
         lease = NULL, leased_until = NULL, idle_ms = idle, ends_at = {ENDS_AT},
         expired_at = {EXPIRED_AT}
     FROM held WHERE {IS_HELD} RETURNING e.space, e.key, token"
);

/// The next entries of the table `$1`, from the key `$2` on.
pub(super) const KEYS: &str = formatcp!(
    "SELECT space, key FROM ebbcache_entries WHERE space = $1 AND key >= $2 ORDER BY key LIMIT {PAGE}"
);
/// For the entries of the table `$1` whose keys are the hashes `$2`, the ends of their values, as
/// `long_keys` has them.
pub(super) const LONG_KEYS: &str = "
    SELECT key, substring(tail, greatest(octet_length(tail) - 3 - (
        get_byte(tail, octet_length(tail) - 3) * 65536 + get_byte(tail, octet_length(tail) - 2) * 256
        + get_byte(tail, octet_length(tail) - 1)), 1))
    FROM (SELECT key, substring(value, greatest(octet_length(value) - 65539, 1)) AS tail
          FROM ebbcache_entries
          WHERE space = $1 AND key = ANY($2) AND expired_at > now() AND octet_length(value) > 3
          OFFSET 0) AS tails";
/// A `KEYS` that goes on into the later tables.
pub(super) const KEYS_OF_ALL: &str = formatcp!(
    "SELECT space, key FROM ebbcache_entries WHERE (space, key) >= ($1, $2)
     ORDER BY space, key LIMIT {PAGE}"
);

/// It leaves a lease that equals the stamp, which is none: see `UPSERT`.
pub(super) const END_LEASES: &str = formatcp!(
    "{HOLD_IF} lease <> stamp {LOCKED}
     UPDATE ebbcache_entries AS e SET lease = NULL, leased_until = NULL FROM held WHERE {IS_HELD}"
);

/// Locks the counter of the log `$1`.
pub(super) const LOCK_LOG: &str = "INSERT INTO ebbcache_feeds AS f (prefix, latest) VALUES ($1, 0)
    ON CONFLICT (prefix) DO UPDATE SET latest = f.latest WHERE false";

/// A `DELETE` with no notices.
pub(super) const CLEAR: &str = formatcp!(
    "{HOLD_IF} NOT {IS_SPARED} {LOCKED}
     DELETE FROM ebbcache_entries AS e USING held WHERE {IS_HELD} AND {ON_TIME} = 0"
);

/// `KEYS` and a `CLEAR` that spares nothing, in one, for the table `$8` from the key `$9` on. It
/// gives the last entry that it reached.
pub(super) const CLEAR_PAGE: &str = formatcp!(
    "WITH held AS (SELECT space, key FROM ebbcache_entries
                   WHERE space = $8 AND key >= $9 ORDER BY key LIMIT {PAGE} FOR UPDATE),
          gone AS (DELETE FROM ebbcache_entries
                   WHERE space = $8 AND key = ANY(ARRAY(SELECT key FROM held)) AND {ON_TIME} = 0
                   RETURNING 1)
     SELECT space, key FROM held ORDER BY key DESC LIMIT 1"
);

/// Follows `changed`, which changes the rows, and `told`, which has an array of notices. It logs
/// them for the prefix `$9`. The counter's row lock makes numbers commit in order, with no gap.
/// That is the statement's last lock, so the deadline is checked there.
const LOG: &str = formatcp!(
    "counted AS (INSERT INTO ebbcache_feeds AS f (prefix, latest)
         SELECT $9, array_length(notices, 1) FROM told
         ON CONFLICT (prefix) DO UPDATE SET latest = f.latest + excluded.latest
         RETURNING latest + {ON_TIME} AS latest),
     logged AS (INSERT INTO ebbcache_notices (prefix, number, notice, expired_at)
         SELECT $9, (SELECT latest - array_length(notices, 1) FROM counted, told) + nth, notice,
             (now() + 60000 * {MS})
         FROM told, unnest(notices) WITH ORDINALITY AS listed (notice, nth) RETURNING 1)
     SELECT space, key, token FROM changed WHERE done"
);
/// `$8` has each request's notice. Counting the changes makes them come first.
const LOG_ALL: &str =
    formatcp!("told AS (SELECT $8 AS notices WHERE (SELECT count(*) FROM changed) >= 0), {LOG}");

/// Unless it replaces a written value, it keeps its stamp in `lease`. That marks a write which can
/// be undone with no loss.
const UPSERT: &str = formatcp!(
    "INSERT INTO ebbcache_entries AS e (space, key, value, stamp, lease, idle_ms, ends_at, expired_at)
     SELECT space, key, bytes, token, token, idle, {ENDS_AT}, {EXPIRED_AT} FROM {ASKED}
     ON CONFLICT (space, key) DO UPDATE SET value = excluded.value, stamp = excluded.stamp,
         written_at = now(), idle_ms = excluded.idle_ms, ends_at = excluded.ends_at,
         expired_at = excluded.expired_at, leased_until = NULL,
         lease = CASE WHEN {IS_ABSENT} OR {IS_RELOADABLE} THEN excluded.lease END"
);
const IS_ABSENT: &str = "e.value IS NULL OR e.expired_at <= now()";
const STORED: &str = "RETURNING space, key, stamp AS token, true AS done";

pub(super) const SET: &str = formatcp!("WITH changed AS ({UPSERT} {STORED}), {LOG_ALL}");

const LOG_WINNERS: &str = formatcp!(
    "told AS (SELECT array_agg(($8)[array_position($3, token)]) AS notices
              FROM changed HAVING count(*) > 0), {LOG}"
);

pub(super) const ADD: &str = formatcp!(
    "WITH changed AS ({UPSERT} WHERE {IS_ABSENT} {STORED}),
     {LOG_WINNERS}"
);

/// `$10` has the stamps that are expected, and `$11` says which values keep their limits.
pub(super) const SWAP: &str = formatcp!(
    "WITH held AS (SELECT asked.* FROM unnest($1, $2, $3, $4, $5, $6, $10, $11)
             AS asked (space, key, token, span, idle, bytes, expected, keeps),
         LATERAL (SELECT 1 FROM ebbcache_entries AS e WHERE space = asked.space AND key = asked.key
             AND stamp = expected AND {IS_LIVE} AND ({IS_LOCKED_BY} <> token) IS NOT TRUE {LOCKED},
     changed AS (UPDATE ebbcache_entries AS e
         SET value = bytes, stamp = token, lease = NULL, leased_until = NULL,
             written_at = CASE WHEN keeps THEN written_at ELSE now() END,
             idle_ms = CASE WHEN keeps THEN idle_ms ELSE idle END,
             ends_at = CASE WHEN keeps THEN ends_at ELSE {ENDS_AT} END,
             expired_at = CASE WHEN keeps THEN least(ends_at, (now() + idle_ms * {MS}), {NEVER})
                          ELSE {EXPIRED_AT} END
         FROM held WHERE {IS_HELD} RETURNING e.space, e.key, token, true AS done),
     {LOG_WINNERS}"
);

/// A row that is not live loses its lease, and is not revived.
pub(super) const EXPIRE: &str = formatcp!(
    "{HOLD_IF} true {LOCKED},
     changed AS (UPDATE ebbcache_entries AS e
         SET lease = CASE WHEN lease = stamp THEN lease END, leased_until = NULL,
             idle_ms = idle, ends_at = {ENDS_AT},
             expired_at = CASE WHEN {IS_LIVE} THEN {EXPIRED_AT} ELSE least(expired_at, now()) END
         FROM held WHERE {IS_HELD} RETURNING e.space, e.key, token, expired_at > now() AS done),
     {LOG_ALL}"
);

pub(super) const DELETE: &str = formatcp!(
    "{HOLD_IF} NOT {IS_SPARED} {LOCKED},
     changed AS (DELETE FROM ebbcache_entries AS e USING held WHERE {IS_HELD}
         RETURNING e.space, e.key, token, {IS_LIVE} AS done),
     {LOG_ALL}"
);

pub(super) const ANNOUNCE: &str =
    formatcp!("WITH changed AS (SELECT space, key, token, true AS done FROM {ASKED}), {LOG_ALL}");

/// Keeps the tags in these rows under way.
pub(super) const KEEP_UNDER_WAY: &str = formatcp!(
    "{HOLD_IF} true {LOCKED}
     UPDATE ebbcache_entries AS e SET expired_at = {ENDS_AT} FROM held WHERE {IS_HELD}"
);

/// Logs tags again, and ends those that are still under way for the owner in their token.
pub(super) const END_UNDER_WAY: &str = formatcp!(
    "{HOLD_IF} stamp = asked.token {LOCKED},
     changed AS (DELETE FROM ebbcache_entries AS e USING held WHERE {IS_HELD}
         RETURNING e.space, e.key, token, true AS done),
     {LOG_ALL}"
);

pub(super) const NOW: &str = "SELECT now()";

/// Whether the server is read-only, and its time.
const STATE: &str = "SELECT current_setting('transaction_read_only') = 'on', now()";

/// And whether the session got the name `$1` as it started. A pooler starts its sessions with no
/// name or with its own, and gives them a client's name later.
pub(super) const GREET: &str = formatcp!(
    "{STATE}, EXISTS (SELECT 1 FROM pg_catalog.pg_settings
         WHERE name = 'application_name' AND source = 'client' AND setting = $1)"
);

/// The text that `only_on_a_primary` fails to read as a boolean, and that its error quotes.
pub(super) const NO_PRIMARY: &str = "ebbcache needs a primary";

/// Makes a plain read fail on a read-only session, as a write would. After a failover, a pooler
/// may lend one client sessions on the old server and on the new one in turn.
pub(super) fn only_on_a_primary(select: &str) -> String {
    format!(
        "SELECT * FROM ({select}) AS answer WHERE CASE current_setting('transaction_read_only')
         WHEN 'off' THEN TEXT 'true' ELSE '{NO_PRIMARY}' END::BOOL"
    )
}

pub(super) const LATEST: &str = "SELECT latest FROM ebbcache_feeds WHERE prefix = $1";

/// The notices after number `$2`. With none, one row still gives the first three columns.
pub(super) const NOTICES: &str = formatcp!(
    "{STATE}, coalesce(({LATEST}), 0), number, notice FROM (SELECT 1) AS one
     LEFT JOIN (SELECT number, notice FROM ebbcache_notices
                WHERE prefix = $1 AND number > $2 ORDER BY number LIMIT 4000) AS n ON true
     ORDER BY number"
);

/// For PostgreSQL only: sends the payload `$2` on the channel `$1`.
pub(super) const NOTIFY: &str = "SELECT count(pg_notify($1, $2)) > 0";

/// For a PostgreSQL session that is ours alone. Each statement is planned once
///, and by its indexes, since a table that is
/// empty now may be large in a moment. A session that waits for a lock does not notice that it was
/// closed, so `$1` limits the wait. `$2` limits a wait for this node. Settings
/// that a server lacks are skipped.
pub(super) const SET_UP_SESSION: &str = "
    SELECT set_config(name, wanted, false) FROM pg_settings JOIN (VALUES
        ('lock_timeout', $1), ('plan_cache_mode', 'force_generic_plan'), ('jit', 'off'),
        ('enable_seqscan', 'off'), ('enable_bitmapscan', 'off'), ('enable_hashjoin', 'off'),
        ('enable_mergejoin', 'off'), ('idle_in_transaction_session_timeout', $2),
        ('default_transaction_isolation', 'read committed')
    ) AS settings (name, wanted) USING (name)";

/// For PostgreSQL only: the tables to sweep, and the expired rows that each keeps.
pub(super) const SWEPT: [(&str, &str); 2] =
    [("ebbcache_entries", "leased_until > now()"), ("ebbcache_notices", "false")];
pub(super) const SWEPT_REPORTS: (&str, &str) = ("ebbcache_expiries", "false");

/// It says whether there may be more to sweep. The lock rechecks each row, and skips those in use.
/// So a refreshed row stays, and any number of nodes may sweep at once.
pub(super) fn sweep((table, kept): (&str, &str)) -> String {
    format!(
        "WITH gone AS (DELETE FROM {table} WHERE expired_at <= now() AND ctid = ANY(ARRAY(
             SELECT ctid FROM {table} WHERE expired_at <= now() AND ({kept}) IS NOT TRUE
             ORDER BY expired_at LIMIT 2000 FOR UPDATE SKIP LOCKED)) RETURNING 1)
         SELECT count(*) = 2000 FROM gone"
    )
}
