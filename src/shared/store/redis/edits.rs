//! Calls `edit.lua`, which changes an entry together with the other keys in its slot.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, Value};

use super::Redis;
use super::changes::{Change, Span, outcome};
use super::connection::Connection;
use super::names::{receipt_key, reports_key};
use super::script::{Script, Step};
use crate::shared::store::request::{Action, Request, Token};
use crate::shared::store::server::Reply;

static EDIT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(&[
        include_str!("lua/change.lua"),
        include_str!("lua/reports.lua"),
        include_str!("lua/edit.lua"),
    ])
});

/// A command is sent again only within its round trip.
const TIMEOUTS_PER_RECEIPT: u32 = 2;

#[derive(Default)]
pub(super) struct Edit<'a> {
    pub(super) change: Change<'a>,
    pub(super) over: Token,
    /// The entry's table may have reports.
    pub(super) has_reports: bool,
    pub(super) keep_for: Option<Duration>,
    pub(super) receipt_life: Option<Duration>,
}

impl Edit<'_> {
    /// It does something else to the request's entry.
    pub(super) fn beside(request: &Request, verb: &'static str, token: Token) -> Self {
        let change = Change { verb, token, entry: super::redis_key(request), ..Change::default() };
        let keep_for = request.space.keep_for;
        Self { change, has_reports: keep_for.is_some(), keep_for, ..Self::default() }
    }

    /// It only gives up a fill's lease.
    pub(super) fn into_release(self) -> Self {
        let change = Change { verb: "hold", spans: [Some(0), None], bytes: &[], ..self.change };
        Self { change, ..Self::default() }
    }
}

impl Step for Edit<'_> {
    const KEYS: usize = 3;

    fn add_keys(&self, command: &mut Cmd) {
        let Change { entry, token, .. } = &self.change;
        let reports = self.has_reports.then(|| reports_key(entry));
        let receipt = self.receipt_life.map(|_| receipt_key(entry, *token));
        command.arg((entry, reports.as_ref().unwrap_or(entry), receipt.as_ref().unwrap_or(entry)));
    }

    fn add_arguments(&self, command: &mut Cmd) {
        self.change.add_arguments(command);
        let [keep_for, receipt_life] = [self.keep_for, self.receipt_life]
            .map(|span| Span(span.map(|span| span.as_millis() as i64)));
        command.arg((&self.over.to_be_bytes(), keep_for, receipt_life));
    }
}

/// A stored value, as indexes know it. The stamp is 0 for none.
pub(super) struct Listing {
    pub(super) stamp: Token,
    pub(super) digests: Vec<u8>,
    /// For the old value, its report was removed. For the new one, it was written.
    pub(super) is_reported: bool,
}

pub(super) struct Edited {
    /// A refused value has still removed the old one.
    pub(super) is_done: Reply<bool>,
    pub(super) old: Listing,
    pub(super) new: Listing,
    /// In milliseconds, or -1 for ever.
    pub(super) life: i64,
    /// What the new value's report had been filed for.
    pub(super) old_life: i64,
    /// A counter's record, and the server's time.
    pub(super) record: (Vec<u8>, u64),
}

impl Redis {
    pub(super) fn edit_for<'a>(&self, on: &Connection, request: &'a Request) -> Edit<'a> {
        let (action, keep_for) = (&request.action, request.space.keep_for);
        let over = if let Action::Swap(swap) = action { swap.over } else { None };
        // Only a cluster's client sends a command twice.
        let needs_receipt = matches!(on, Connection::Cluster(_))
            && matches!(action, Action::Swap(_) | Action::Increment(_));
        Edit {
            change: Change::of(request),
            over: over.unwrap_or(0),
            has_reports: keep_for.is_some(),
            keep_for,
            receipt_life: needs_receipt.then(|| self.connector.timeout * TIMEOUTS_PER_RECEIPT),
        }
    }

    pub(super) async fn edit(
        &self,
        on: &Connection,
        edits: &[Edit<'_>],
    ) -> Reply<Vec<Reply<Edited>>> {
        type Raw = (Vec<u8>, Vec<u8>, bool);
        type Whole = (Value, Raw, Raw, i64, i64, Vec<u8>, u64);
        let listing = |(stamp, digests, is_reported): Raw| {
            let stamp = stamp.try_into().map_or(0, Token::from_be_bytes);
            Listing { stamp, digests, is_reported }
        };
        let edited = |(done, old, new, life, old_life, record, now): Whole| {
            let (old, new) = (listing(old), listing(new));
            Edited { is_done: outcome(done), old, new, life, old_life, record: (record, now) }
        };
        let replies = self.run_script(on, &EDIT, &self.channel, edits).await?;
        Ok(replies.into_iter().map(|reply| reply.map(edited)).collect())
    }
}
