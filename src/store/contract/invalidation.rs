//! What an invalidation is about, and which of those values it removes.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::notice::{Notice, Subject};
use super::space::{EncodedKey, EntryId, Space};
use super::token::Token;

/// A longer limit means never. CockroachDB's intervals end at 292 years.
pub(crate) const LONGEST_LIMIT: Duration = Duration::from_secs(200 * 365 * 24 * 3_600);

/// Stands for one tag under one prefix.
pub(crate) type Digest = [u8; 16];

#[derive(Clone)]
pub(crate) struct Invalidation {
    pub(crate) space: Arc<Space>,
    pub(crate) target: Target,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Target {
    Key(EncodedKey),
    Tag(Digest, Arc<str>),
    WholeTable,
}

impl From<&EntryId> for Invalidation {
    fn from(entry: &EntryId) -> Self {
        Self { space: entry.space.clone(), target: Target::Key(entry.key.clone()) }
    }
}

impl Invalidation {
    pub(crate) fn notice(&self, origin: Token) -> Vec<u8> {
        let subject = match &self.target {
            Target::Key(key) => Subject::Key(key),
            Target::Tag(_, tag) => Subject::Tag(tag),
            Target::WholeTable => Subject::WholeTable,
        };
        Notice { table: &self.space.table, origin, subject }.encode()
    }
}

/// Which values an invalidation removes. Each removes all that the ones before it do, and each
/// ends the leases on its keys.
///
/// A call has the reach `All`. Its repeat comes later, by when the key may have a login or a lock
/// that has no other home. So a repeat reaches less far.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    /// The values that can be loaded again, however new. Nothing tells when their loads began.
    Reloadable,
    WrittenBefore(Instant),
    All,
}

impl Reach {
    /// How old a written value must be, at `now`, to be removed. `None` spares nothing. Stores get
    /// an age, so that no two machines' clocks are compared.
    pub(crate) fn least_age(self, now: Instant) -> Option<Duration> {
        match self {
            Self::Reloadable => Some(LONGEST_LIMIT),
            Self::WrittenBefore(moment) => Some(now - moment),
            Self::All => None,
        }
    }

    /// For a value that was at most this old at `now`.
    pub(crate) fn removes(self, is_reloadable: bool, age: Duration, now: Instant) -> bool {
        // Redis gives ages in whole milliseconds.
        let is_old_enough = |least: Duration| age.as_millis() >= least.as_millis();
        is_reloadable || self.least_age(now).is_none_or(is_old_enough)
    }
}

/// What a store's log calls the invalidation of a tag in a table. The name is empty for all tables.
fn logged_name(digest: &Digest, table: &str) -> Vec<u8> {
    [digest, table.as_bytes()].concat()
}

/// One invalidation of a tag, as a store's log knows it.
#[derive(Clone)]
pub(crate) struct Logged {
    pub(crate) digest: Digest,
    /// Empty if it is in all tables or in several. The steps of each then keep it under way in all.
    pub(crate) table: Arc<str>,
    /// Of several invalidations with one name, the last to begin keeps that under way.
    pub(crate) owner: Token,
}

impl Logged {
    pub(crate) fn name(&self) -> Vec<u8> {
        logged_name(&self.digest, &self.table)
    }
}

/// The logged names of all the invalidations that reach a value with these tags.
pub(crate) fn names_reaching(space: &Space, digests: &[Digest]) -> Vec<Vec<u8>> {
    let names = |digest| [logged_name(digest, &space.table), logged_name(digest, "")];
    digests.iter().flat_map(names).collect()
}
