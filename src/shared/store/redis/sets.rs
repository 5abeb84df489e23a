//! Calls `sets.lua` and `log.lua`, for the keys that are in no entry's slot.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, FromRedisValue};

use super::Redis;
use super::connection::Connection;
use super::edits::{Edit, Edited, Listing};
use super::names::{log_key, member, segment_key_of, tag_key};
use super::script::{Script, Step};
use crate::shared::codec::Digest;
use crate::shared::store::request::{Token, new_token};
use crate::shared::store::server::Reply;
use crate::tags::Mark;

static SETS: LazyLock<Script> = LazyLock::new(|| Script::new(&[include_str!("lua/sets.lua")]));
static LOG: LazyLock<Script> = LazyLock::new(|| Script::new(&[include_str!("lua/log.lua")]));

/// A wait in the queue and a round trip.
const TIMEOUTS_PER_STEP: u32 = 8;
/// Each new lease and each renewal starts it again.
const LOG_LIFE_MS: u64 = 10_000;
/// A reader that has just got a replaced value still finds it listed, however hot the key.
const REPLACED_MS: i64 = 1_000;

/// What `keep` says of a member.
pub(super) const GONE: i64 = 0;
pub(super) const MOVED_SOONER: i64 = 2;
/// The span of what has no deadline.
pub(super) const NEVER: i64 = -1;

#[derive(Default)]
pub(super) struct OnSet {
    pub(super) key: Vec<u8>,
    pub(super) verb: &'static str,
    pub(super) member: Vec<u8>,
    pub(super) span: i64,
    pub(super) linger: Duration,
    pub(super) detail: String,
}

impl Step for OnSet {
    fn add_keys(&self, command: &mut Cmd) {
        command.arg(&self.key);
    }

    fn add_arguments(&self, command: &mut Cmd) {
        let Self { verb, member, span, linger, detail, .. } = self;
        command.arg((verb, member, span, linger.as_millis() as u64, detail));
    }
}

pub(super) struct OnLog {
    key: Vec<u8>,
    verb: &'static str,
    number: Mark,
    name: Vec<u8>,
}

impl Step for OnLog {
    fn add_keys(&self, command: &mut Cmd) {
        command.arg(&self.key);
    }

    fn add_arguments(&self, command: &mut Cmd) {
        command.arg((self.verb, self.number, &self.name));
    }
}

impl Redis {
    pub(super) fn on_tags(
        &self,
        verb: &'static str,
        (entry, stamp): (&[u8], Token),
        digests: &[u8],
        span: i64,
    ) -> Vec<OnSet> {
        let step = |digest| {
            let (key, member) = (tag_key(&self.prefix, digest), member(entry, stamp));
            OnSet { key, verb, member, span, ..OnSet::default() }
        };
        digests.chunks(size_of::<Digest>()).map(step).collect()
    }

    pub(super) fn on_segment(
        &self,
        verb: &'static str,
        (entry, stamp): (&[u8], Token),
        span: i64,
        keep_for: Option<Duration>,
    ) -> OnSet {
        let (key, member) = (segment_key_of(&self.prefix, entry, stamp), member(entry, stamp));
        let linger = keep_for.unwrap_or_default();
        OnSet { key, verb, member, span, linger, detail: String::new() }
    }

    /// Gives the new value's members the life that it has.
    pub(super) fn renewal(
        &self,
        edit: &Edit<'_>,
        edited: &Edited,
        may_shorten: bool,
    ) -> Vec<OnSet> {
        let Edited { new, life, old_life, .. } = edited;
        let value = (&edit.change.entry[..], new.stamp);
        let mut steps = self.on_tags("keep", value, &new.digests, *life);
        steps.iter_mut().filter(|_| may_shorten).for_each(|step| step.detail = "or-sooner".into());
        if new.is_reported {
            let step = self.on_segment("move", value, *life, edit.keep_for);
            steps.push(OnSet { detail: old_life.to_string(), ..step });
        }
        steps
    }

    /// Takes what an edit has ended out of the indexes.
    pub(super) fn retirement(
        &self,
        edit: &Edit<'_>,
        Edited { old, new, .. }: &Edited,
    ) -> Vec<OnSet> {
        let (entry, Listing { stamp, digests, is_reported }) = (&edit.change.entry[..], old);
        let digests = if *stamp == new.stamp { &[][..] } else { digests };
        let span = if new.stamp == 0 { 0 } else { REPLACED_MS };
        let mut steps = self.on_tags("retire", (entry, *stamp), digests, span);
        // A purge of every table does not know how long each keeps its reports.
        let verb = if edit.keep_for.is_some() { "withdraw" } else { "remove" };
        steps.extend(
            is_reported.then(|| self.on_segment(verb, (entry, *stamp), NEVER, edit.keep_for)),
        );
        steps
    }

    /// Gives each group's replies, or its first fault.
    pub(super) async fn on_sets<T: FromRedisValue>(
        &self,
        on: &Connection,
        groups: Vec<Vec<OnSet>>,
    ) -> Reply<Vec<Reply<Vec<T>>>> {
        let longest_step = (self.connector.timeout * TIMEOUTS_PER_STEP).as_millis() as u64;
        self.run_groups(on, &SETS, longest_step, groups).await
    }

    pub(super) fn log_step(&self, verb: &'static str, number: Mark, name: Vec<u8>) -> OnLog {
        OnLog { key: log_key(&self.prefix), verb, number, name }
    }

    pub(super) async fn on_log(
        &self,
        on: &Connection,
        groups: Vec<Vec<OnLog>>,
    ) -> Reply<Vec<Reply<Vec<Mark>>>> {
        self.run_groups(on, &LOG, LOG_LIFE_MS, groups).await
    }

    /// It also keeps the log alive.
    pub(super) async fn mark(&self, on: &Connection) -> Reply<Mark> {
        let step = self.log_step("mark", (new_token() as Mark >> 16) + 1, Vec::new());
        let marks = self.on_log(on, vec![vec![step]]).await?.into_iter().next();
        Ok(marks.transpose()?.and_then(|mut marks| marks.pop()).unwrap_or_default())
    }
}
