//! Scans a table's keys on each primary, to list them or to clear it.

use std::sync::LazyLock;

use redis::Cmd;

use super::connection::{Connection, TimedConnection};
use super::endpoints::Primary;
use super::names::split;
use super::script::{Script, ScriptStep};
use super::state::Redis;
use super::verbs::{EntryEdit, Verb};
use crate::store::contract::{
    Clear, Cursor, Fault, KeyPage, List, PAGE, Reach, Reply, Space, Trouble,
};

static REMOVE: LazyLock<Script> = LazyLock::new(|| Script::new(&[include_str!("lua/remove.lua")]));

struct RemoveStep(Vec<u8>);

impl ScriptStep for RemoveStep {
    fn add_keys(&self, command: &mut Cmd) {
        command.arg(&self.0);
    }

    fn add_arguments(&self, _: &mut Cmd) {}
}

impl Redis {
    pub(super) async fn list(&self, on: &TimedConnection, list: &List) -> Reply<KeyPage> {
        let (keys, next) = scan(&on.connection, &list.space, &list.cursor).await?;
        Ok(KeyPage { keys: keys.iter().map(|key| split(key).1.into()).collect(), next })
    }

    pub(super) async fn clear(&self, on: &TimedConnection, clear: &Clear) -> Reply<Option<Cursor>> {
        let Clear { space, reach, cursor } = clear;
        let (keys, next) = scan(&on.connection, space, cursor).await?;
        // With nothing to spare and no index to follow, the entries need not be read.
        let replies = if *reach == Reach::All && !space.is_indexed() {
            let steps = Vec::from_iter(keys.into_iter().map(RemoveStep));
            self.run_script(on, &REMOVE, "", &steps).await?
        } else {
            let edits =
                keys.into_iter().map(|key| EntryEdit { space, key, verb: Verb::Clear(*reach) });
            self.change(on, edits.collect()).await?
        };
        for reply in replies {
            reply?;
        }
        Ok(next)
    }
}

/// Gives entries' Redis keys. The cursor holds the primaries that are left, and how far the scan of
/// the last has come.
async fn scan(
    on: &Connection,
    space: &Space,
    cursor: &[u8],
) -> Reply<(Vec<Vec<u8>>, Option<Cursor>)> {
    let (mut left, from): (Vec<Primary>, u64) = match rmp_serde::from_slice(cursor) {
        Ok(progress) => progress,
        Err(_) => (on.primaries().await?, 0),
    };
    let Some(primary) = left.last() else { return Ok((Vec::new(), None)) };
    // With a backslash before each, no character of a name can act as a wildcard.
    let mut pattern: String = space.path.chars().flat_map(|c| ['\\', c]).collect();
    pattern.push_str(if space.is_every_table() { "*/*" } else { "/*" });
    let mut scan = redis::cmd("SCAN");
    scan.arg(from).arg("MATCH").arg(pattern).arg("COUNT").arg(PAGE);
    let (next, mut keys): (u64, Vec<Vec<u8>>) = on.query_at(primary, &scan).await?;
    keys.retain(|key| space.covers(split(key).0));
    if next == 0 {
        left.pop();
    }
    if left.is_empty() {
        return Ok((keys, None));
    }
    let cursor = rmp_serde::to_vec(&(left, next))
        .map_err(|cause| Fault::new(Trouble::Refused, "cannot go on with a scan", cause))?;
    Ok((keys, Some(cursor)))
}
