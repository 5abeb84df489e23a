//! Chooses the script for some changes, and runs those that touch only an entry's own key.

use std::sync::LazyLock;

use redis::{Cmd, Value};

use super::connection::{TimedConnection, refusal};
use super::names::{Naming, entry_key};
use super::script::{Script, ScriptStep, Span};
use super::state::Redis;
use super::verbs::{EntryEdit, Verb};
use crate::store::contract::{Hold, NewValue, Put, Reply, Set};

static CHANGE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(&[include_str!("lua/change.lua"), include_str!("lua/change_each.lua")])
});

static SET: LazyLock<Script> = LazyLock::new(|| Script::new(&[include_str!("lua/set_each.lua")]));

impl ScriptStep for &Set {
    fn add_keys(&self, command: &mut Cmd, _: Naming) {
        command.arg(entry_key(&self.0.entry));
    }

    fn add_arguments(&self, command: &mut Cmd) {
        let Put { value: NewValue { bytes, expiry, stamp }, notice, .. } = &self.0;
        command.arg((&stamp.to_be_bytes(), Span(expiry.ttl), Span(expiry.idle), bytes, notice));
    }
}

impl ScriptStep for EntryEdit<'_> {
    fn add_keys(&self, command: &mut Cmd, _: Naming) {
        command.arg(&self.key);
    }

    fn add_arguments(&self, command: &mut Cmd) {
        self.verb.add_arguments(command);
    }
}

/// Whether a verb did its work.
pub(super) fn outcome(reply: Value) -> Reply<bool> {
    match reply {
        Value::BulkString(text) => Err(refusal(String::from_utf8_lossy(&text).into())),
        done => Ok(done == Value::Int(1)),
    }
}

impl Redis {
    /// The edits have one verb. Says for each whether it did its work.
    pub(super) async fn change(
        &self,
        on: &TimedConnection,
        edits: Vec<EntryEdit<'_>>,
    ) -> Reply<Vec<Reply<bool>>> {
        if edits.first().is_some_and(|it| it.space.is_indexed() || it.verb.is_atomic_change()) {
            return self.change_indexed(on, edits).await;
        }
        self.change_plainly(on, &edits).await
    }

    pub(super) async fn set(&self, on: &TimedConnection, sets: &[&Set]) -> Reply<Vec<Reply<()>>> {
        if sets.iter().any(|Set(put)| put.entry.space.is_indexed()) {
            let edits = sets.iter().map(|Set(put)| EntryEdit::new(&put.entry, Verb::Set(put)));
            let replies = self.change_indexed(on, edits.collect()).await?;
            return Ok(replies.into_iter().map(|reply| reply.map(drop)).collect());
        }
        let replies = self.run_script(on, &SET, &self.channel, sets).await?;
        Ok(replies.into_iter().map(|reply| outcome(reply?).map(drop)).collect())
    }

    pub(super) async fn hold(
        &self,
        on: &TimedConnection,
        holds: &[&Hold],
    ) -> Reply<Vec<Reply<()>>> {
        let edits = Vec::from_iter(holds.iter().map(|Hold { entry, lease, span }| {
            EntryEdit::new(entry, Verb::Hold { lease: *lease, span: *span })
        }));
        // The log of tags must last for as long as the loads do.
        let keep_log = async {
            if holds.iter().any(|hold| hold.entry.space.is_tagged) {
                _ = self.log_position(on).await;
            }
        };
        let (replies, ()) = tokio::join!(self.change_plainly(on, &edits), keep_log);
        Ok(replies?.into_iter().map(|reply| reply.map(drop)).collect())
    }

    async fn change_plainly(
        &self,
        on: &TimedConnection,
        edits: &[EntryEdit<'_>],
    ) -> Reply<Vec<Reply<bool>>> {
        let replies = self.run_script(on, &CHANGE, &self.channel, edits).await?;
        Ok(replies.into_iter().map(|reply| outcome(reply?)).collect())
    }
}
