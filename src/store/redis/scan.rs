//! Scans the keys on each primary.
//!
//! A key that migrates from a node which is yet to be scanned, to one that has been, is missed. So
//! if slots have moved during a pass over a cluster, there is another. A migration moves each key
//! once, so a slot needs a third pass only if its migration began or ended during the second.

use std::collections::BTreeSet;

use serde::Serialize;

use super::connection::{Connection, TimedConnection};
use super::endpoints::Primary;
use super::names::split;
use super::state::Redis;
use super::survey::{Survey, changed_slots, has_migrations, survey};
use crate::store::contract::{Cursor, Fault, KeyPage, List, PAGE, Reply, Space, Trouble};

/// What a cursor holds: the primaries that are left in this pass, how far the scan of the last has
/// come, the cluster as it was before this pass, the number of passes before this one, and from
/// the third on, the slots that have changed in each since the first.
type Progress = (Vec<Primary>, u64, Survey, u32, BTreeSet<u16>);

/// With a backslash before each, no character of a name can act as a wildcard.
pub(super) fn literal(name: &str) -> String {
    name.chars().flat_map(|c| ['\\', c]).collect()
}

pub(super) fn cursor_of(progress: &impl Serialize) -> Reply<Cursor> {
    rmp_serde::to_vec(progress)
        .map_err(|cause| Fault::new(Trouble::Refused, "cannot go on with a scan", cause))
}

impl Redis {
    pub(super) async fn list(&self, on: &TimedConnection, list: &List) -> Reply<KeyPage> {
        let (keys, next) = scan_entries(&on.connection, &list.space, PAGE, &list.cursor).await?;
        Ok(KeyPage { keys: keys.iter().map(|key| split(key).1.into()).collect(), next })
    }
}

/// Gives entries' Redis keys.
pub(super) async fn scan_entries(
    on: &Connection,
    space: &Space,
    count: usize,
    cursor: &[u8],
) -> Reply<(Vec<Vec<u8>>, Option<Cursor>)> {
    let pattern = literal(&space.path) + if space.is_every_table() { "*/*" } else { "/*" };
    let (mut keys, next) = scan(on, &pattern, count, cursor).await?;
    keys.retain(|key| space.covers(split(key).0));
    Ok((keys, next))
}

/// Gives those of about `count` keys that match.
pub(super) async fn scan(
    on: &Connection,
    pattern: &str,
    count: usize,
    cursor: &[u8],
) -> Reply<(Vec<Vec<u8>>, Option<Cursor>)> {
    let progress = match (rmp_serde::from_slice(cursor), on) {
        (Ok(progress), _) => progress,
        (Err(_), Connection::Single(_)) => (vec![None], 0, Survey::new(), 0, BTreeSet::new()),
        (Err(_), Connection::Cluster(cluster)) => pass(survey(cluster).await?, 0, BTreeSet::new()),
    };
    let (mut left, from, before, passes, unsettled): Progress = progress;
    let Some(primary) = left.last() else { return Ok((Vec::new(), None)) };
    let mut scan = redis::cmd("SCAN");
    scan.arg(from).arg("MATCH").arg(pattern).arg("COUNT").arg(count);
    let (next, keys): (u64, Vec<Vec<u8>>) = on.query_at(primary, &scan).await?;
    if next == 0 {
        left.pop();
    }
    let progress = match on {
        _ if !left.is_empty() => Some((left, next, before, passes, unsettled)),
        Connection::Single(_) => None,
        Connection::Cluster(cluster) => {
            next_pass(&before, survey(cluster).await?, passes, &unsettled)
        }
    };
    Ok((keys, progress.as_ref().map(cursor_of).transpose()?))
}

fn pass(survey: Survey, passes: u32, unsettled: BTreeSet<u16>) -> Progress {
    (survey.keys().cloned().map(Some).collect(), 0, survey, passes, unsettled)
}

fn next_pass(
    before: &Survey,
    after: Survey,
    passes: u32,
    unsettled: &BTreeSet<u16>,
) -> Option<Progress> {
    if passes == 0 {
        let is_quiet = *before == after && !has_migrations(&after);
        return (!is_quiet).then(|| pass(after, 1, BTreeSet::new()));
    }
    let mut changed = changed_slots(before, &after);
    changed.retain(|slot| passes == 1 || unsettled.contains(slot));
    (!changed.is_empty()).then(|| pass(after, passes + 1, changed))
}
