//! The statements that run after connecting. Those that do not say otherwise suit both databases.
//!
//! Each is one transaction, so `now()` is the database's time when it began. Each locks its rows
//! in the order of their spaces and keys, and then the feed's counter, so none can deadlock.

pub(super) mod indexes;

use const_format::formatcp;

use crate::shared::store::request::PAGE;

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

/// The requests of a round trip, sorted. `Action::token` and `Action::spans` say what is in them.
const ASKED: &str =
    "unnest($1, $2, $3, $4, $5, $6) AS asked (space, key, token, span, idle, bytes)";
const ENDS_AT: &str = formatcp!("(now() + span * {MS})");
const EXPIRED_AT: &str = formatcp!("least({ENDS_AT}, (now() + idle * {MS}), {NEVER})");

/// Locks the rows that were asked for, if the condition between these two holds.
const HOLD_IF: &str = formatcp!(
    "WITH held AS (SELECT asked.* FROM {ASKED}, LATERAL (SELECT 1 FROM ebbcache_entries
         WHERE space = asked.space AND key = asked.key AND"
);
const LOCKED: &str = "FOR UPDATE) AS found)";
const IS_HELD: &str = "e.space = held.space AND e.key = held.key";
const IS_LIVE: &str = "(value IS NOT NULL AND expired_at > now())";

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

/// `({IS_TURN_OF} <> x)` holds in the turn of anyone but `x`.
const IS_TURN_OF: &str = "e.lease % 2 = 0 AND e.leased_until > now() AND e.lease";

pub(super) const TURN: &str = formatcp!(
    "{LEASE_IF} ({IS_TURN_OF} <> excluded.lease) IS NOT TRUE RETURNING space, key, lease"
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

pub(super) const KEYS: &str = formatcp!(
    "SELECT key FROM ebbcache_entries WHERE space = $1 AND key >= $2 ORDER BY key LIMIT {PAGE}"
);

/// Deletes the next rows from key `$2` on, and gives the last key that it reached. It spares
/// values that are younger than `$3`.
pub(super) const CLEAR: &str = formatcp!(
    "WITH held AS (SELECT key FROM ebbcache_entries
                   WHERE space = $1 AND key >= $2 ORDER BY key LIMIT {PAGE} FOR UPDATE),
          gone AS (DELETE FROM ebbcache_entries
                   WHERE space = $1 AND key = ANY(ARRAY(SELECT key FROM held))
                     AND (value IS NOT NULL AND written_at > now() - $3 * {MS}) IS NOT TRUE
                   RETURNING 1)
     SELECT key FROM held ORDER BY key DESC LIMIT 1"
);

/// Follows `changed`, which changes the rows, and `told`, which has an array of notices. It logs
/// them for the prefix `$8`. The counter's row lock makes numbers commit in order, with no gap.
const LOG: &str = formatcp!(
    "counted AS (INSERT INTO ebbcache_feeds AS f (prefix, latest)
         SELECT $8, array_length(notices, 1) FROM told
         ON CONFLICT (prefix) DO UPDATE SET latest = f.latest + excluded.latest RETURNING latest),
     logged AS (INSERT INTO ebbcache_notices (prefix, number, notice, expired_at)
         SELECT $8, (SELECT latest - array_length(notices, 1) FROM counted, told) + nth, notice,
             (now() + 60000 * {MS})
         FROM told, unnest(notices) WITH ORDINALITY AS listed (notice, nth) RETURNING 1)
     SELECT space, key, token FROM changed WHERE done"
);
/// `$7` has each request's notice. Counting the changes makes them come first.
const LOG_ALL: &str =
    formatcp!("told AS (SELECT $7 AS notices WHERE (SELECT count(*) FROM changed) >= 0), {LOG}");

const UPSERT: &str = formatcp!(
    "INSERT INTO ebbcache_entries AS e (space, key, value, stamp, idle_ms, ends_at, expired_at)
     SELECT space, key, bytes, token, idle, {ENDS_AT}, {EXPIRED_AT} FROM {ASKED}
     ON CONFLICT (space, key) DO UPDATE SET value = excluded.value, stamp = excluded.stamp,
         written_at = now(), idle_ms = excluded.idle_ms, ends_at = excluded.ends_at,
         expired_at = excluded.expired_at, lease = NULL, leased_until = NULL"
);
const STORED: &str = "RETURNING space, key, stamp AS token, true AS done";

pub(super) const SET: &str = formatcp!("WITH changed AS ({UPSERT} {STORED}), {LOG_ALL}");

const LOG_WINNERS: &str = formatcp!(
    "told AS (SELECT array_agg(($7)[array_position($3, token)]) AS notices
              FROM changed HAVING count(*) > 0), {LOG}"
);

pub(super) const ADD: &str = formatcp!(
    "WITH changed AS ({UPSERT} WHERE e.value IS NULL OR e.expired_at <= now() {STORED}),
     {LOG_WINNERS}"
);

/// `$9` has the stamps that are expected, and `$10` says which values keep their limits.
pub(super) const SWAP: &str = formatcp!(
    "WITH held AS (SELECT asked.* FROM unnest($1, $2, $3, $4, $5, $6, $9, $10)
             AS asked (space, key, token, span, idle, bytes, expected, keeps),
         LATERAL (SELECT 1 FROM ebbcache_entries AS e WHERE space = asked.space AND key = asked.key
             AND stamp = expected AND {IS_LIVE} AND ({IS_TURN_OF} <> token) IS NOT TRUE {LOCKED},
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
         SET lease = NULL, leased_until = NULL, idle_ms = idle, ends_at = {ENDS_AT},
             expired_at = CASE WHEN {IS_LIVE} THEN {EXPIRED_AT} ELSE least(expired_at, now()) END
         FROM held WHERE {IS_HELD} RETURNING e.space, e.key, token, expired_at > now() AS done),
     {LOG_ALL}"
);

/// It spares a value that is younger than its `span`.
pub(super) const DELETE: &str = formatcp!(
    "{HOLD_IF} (value IS NOT NULL AND written_at > now() - asked.span * {MS}) IS NOT TRUE {LOCKED},
     changed AS (DELETE FROM ebbcache_entries AS e USING held WHERE {IS_HELD}
         RETURNING e.space, e.key, token, {IS_LIVE} AS done),
     {LOG_ALL}"
);

pub(super) const ANNOUNCE: &str =
    formatcp!("WITH changed AS (SELECT space, key, token, true AS done FROM {ASKED}), {LOG_ALL}");

pub(super) const IS_READ_ONLY: &str = "SELECT current_setting('transaction_read_only') = 'on'";

pub(super) const LATEST: &str = "SELECT latest FROM ebbcache_feeds WHERE prefix = $1";

/// The notices after number `$2`. With none, one row still gives the first two columns.
pub(super) const NOTICES: &str = formatcp!(
    "SELECT ({IS_READ_ONLY}), coalesce(({LATEST}), 0), number, notice FROM (SELECT 1) AS one
     LEFT JOIN (SELECT number, notice FROM ebbcache_notices
                WHERE prefix = $1 AND number > $2 ORDER BY number LIMIT 4000) AS n ON true
     ORDER BY number"
);

/// For PostgreSQL only: sends the payload `$2` on the channel `$1`.
pub(super) const NOTIFY: &str = "SELECT count(pg_notify($1, $2)) > 0";

/// For PostgreSQL only. Each statement is planned once, and by its indexes, since a table that is
/// empty now may be large in a moment. A session that waits for a lock does not notice that it was
/// closed, so `$1` limits the wait. Settings that a server lacks are skipped.
pub(super) const SET_UP_SESSION: &str = "
    SELECT set_config(name, wanted, false) FROM pg_settings JOIN (VALUES
        ('lock_timeout', $1), ('plan_cache_mode', 'force_generic_plan'), ('jit', 'off'),
        ('enable_seqscan', 'off'), ('enable_bitmapscan', 'off'), ('enable_hashjoin', 'off'),
        ('enable_mergejoin', 'off')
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
