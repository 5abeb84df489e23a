//! Calls `edit.lua`, which changes an entry together with the other keys in its slot.
//!
//! A cluster client may send a script twice. The first run leaves a receipt in the key's slot, and
//! the second repeats its answer.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, Value};

use super::changes::outcome;
use super::connection::{Connection, TimedConnection};
use super::names::{Naming, receipt_key, reports_key};
use super::record;
use super::script::{Script, ScriptStep, Span};
use super::state::Redis;
use super::verbs::{EntryEdit, Verb};
use crate::store::contract::{Digest, Increment, Reply, Stored, Token};

static EDIT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(&[
        include_str!("lua/change.lua"),
        include_str!("lua/reports.lua"),
        include_str!("lua/edit.lua"),
    ])
});

/// A command is sent again within its round trip, or for two timeouts while its slot migrates.
const TIMEOUTS_PER_RECEIPT: u32 = 4;

struct EditStep<'a> {
    edit: &'a EntryEdit<'a>,
    /// It is there if the edit leaves a receipt, so that a second run only repeats the answer.
    receipt_life: Option<Duration>,
}

impl ScriptStep for EditStep<'_> {
    const KEYS: usize = 3;

    fn add_keys(&self, command: &mut Cmd, naming: Naming) {
        let EntryEdit { space, key, verb } = self.edit;
        // A node may invalidate entries of tables whose settings it does not know.
        let may_have_reports = space.keep_for.is_some()
            || space.is_every_table()
            || matches!(verb, Verb::Purge { .. });
        let reports = may_have_reports.then(|| reports_key(key, naming));
        let receipt =
            self.receipt_life.and(verb.value()).map(|it| receipt_key(key, it.stamp, naming));
        command.arg((key, reports.as_ref().unwrap_or(key), receipt.as_ref().unwrap_or(key)));
    }

    fn add_arguments(&self, command: &mut Cmd) {
        let EntryEdit { space, verb, .. } = self.edit;
        let over = if let Verb::Swap(swap) = verb { swap.over } else { 0 };
        let by = if let Verb::Increment(increment) = verb { increment.by } else { 0 };
        verb.add_arguments(command);
        command.arg((&over.to_be_bytes(), by, Span(space.keep_for), Span(self.receipt_life)));
    }
}

/// A stored value, as indexes know it. The stamp is 0 for none.
pub(super) struct Listing {
    pub(super) stamp: Token,
    pub(super) digests: Vec<Digest>,
    /// For the old value, its report was removed. For the new one, it was written.
    pub(super) is_reported: bool,
}

type RawListing = (Vec<u8>, Vec<u8>, bool);

impl From<RawListing> for Listing {
    fn from((stamp, digests, is_reported): RawListing) -> Self {
        let stamp = stamp.try_into().map_or(0, Token::from_be_bytes);
        Self { stamp, digests: digests.as_chunks().0.to_vec(), is_reported }
    }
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
    /// It is there after an increment.
    sum: Option<Stored>,
}

/// A reply of `edit.lua`.
type RawEdited = (Value, RawListing, RawListing, i64, i64, Vec<u8>, u64);

impl From<RawEdited> for Edited {
    fn from((done, old, new, life, old_life, counter, now): RawEdited) -> Self {
        let sum = record::parse_any(counter, now, None);
        Self { is_done: outcome(done), old: old.into(), new: new.into(), life, old_life, sum }
    }
}

impl Redis {
    pub(super) async fn edit(
        &self,
        on: &TimedConnection,
        edits: &[EntryEdit<'_>],
    ) -> Reply<Vec<Reply<Edited>>> {
        // Only a cluster's client sends a command twice.
        let may_run_twice = matches!(on.connection, Connection::Cluster(_));
        let steps = Vec::from_iter(edits.iter().map(|edit| {
            let needs_receipt = may_run_twice && edit.verb.is_atomic_change();
            EditStep {
                edit,
                receipt_life: needs_receipt.then(|| self.timeout * TIMEOUTS_PER_RECEIPT),
            }
        }));
        let replies = self.run_script::<_, RawEdited>(on, &EDIT, &self.channel, &steps).await?;
        Ok(replies.into_iter().map(|reply| reply.map(Edited::from)).collect())
    }

    /// Their tables have no indexes.
    pub(super) async fn increment(
        &self,
        on: &TimedConnection,
        increments: &[&Increment],
    ) -> Reply<Vec<Reply<Option<Stored>>>> {
        let edits = increments.iter().map(|it| EntryEdit::new(&it.put.entry, Verb::Increment(it)));
        let edits = Vec::from_iter(edits);
        let sum = |edited: Edited| edited.is_done.map(|_| edited.sum);
        Ok(self.edit(on, &edits).await?.into_iter().map(|edited| sum(edited?)).collect())
    }
}
