//! All that changes keys: one script, and a scan that clears a table.

use std::sync::{Arc, LazyLock};

use redis::{Cmd, RedisWrite, ToRedisArgs, Value};

use super::connection::{Connection, Primary, refusal};
use super::script::{Script, Step};
use super::{Redis, redis_key};
use crate::shared::store::request::{Action, Reach, Request, Response, Space};
use crate::shared::store::server::{Fault, Reply, Trouble};

static CHANGE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("change.lua")));

/// Keys that one step of a clear looks at.
const SCAN_COUNT: usize = 1_000;

/// Milliseconds, or an empty string for none.
struct Span(Option<i64>);

impl ToRedisArgs for Span {
    fn write_redis_args<W: ?Sized + RedisWrite>(&self, out: &mut W) {
        match self.0 {
            Some(millis) => millis.write_redis_args(out),
            None => out.write_arg(b""),
        }
    }
}

impl Step for &Request {
    fn key(&self) -> Vec<u8> {
        redis_key(self)
    }

    fn add_arguments(&self, command: &mut Cmd) {
        let Request { action, notice, .. } = self;
        let verb = match action {
            Action::Fill(_) => "fill",
            Action::Hold { .. } => "hold",
            Action::Set(_) => "set",
            Action::Add(_) => "add",
            Action::Expire(_) => "expire",
            _ => "delete",
        };
        let ([span, idle], token) = (action.spans().map(Span), action.token().to_be_bytes());
        let bytes = action.value().map_or(&[][..], |value| &value.bytes);
        command.arg((verb, &token, span, idle, bytes, notice));
    }
}

impl Redis {
    pub(super) async fn change(
        &self,
        on: &Connection,
        trip: &[&Request],
    ) -> Reply<Vec<Reply<Response>>> {
        let response = |reply: Reply<Value>| match reply? {
            Value::BulkString(text) => Err(refusal(String::from_utf8_lossy(&text).into())),
            done => Ok(Response::Done(done == Value::Int(1))),
        };
        let replies = self.run_script(on, &CHANGE, &self.channel, trip).await?;
        Ok(replies.into_iter().map(response).collect())
    }

    /// The cursor holds the primaries that are left, and how far the scan of the last has come.
    pub(super) async fn clear(
        &self,
        on: &Connection,
        space: &Arc<Space>,
        cursor: &[u8],
        reach: Reach,
    ) -> Reply<Response> {
        let (mut left, from): (Vec<Primary>, u64) = match rmp_serde::from_slice(cursor) {
            Ok(progress) => progress,
            Err(_) => (on.primaries().await?, 0),
        };
        let Some(primary) = left.last() else { return Ok(Response::Done(true)) };
        // With a backslash before each, no character of a name can act as a wildcard.
        let literal: String = space.path.chars().flat_map(|c| ['\\', c]).collect();
        let mut scan = redis::cmd("SCAN");
        scan.arg(from).arg("MATCH").arg(literal + "/*").arg("COUNT").arg(SCAN_COUNT);
        let (next, keys): (u64, Vec<Vec<u8>>) = on.query_at(primary, &scan).await?;
        if reach != Reach::Any || !unlink(on, &keys).await? {
            let keys = keys.iter().filter_map(|key| key.get(space.path.len() + 1..));
            let deletes = keys.map(|key| Request::quiet(space, key.into(), Action::Delete(reach)));
            let deletes = Vec::from_iter(deletes);
            let replies = self.change(on, &Vec::from_iter(&deletes)).await?;
            replies.into_iter().try_for_each(|reply| reply.map(drop))?;
        }
        left.pop_if(|_| next == 0);
        if left.is_empty() {
            return Ok(Response::Done(true));
        }
        let unwritable = |cause| Fault::new(Trouble::Refused, "cannot go on with a clear", cause);
        rmp_serde::to_vec(&(left, next)).map(Response::More).map_err(unwritable)
    }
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
