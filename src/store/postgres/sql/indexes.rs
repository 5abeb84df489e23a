//! The statements for tags and reports. Those that change entries' rows here follow `LOCK` in one
//! transaction, and so see all that was committed for those entries.
//!
//! These tables may be empty when a plan is made, and large a moment later. A join says
//! `= ANY(ARRAY[x])` for an index's first column, since with `= x` PostgreSQL would then plan to
//! scan the whole index.

use const_format::formatcp;

use super::{ASKED, IS_LIVE, IS_SPARED, MS, NEVER, ON_TIME};

/// CockroachDB looks rows up only by a plain `=`.
pub(crate) fn with_plain_joins(statement: &str) -> String {
    let mut parts = statement.split("ANY(ARRAY[");
    let first = parts.next().map(String::from);
    first.into_iter().chain(parts.map(|part| part.replacen("])", "", 1))).collect()
}

/// Entries, sorted and distinct. The full key is there if the key is a hash, and `keep` if the
/// table has reports.
const ROWS: &str = "unnest($1, $2, $3, $4) AS asked (space, key, full_key, keep)";
/// The `LIMIT` leaves the planner no way but one look in the primary key.
const ITS_ENTRY: &str = "LATERAL (SELECT stamp, value, expired_at FROM ebbcache_entries
    WHERE space = asked.space AND key = asked.key LIMIT 1) AS e";
const LIVE: &str = formatcp!("live AS (SELECT * FROM {ROWS}, {ITS_ENTRY} WHERE {IS_LIVE})");
const IS_ITS_REPORT: &str =
    "r.space = ANY(ARRAY[live.space]) AND r.key = live.key AND r.stamp = live.stamp";
/// When the sweeper is to look at a tag's row. A read that began earlier may still keep its entry
/// alive, and a node without `tags_by` may delete the entry without a word.
const LOOK_AGAIN: &str =
    formatcp!("least(e.expired_at + 10000 * {MS}, now() + INTERVAL '24 hours')");

/// A missing entry gets a row that is expired already, so that there is something to lock.
pub(crate) const LOCK: &str = formatcp!(
    "INSERT INTO ebbcache_entries AS e (space, key, expired_at) SELECT space, key, now() FROM {ROWS}
     ON CONFLICT (space, key) DO UPDATE SET stamp = e.stamp WHERE false"
);

pub(crate) const UNREPORT: &str =
    formatcp!("WITH {LIVE} DELETE FROM ebbcache_expiries AS r USING live WHERE {IS_ITS_REPORT}");

pub(crate) const REPORT: &str = formatcp!(
    "WITH {LIVE}
     INSERT INTO ebbcache_expiries (space, key, stamp, full_key, value, due_at, expired_at)
     SELECT space, key, stamp, full_key, value, expired_at, expired_at + keep * {MS} FROM live
     WHERE keep IS NOT NULL AND expired_at < {NEVER} ON CONFLICT DO NOTHING"
);

/// Stands alone. A report that is locked is being rewritten or checked out.
pub(crate) const PUT_OFF_REPORTS: &str = formatcp!(
    "WITH {LIVE}, held AS (SELECT space, key, stamp, expired_at, keep FROM live, LATERAL (
         SELECT 1 FROM ebbcache_expiries AS r WHERE {IS_ITS_REPORT} FOR UPDATE SKIP LOCKED) AS found)
     UPDATE ebbcache_expiries AS r
     SET due_at = greatest(due_at, live.expired_at),
         expired_at = greatest(r.expired_at, live.expired_at + keep * {MS})
     FROM held AS live WHERE {IS_ITS_REPORT}"
);

/// Removes the tags of values that are gone.
pub(crate) const UNTAG: &str = formatcp!(
    "WITH kept AS (SELECT space, key, (SELECT stamp FROM ebbcache_entries
         WHERE space = asked.space AND key = asked.key AND value IS NOT NULL) AS stamp FROM {ROWS})
     DELETE FROM ebbcache_tags AS t USING kept
     WHERE t.space = ANY(ARRAY[kept.space]) AND t.key = kept.key AND t.stamp IS DISTINCT FROM kept.stamp"
);

/// Values, once for each of their tags, or for each name that would invalidate them.
const NAMED: &str = "unnest($1, $2, $3, $4, $5) AS asked (space, key, token, mark, name)";

pub(crate) const TAG: &str = formatcp!(
    "INSERT INTO ebbcache_tags (space, key, stamp, tag, expired_at)
     SELECT space, key, token, name, {LOOK_AGAIN} FROM {NAMED}, {ITS_ENTRY}
     WHERE stamp = token AND value IS NOT NULL ON CONFLICT DO NOTHING"
);

pub(crate) const RETIME_TAGS: &str = formatcp!(
    "WITH {LIVE} UPDATE ebbcache_tags AS t SET expired_at = {LOOK_AGAIN} FROM live AS e
     WHERE t.space = ANY(ARRAY[e.space]) AND t.key = e.key"
);

const SINCE_THE_MARK: &str = "ebbcache_notices WHERE prefix = $6 AND number > mark";

/// Ends a fill's lease, unless the log `$6` has every invalidation since its mark, and none of
/// them has one of its names. Nor may `$7`, which has those that are under way. Each
/// `IN` is placed so that PostgreSQL hashes its list.
pub(crate) const REFUSE: &str = formatcp!(
    "WITH fills AS (SELECT * FROM {NAMED}), marks AS (SELECT DISTINCT mark FROM fills),
     refused AS (SELECT DISTINCT space, key, token FROM fills
         WHERE mark IN (SELECT mark FROM marks
                 WHERE (SELECT latest FROM ebbcache_feeds WHERE prefix = $6) - mark <>
                       (SELECT count(*) FROM {SINCE_THE_MARK}))
            OR (mark, name) IN (SELECT mark, notice FROM marks, LATERAL (
                 SELECT DISTINCT notice FROM {SINCE_THE_MARK}
                   AND (notice IN (SELECT name FROM fills)) IS TRUE) AS hits)
            OR name IN (SELECT key FROM ebbcache_entries WHERE space = $7 AND expired_at > now()))
     UPDATE ebbcache_entries AS e SET lease = NULL, leased_until = NULL FROM refused
     WHERE e.space = ANY(ARRAY[refused.space]) AND e.key = refused.key AND lease = token"
);

/// For each tag, up to `$5` entries from a place on. With `only_in`, they are of that table.
pub(crate) const FIND_TAGGED: &str = "
    SELECT space, key, nth
    FROM unnest($1, $2, $3, $4) WITH ORDINALITY AS asked (name, from_space, from_key, only_in, nth),
        LATERAL (SELECT space, key FROM ebbcache_tags
                 WHERE tag = name AND (space, key) >= (from_space, from_key)
                   AND (only_in IS NULL OR space = only_in)
                 ORDER BY tag, space, key LIMIT $5) AS t
    ORDER BY nth, space, key";

/// A `CLEAR` that deletes the entries' reports too. With `bytes`, it takes only a value that has
/// the tag of that digest.
pub(crate) const ERASE: &str = formatcp!(
    "WITH doomed AS (SELECT DISTINCT space, key FROM {ASKED},
             LATERAL (SELECT stamp, value, written_at, lease FROM ebbcache_entries
                      WHERE space = asked.space AND key = asked.key LIMIT 1) AS e
         WHERE NOT {IS_SPARED} AND {ON_TIME} = 0 AND (bytes IS NULL OR value IS NOT NULL AND (
             SELECT true FROM ebbcache_tags AS t WHERE t.space = asked.space
                 AND t.key = asked.key AND t.stamp = e.stamp AND tag = bytes))),
     live AS (DELETE FROM ebbcache_entries AS e USING doomed
         WHERE e.space = ANY(ARRAY[doomed.space]) AND e.key = doomed.key
         RETURNING e.space, e.key, stamp, {IS_LIVE} AS was_live)
     DELETE FROM ebbcache_expiries AS r USING live WHERE {IS_ITS_REPORT} AND was_live"
);

/// Looks at up to `$2` due reports of the table `$1`, and checks out for `$3` those whose values
/// are not live. `$4` is how long reports are kept, and `$5` is a floor. It gives
/// a row for each that it handled.
///
/// It waits for no lock, and puts off a report whose entry is locked. Removing the ended value
/// stops a change that began earlier from keeping it alive.
pub(crate) const CHECK_OUT: &str = formatcp!(
    "WITH due AS (SELECT space, key, stamp FROM ebbcache_expiries
         WHERE space = $1 AND due_at >= $5 AND due_at <= now()
           AND expired_at > now() AND due_at < expired_at
         ORDER BY space, due_at LIMIT $2 FOR UPDATE SKIP LOCKED),
     live AS (SELECT due.*, (SELECT true FROM {ITS_VALUE}) AS is_stored,
         (SELECT expired_at FROM {ITS_VALUE} FOR UPDATE SKIP LOCKED) AS ends FROM due),
     ended AS (UPDATE ebbcache_entries AS e SET value = NULL FROM live
         WHERE e.space = ANY(ARRAY[live.space]) AND e.key = live.key AND ends <= now() RETURNING 1)
     UPDATE ebbcache_expiries AS r
     SET due_at = CASE WHEN {HAS_ENDED} THEN now() + $3 * {MS}
                  ELSE coalesce(ends, now() + 50 * {MS}) END,
         expired_at = greatest(expired_at, ends + $4 * {MS})
     FROM live WHERE {IS_ITS_REPORT}
     RETURNING coalesce(full_key, r.key), r.stamp, CASE WHEN {HAS_ENDED} THEN value END"
);
const HAS_ENDED: &str = "is_stored IS NULL OR ends <= now()";
const ITS_VALUE: &str = "ebbcache_entries AS e
    WHERE space = due.space AND key = due.key AND stamp = due.stamp AND value IS NOT NULL";

const IS_SETTLED: &str =
    "r.space = ANY(ARRAY[asked.space]) AND r.key = asked.key AND r.stamp = token";

pub(crate) const REMOVE_REPORTS: &str =
    formatcp!("DELETE FROM ebbcache_expiries AS r USING {ASKED} WHERE {IS_SETTLED}");

pub(crate) const HOLD_REPORTS: &str = formatcp!(
    "UPDATE ebbcache_expiries AS r SET due_at = now() + span * {MS} FROM {ASKED} WHERE {IS_SETTLED}"
);

/// The tags' rows that have fallen due for a look since `$1`. `next` is null if a row's value is
/// gone for good.
const DUE_TAGS: &str = formatcp!(
    "WITH due AS (SELECT space, key, stamp, tag FROM ebbcache_tags
         WHERE expired_at >= $1 AND expired_at <= now()
         ORDER BY expired_at LIMIT 2000 FOR UPDATE SKIP LOCKED),
     judged AS (SELECT due.*,
         (SELECT {LOOK_AGAIN} FROM {ITS_VALUE} AND {LOOK_AGAIN} > now()) AS next FROM due)"
);
const IS_JUDGED: &str = "t.space = ANY(ARRAY[judged.space]) AND t.key = judged.key
    AND t.stamp = judged.stamp AND t.tag = ANY(ARRAY[judged.tag])";
const HAS_MORE: &str = "SELECT count(*) = 2000 FROM due";

/// Each says whether there may be more. CockroachDB takes one change to a table in a statement.
pub(crate) const SWEEP_TAGS: [&str; 2] = [
    formatcp!(
        "{DUE_TAGS}, gone AS (DELETE FROM ebbcache_tags AS t USING judged
             WHERE {IS_JUDGED} AND next IS NULL RETURNING 1) {HAS_MORE}"
    ),
    formatcp!(
        "{DUE_TAGS}, kept AS (UPDATE ebbcache_tags AS t SET expired_at = next FROM judged
             WHERE {IS_JUDGED} AND next IS NOT NULL RETURNING 1) {HAS_MORE}"
    ),
];

#[test]
fn plain_joins_change_nothing_else() {
    let statement = "f(a[1]) AND s = ANY(ARRAY[b.s]) AND t = ANY(ARRAY[b.t]) AND g(a[2])";
    assert_eq!(with_plain_joins(statement), "f(a[1]) AND s = b.s AND t = b.t AND g(a[2])");
}
