//! Plain changes, which touch only an entry's own key.

use std::sync::LazyLock;

use redis::{Cmd, RedisWrite, ToRedisArgs, Value};

use super::connection::{Connection, refusal};
use super::script::{Script, Step};
use super::{Redis, redis_key};
use crate::shared::store::request::{Action, Request, Swap, Token};
use crate::shared::store::response::Response;
use crate::shared::store::server::Reply;

static CHANGE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(&[include_str!("lua/change.lua"), include_str!("lua/change_each.lua")])
});

/// Milliseconds, or an empty string for none.
pub(super) struct Span(pub(super) Option<i64>);

impl ToRedisArgs for Span {
    fn write_redis_args<W: ?Sized + RedisWrite>(&self, out: &mut W) {
        match self.0 {
            Some(millis) => millis.write_redis_args(out),
            None => out.write_arg(b""),
        }
    }
}

#[derive(Default)]
pub(super) struct Change<'a> {
    pub(super) entry: Vec<u8>,
    pub(super) verb: &'static str,
    pub(super) token: Token,
    pub(super) spans: [Option<i64>; 2],
    pub(super) bytes: &'a [u8],
    pub(super) notice: &'a [u8],
}

impl<'a> Change<'a> {
    pub(super) fn of(request: &'a Request) -> Self {
        let Request { action, notice, .. } = request;
        let verb = match action {
            Action::Fill(_) => "fill",
            Action::Hold { .. } => "hold",
            Action::Set(_) => "set",
            Action::Add(_) => "add",
            Action::Swap(Swap { keeps_limits: true, .. }) => "update",
            Action::Swap(_) => "swap",
            Action::Increment(_) => "increment",
            Action::Expire(_) => "expire",
            _ => "delete",
        };
        let (token, spans) = (action.token(), action.spans());
        let bytes = action.value().map_or(&[][..], |value| &value.bytes);
        Self { entry: redis_key(request), verb, token, spans, bytes, notice }
    }
}

impl Step for Change<'_> {
    fn add_keys(&self, command: &mut Cmd) {
        command.arg(&self.entry);
    }

    fn add_arguments(&self, command: &mut Cmd) {
        let [span, idle] = self.spans.map(Span);
        command.arg((self.verb, &self.token.to_be_bytes(), span, idle, self.bytes, self.notice));
    }
}

/// Whether a change was done.
pub(super) fn outcome(reply: Value) -> Reply<bool> {
    match reply {
        Value::BulkString(text) => Err(refusal(String::from_utf8_lossy(&text).into())),
        done => Ok(done == Value::Int(1)),
    }
}

impl Redis {
    pub(super) async fn change(
        &self,
        on: &Connection,
        trip: &[&Request],
    ) -> Reply<Vec<Reply<Response>>> {
        match trip.first().map(|first| (&first.action, first.space.is_indexed())) {
            Some((Action::Hold { .. }, _)) if trip.iter().any(|it| it.space.is_tagged) => {
                // The log must last for as long as the loads do.
                tokio::join!(self.change_plainly(on, trip), self.mark(on)).0
            }
            Some((Action::Hold { .. }, _)) => self.change_plainly(on, trip).await,
            Some((Action::Swap(_) | Action::Increment(_), _) | (_, true)) => {
                self.change_indexed(on, trip).await
            }
            _ => self.change_plainly(on, trip).await,
        }
    }

    async fn change_plainly(
        &self,
        on: &Connection,
        trip: &[&Request],
    ) -> Reply<Vec<Reply<Response>>> {
        let changes = Vec::from_iter(trip.iter().map(|request| Change::of(request)));
        let replies = self.run_script(on, &CHANGE, &self.channel, &changes).await?;
        Ok(replies.into_iter().map(|reply| outcome(reply?).map(Response::Done)).collect())
    }
}
