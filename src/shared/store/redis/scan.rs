//! Scans a table's keys on each primary, to list them or to clear it.

use std::sync::Arc;

use super::Redis;
use super::connection::{Connection, Primary};
use super::names::split;
use crate::shared::store::request::{Action, PAGE, Reach, Request, Space};
use crate::shared::store::response::Response;
use crate::shared::store::server::{Fault, Reply, Trouble};

impl Redis {
    pub(super) async fn list(
        &self,
        on: &Connection,
        space: &Space,
        cursor: &[u8],
    ) -> Reply<Response> {
        let (keys, next) = scan(on, space, cursor).await?;
        Ok(Response::Keys { keys: keys.iter().map(|key| split(key).1.into()).collect(), next })
    }

    pub(super) async fn clear(
        &self,
        on: &Connection,
        space: &Arc<Space>,
        cursor: &[u8],
        reach: Reach,
    ) -> Reply<Response> {
        let (keys, next) = scan(on, space, cursor).await?;
        if reach != Reach::Any || space.is_indexed() || !unlink(on, &keys).await? {
            let delete =
                |key: &Vec<u8>| Request::quiet(space, split(key).1.into(), Action::Delete(reach));
            let deletes = Vec::from_iter(keys.iter().map(delete));
            let replies = self.change(on, &Vec::from_iter(&deletes)).await?;
            replies.into_iter().try_for_each(|reply| reply.map(drop))?;
        }
        Ok(next.map_or(Response::Done(true), Response::More))
    }
}

/// The cursor holds the primaries that are left, and how far the scan of the last has come.
async fn scan(
    on: &Connection,
    space: &Space,
    cursor: &[u8],
) -> Reply<(Vec<Vec<u8>>, Option<Vec<u8>>)> {
    let (mut left, from): (Vec<Primary>, u64) = match rmp_serde::from_slice(cursor) {
        Ok(progress) => progress,
        Err(_) => (on.primaries().await?, 0),
    };
    let Some(primary) = left.last() else { return Ok((Vec::new(), None)) };
    // With a backslash before each, no character of a name can act as a wildcard.
    let literal: String = space.path.chars().flat_map(|c| ['\\', c]).collect();
    let mut scan = redis::cmd("SCAN");
    scan.arg(from).arg("MATCH").arg(literal + "/*").arg("COUNT").arg(PAGE);
    let (next, keys): (u64, _) = on.query_at(primary, &scan).await?;
    left.pop_if(|_| next == 0);
    let cursor = (!left.is_empty()).then(|| rmp_serde::to_vec(&(left, next))).transpose();
    Ok((
        keys,
        cursor.map_err(|cause| Fault::new(Trouble::Refused, "cannot go on with a scan", cause))?,
    ))
}

/// Says whether it could. A server with slots takes only the keys of one.
async fn unlink(on: &Connection, keys: &[Vec<u8>]) -> Reply<bool> {
    if keys.is_empty() {
        return Ok(true);
    }
    match on.send(redis::cmd("UNLINK").arg(keys)).await {
        Ok(()) => Ok(true),
        Err(cause) if cause.code() == Some("CROSSSLOT") => Ok(false),
        Err(cause) => Err(on.fault(cause)),
    }
}
