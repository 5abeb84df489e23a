//! What a script can do to one entry. `change.lua` and `edit.lua` have a function for each verb.

use std::time::Duration;

use redis::Cmd;
use tokio::time::Instant;

use super::names::entry_key;
use super::script::Span;
use crate::store::contract::{
    Delete, Digest, EntryId, Expire, Fill, Increment, NewValue, Put, Reach, Space, Swap, Token,
};

#[derive(Clone, Copy)]
pub(super) enum Verb<'a> {
    Fill(&'a Fill),
    Hold {
        lease: Token,
        span: Duration,
    },
    Set(&'a Put),
    Add(&'a Put),
    Create(&'a Put),
    Swap(&'a Swap),
    Increment(&'a Increment),
    Expire(&'a Expire),
    Delete(&'a Delete),
    /// A delete in place of a set that the server has no room for.
    Displace(&'a Put),
    /// A delete with no notice.
    Clear(Reach),
    /// A clear of a value that has this tag. The stamp is the one that the tag's set lists.
    Purge {
        digest: &'a Digest,
        stamp: Token,
        reach: Reach,
    },
    /// Deletes the value that has this stamp.
    Unstore(Token),
    /// It changes nothing, and tells what the indexes should have.
    Look,
}

pub(super) struct EntryEdit<'a> {
    pub(super) space: &'a Space,
    /// Its Redis key.
    pub(super) key: Vec<u8>,
    pub(super) verb: Verb<'a>,
}

impl<'a> EntryEdit<'a> {
    pub(super) fn new(entry: &'a EntryId, verb: Verb<'a>) -> Self {
        Self { space: &entry.space, key: entry_key(entry), verb }
    }

    /// It does something else to the same entry.
    pub(super) fn with_verb(&self, verb: Verb<'a>) -> Self {
        Self { space: self.space, key: self.key.clone(), verb }
    }
}

/// What every verb's function takes. Each has its own names for those that it uses.
#[derive(Default)]
struct Arguments<'a> {
    name: &'static str,
    token: Token,
    span: Option<Duration>,
    idle: Option<Duration>,
    bytes: &'a [u8],
    notice: &'a [u8],
}

impl<'a> Arguments<'a> {
    fn storing(name: &'static str, value: &'a NewValue, notice: &'a [u8]) -> Self {
        let NewValue { bytes, expiry, stamp } = value;
        Self { name, token: *stamp, span: expiry.ttl, idle: expiry.idle, bytes, notice }
    }

    fn of_put(name: &'static str, put: &'a Put) -> Self {
        Self::storing(name, &put.value, &put.notice)
    }

    fn removing(name: &'static str, token: Token, reach: Reach) -> Self {
        Self { name, token, span: reach.least_age(Instant::now()), ..Self::default() }
    }
}

impl<'a> Verb<'a> {
    fn arguments(self) -> Arguments<'a> {
        let none = Arguments::default();
        match self {
            Self::Fill(fill) => Arguments::storing("fill", &fill.value, &[]),
            Self::Hold { lease, span } => {
                Arguments { name: "hold", token: lease, span: Some(span), ..none }
            }
            Self::Set(put) => Arguments::of_put("set", put),
            Self::Add(put) => Arguments::of_put("add", put),
            Self::Create(put) => Arguments::of_put("swap", put),
            Self::Swap(Swap { put, keeps_limits: false, .. }) => Arguments::of_put("swap", put),
            Self::Swap(Swap { put, keeps_limits: true, .. }) => Arguments::of_put("update", put),
            Self::Increment(Increment { put, .. }) => Arguments::of_put("increment", put),
            Self::Expire(Expire { expiry, notice, .. }) => {
                Arguments { name: "expire", span: expiry.ttl, idle: expiry.idle, notice, ..none }
            }
            Self::Delete(Delete { reach, undo, notice, .. }) => {
                Arguments { notice, ..Arguments::removing("delete", undo.unwrap_or(0), *reach) }
            }
            Self::Displace(Put { notice, .. }) => {
                Arguments { notice, ..Arguments::removing("delete", 0, Reach::All) }
            }
            Self::Clear(reach) => Arguments::removing("delete", 0, reach),
            Self::Purge { digest, stamp, reach } => {
                Arguments { bytes: digest, ..Arguments::removing("purge", stamp, reach) }
            }
            Self::Unstore(stamp) => Arguments { name: "unstore", token: stamp, ..none },
            Self::Look => Arguments { name: "look", ..none },
        }
    }

    pub(super) fn add_arguments(self, command: &mut Cmd) {
        let Arguments { name, token, span, idle, bytes, notice } = self.arguments();
        command.arg((name, &token.to_be_bytes(), Span(span), Span(idle), bytes, notice));
    }

    /// The value that it stores.
    pub(super) fn value(self) -> Option<&'a NewValue> {
        match self {
            Self::Fill(fill) => Some(&fill.value),
            Self::Set(put)
            | Self::Add(put)
            | Self::Create(put)
            | Self::Swap(Swap { put, .. })
            | Self::Increment(Increment { put, .. }) => Some(&put.value),
            Self::Hold { .. }
            | Self::Expire(_)
            | Self::Delete(_)
            | Self::Displace(_)
            | Self::Clear(_)
            | Self::Purge { .. }
            | Self::Unstore(_)
            | Self::Look => None,
        }
    }

    /// It needs `edit.lua`, and must not run twice.
    pub(super) fn is_atomic_change(self) -> bool {
        matches!(self, Self::Create(_) | Self::Swap(_) | Self::Increment(_))
    }
}
