//! Calls `sets.lua`, for the sorted sets that index entries by their tags and their deadlines.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, FromRedisValue};

use super::connection::TimedConnection;
use super::edits::Edited;
use super::names::{Naming, member, segment_key_of, tag_key};
use super::script::{Script, ScriptStep};
use super::state::Redis;
use super::verbs::EntryEdit;
use crate::store::contract::{Digest, PAGE, Reply, TIMEOUTS_PER_STEP, Token, millis};

static SETS: LazyLock<Script> = LazyLock::new(|| Script::new(&[include_str!("lua/sets.lua")]));

/// A reader that has just got a replaced value still finds it listed, however hot the key.
const REPLACED_MS: i64 = 1_000;

/// What `keep` says of a member.
pub(super) const GONE: i64 = 0;
pub(super) const MOVED_SOONER: i64 = 2;
/// What `enlist` says on a full server.
pub(super) const NO_ROOM: i64 = 3;
/// The span of what has no deadline.
pub(super) const NEVER: i64 = -1;

#[derive(Default)]
pub(super) struct SetStep {
    pub(super) key: Vec<u8>,
    pub(super) verb: &'static str,
    pub(super) member: Vec<u8>,
    pub(super) span: i64,
    pub(super) linger: Duration,
    pub(super) detail: String,
}

impl ScriptStep for SetStep {
    fn add_keys(&self, command: &mut Cmd, _: Naming) {
        command.arg(&self.key);
    }

    fn add_arguments(&self, command: &mut Cmd) {
        let Self { verb, member, span, linger, detail, .. } = self;
        command.arg((verb, member, span, millis(*linger), detail));
    }
}

/// How many entries a step of a purge or a clear takes at first, before it knows of their tags.
pub(super) const FIRST_PAGE: usize = 128;

/// The size of the next page, after one of `size` that took this many steps on the sets.
pub(super) fn next_page_size(size: usize, steps: usize) -> usize {
    const STEPS_PER_PAGE: usize = 4_096;
    (size * STEPS_PER_PAGE / steps.max(1)).clamp(1, PAGE)
}

impl Redis {
    pub(super) fn on_tags(
        &self,
        verb: &'static str,
        (entry, stamp): (&[u8], Token),
        digests: &[Digest],
        span: i64,
    ) -> Vec<SetStep> {
        let step = |digest| SetStep {
            key: tag_key(&self.prefix, digest),
            verb,
            member: member(entry, stamp),
            span,
            ..SetStep::default()
        };
        digests.iter().map(step).collect()
    }

    pub(super) fn on_segment(
        &self,
        verb: &'static str,
        (entry, stamp): (&[u8], Token),
        span: i64,
        keep_for: Option<Duration>,
    ) -> SetStep {
        SetStep {
            key: segment_key_of(&self.prefix, entry, stamp),
            verb,
            member: member(entry, stamp),
            span,
            linger: keep_for.unwrap_or_default(),
            detail: String::new(),
        }
    }

    /// Gives the new value's members the life that it has.
    pub(super) fn renewal(
        &self,
        edit: &EntryEdit<'_>,
        edited: &Edited,
        may_shorten: bool,
    ) -> Vec<SetStep> {
        let Edited { new, life, old_life, .. } = edited;
        let value = (&edit.key[..], new.stamp);
        let mut steps = self.on_tags("keep", value, &new.digests, *life);
        if may_shorten {
            for step in &mut steps {
                step.detail = "or-sooner".into();
            }
        }
        if new.is_reported {
            let step = self.on_segment("move", value, *life, edit.space.keep_for);
            steps.push(SetStep { detail: old_life.to_string(), ..step });
        }
        steps
    }

    /// Takes what an edit has ended out of the indexes.
    pub(super) fn retirement(&self, edit: &EntryEdit<'_>, edited: &Edited) -> Vec<SetStep> {
        let Edited { old, new, .. } = edited;
        let value = (&edit.key[..], old.stamp);
        let mut steps = Vec::new();
        if old.stamp != new.stamp {
            let span = if new.stamp == 0 { 0 } else { REPLACED_MS };
            steps = self.on_tags("retire", value, &old.digests, span);
        }
        if old.is_reported {
            // A purge of every table does not know how long each keeps its reports.
            let keep_for = edit.space.keep_for;
            let verb = if keep_for.is_some() { "withdraw" } else { "remove" };
            steps.push(self.on_segment(verb, value, NEVER, keep_for));
        }
        steps
    }

    /// Gives entries' members and reports the life that the entries have now. After moving a
    /// member sooner, this undoes the harm if another node has just made its entry live longer.
    pub(super) async fn relist(&self, on: &TimedConnection, looks: &[EntryEdit<'_>]) -> Reply<()> {
        let mut steps = Vec::new();
        for (look, edited) in looks.iter().zip(self.edit(on, looks).await?) {
            steps.push(self.renewal(look, &edited?, false));
        }
        self.on_sets::<i64>(on, steps).await?.into_iter().try_for_each(|reply| reply.map(drop))
    }

    /// Gives each group's replies, or its first fault.
    pub(super) async fn on_sets<T: FromRedisValue>(
        &self,
        on: &TimedConnection,
        groups: Vec<Vec<SetStep>>,
    ) -> Reply<Vec<Reply<Vec<T>>>> {
        let longest_step = millis(self.timeout * TIMEOUTS_PER_STEP);
        self.run_groups(on, &SETS, longest_step, groups).await
    }
}
