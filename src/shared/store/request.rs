//! What a table asks of a store. Each request is atomic for its key, on the store's own clock.
//!
//! A lease is the right to fill a key, and every write to the key ends it. It is taken before the
//! source is read, so a fill that a write has overtaken finds its lease gone. A lease that is
//! lost for any other reason only refuses a fill.
#![cfg_attr(
    not(all(feature = "redis", feature = "postgres")),
    allow(dead_code, reason = "some parts are only for servers")
)]

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::feed::Notice;
use crate::Expiry;
use crate::expiry::{Fixed, time_until};
use crate::tags::Mark;

/// Other nodes wait this long for a node that died while loading.
pub(crate) const LEASE: Duration = Duration::from_secs(3);
/// Other listeners wait this long for a report whose listener died.
pub(crate) const CLAIM: Duration = Duration::from_secs(5);
/// About how many keys one step of a clear, a list or a round trip of purges looks at.
pub(super) const PAGE: usize = 1_000;
/// A longer limit means never. CockroachDB's intervals end at 292 years.
pub(crate) const LONGEST_LIMIT: Duration = Duration::from_secs(200 * 365 * 24 * 3_600);

/// Names one lease, one stored value or one node. It is never 0, and is even only for a turn.
pub(crate) type Token = i64;

pub(crate) type EncodedKey = Arc<[u8]>;

/// From the system's entropy: programs seed the usual generators, and then nodes would clash.
pub(crate) fn new_token() -> Token {
    RandomState::new().hash_one(()) as Token | 1
}

/// One table's part of a store.
pub(crate) struct Space {
    /// The prefix and the table's name, escaped.
    pub(crate) path: Arc<str>,
    /// Empty in the space that stands for every table of a prefix.
    pub(crate) table: Arc<str>,
    /// Its values can be loaded again, so deleting one too many does no harm.
    pub(crate) has_loader: bool,
    pub(crate) is_tagged: bool,
    /// How long it keeps a report, if it has reports.
    pub(crate) keep_for: Option<Duration>,
}

impl Space {
    /// Its entries have more in the store than their own records.
    pub(crate) fn is_indexed(&self) -> bool {
        self.is_tagged || self.keep_for.is_some()
    }

    pub(super) fn covers(&self, path: &[u8]) -> bool {
        self.table.is_empty() || self.path.as_bytes() == path
    }

    /// A notice that every node acts on, this one too. With no key, it is about the whole table.
    pub(super) fn notice_to_all(&self, key: Option<&[u8]>) -> Vec<u8> {
        Notice { table: &self.table, origin: new_token(), key }.encode()
    }
}

pub(crate) struct Request {
    pub(crate) space: Arc<Space>,
    /// Empty for an action on the whole table, and a tag's digest for a purge.
    pub(crate) key: EncodedKey,
    pub(crate) action: Action,
    /// What every node hears of a change or an announcement. Empty for other actions.
    pub(crate) notice: Vec<u8>,
}

impl Request {
    /// A request that no other node hears of.
    pub(crate) fn quiet(space: &Arc<Space>, key: EncodedKey, action: Action) -> Self {
        Self { space: space.clone(), key, action, notice: Vec::new() }
    }

    /// A delete in place of a call that failed.
    pub(super) fn repeated_delete(space: &Arc<Space>, key: EncodedKey, reach: Reach) -> Self {
        let notice = space.notice_to_all(Some(&key));
        Self { space: space.clone(), key, action: Action::Delete(reach), notice }
    }

    /// Its key sets it apart from the others in its round trip.
    pub(super) fn announcement(space: &Arc<Space>, notice: Vec<u8>) -> Self {
        Self { space: space.clone(), key: notice[..].into(), action: Action::Announce, notice }
    }

    /// About how much it sends and gets back.
    pub(crate) fn bytes(&self) -> usize {
        let value = match &self.action {
            Action::Read(read) => read.expected_bytes,
            Action::Purge { .. } => 8 << 10,
            action => action.value().map_or(0, |value| value.bytes.len()),
        };
        self.key.len() + self.notice.len() + value
    }

    /// It goes to a server alone, so that it holds up no other.
    pub(super) fn is_large(&self) -> bool {
        self.bytes() > 1 << 20
    }
}

/// The actions from `Set` to `Delete` are changes. A change ends the key's lease and sends its
/// notice, unless it loses. It is `Done` if it stored a value or found one.
pub(crate) enum Action {
    Read(Read),
    /// Stores a value if the lease that its stamp names still stands, and none of its tags has been
    /// invalidated since its mark. It is then `Done`.
    Fill(NewValue),
    /// Makes a lease that still stands last for `span` from now.
    Hold {
        lease: Token,
        span: Duration,
    },
    Set(NewValue),
    /// A set that loses to a live value.
    Add(NewValue),
    Swap(Swap),
    /// Adds the integer in `bytes` to the stored one, and gives the new `Value`. A new entry gets
    /// the expiry, which is not zero. It loses wherever the server cannot add exactly.
    Increment(NewValue),
    /// The expiry is not zero.
    Expire(StoredExpiry),
    Delete(Reach),
    /// Deletes some of the table's entries and leases. The first step's cursor is empty.
    Clear {
        cursor: Vec<u8>,
        reach: Reach,
    },
    /// Deletes some of the values that have a tag. The first step, whose cursor is empty, logs it.
    Purge {
        cursor: Vec<u8>,
        reach: Reach,
    },
    /// Gives some `Keys`, which need not be live. The first step's cursor is empty.
    List {
        cursor: Vec<u8>,
    },
    /// Gives about `most` due `Reports`, and keeps them from other listeners for `CLAIM`.
    Claim {
        most: usize,
    },
    /// Makes a claimed report due again after `hold`, or with none, removes it.
    Settle {
        stamp: Token,
        hold: Option<Duration>,
    },
    /// Only sends its notice.
    Announce,
}

/// A set that loses unless the live value is the expected one, and may lose to another's turn.
pub(crate) struct Swap {
    /// One that is born expired makes it a delete.
    pub(crate) value: NewValue,
    /// The stamp that it expects, or `None` for no value.
    pub(crate) over: Option<Token>,
    /// The new value takes over the old one's age and limits, and its idle time restarts. Its
    /// own expiry only tells an index what those were.
    pub(crate) keeps_limits: bool,
}

impl Action {
    pub(crate) fn value(&self) -> Option<&NewValue> {
        match self {
            Self::Fill(value)
            | Self::Set(value)
            | Self::Add(value)
            | Self::Increment(value)
            | Self::Swap(Swap { value, .. }) => Some(value),
            _ => None,
        }
    }

    pub(super) fn as_read(&self) -> Option<&Read> {
        if let Self::Read(read) = self { Some(read) } else { None }
    }

    /// The lease or the stamp, or else 0.
    pub(super) fn token(&self) -> Token {
        match self {
            Self::Read(Read { access: Access::Lease(token) | Access::Turn(token), .. })
            | Self::Hold { lease: token, .. }
            | Self::Settle { stamp: token, .. } => *token,
            _ => self.value().map_or(0, |value| value.stamp),
        }
    }

    /// Two numbers of milliseconds, as servers take them. The first is a TTL, a lease's span or
    /// the least age of a value to delete. The second is an idle limit.
    pub(super) fn spans(&self) -> [Option<i64>; 2] {
        let spans = match self {
            Self::Read(_) => [Some(LEASE), None],
            Self::Hold { span, .. } => [Some(*span), None],
            Self::Settle { hold, .. } => [*hold, None],
            Self::Expire(expiry) => [expiry.ttl, expiry.idle],
            Self::Delete(reach) | Self::Clear { reach, .. } | Self::Purge { reach, .. } => {
                [reach.least_age(), None]
            }
            _ => self.value().map_or([None; 2], |value| [value.expiry.ttl, value.expiry.idle]),
        };
        spans.map(|span| span.map(|span| span.as_millis() as i64))
    }
}

/// Which values a delete removes. A greater one removes more.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    WrittenBefore(Instant),
    Any,
}

impl Reach {
    /// It goes to the store as an age, so that no two machines' clocks are compared.
    pub(super) fn least_age(self) -> Option<Duration> {
        if let Self::WrittenBefore(moment) = self { Some(moment.elapsed()) } else { None }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Read {
    pub(crate) access: Access,
    /// A value with this stamp counts as missing. It stays in place for other readers.
    pub(crate) over: Option<Token>,
    pub(crate) expected_bytes: usize,
}

impl Read {
    /// The largest value that it takes, as one of `reads` in a round trip. That bounds the reply.
    pub(super) fn room(&self, reads: usize) -> usize {
        const SPARE_BYTES: usize = 256 << 10;
        2 * self.expected_bytes + 1_024 + SPARE_BYTES / reads
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Peek,
    /// It restarts idle time.
    Read,
    /// A read that leases what is missing.
    Lease(Token),
    /// A peek that takes the key's lease, so that other swaps lose. It is `Busy` only in another's
    /// turn.
    Turn(Token),
}

impl Access {
    pub(super) fn restarts_idle_time(self) -> bool {
        matches!(self, Self::Read | Self::Lease(_))
    }
}

pub(crate) struct NewValue {
    pub(crate) bytes: Vec<u8>,
    pub(crate) expiry: StoredExpiry,
    pub(crate) stamp: Token,
    /// For a fill, what came with its lease.
    pub(crate) mark: Mark,
}

/// An entry's limits. A store takes them in whole milliseconds.
#[derive(Clone, Copy)]
pub(crate) struct StoredExpiry {
    pub(crate) ttl: Option<Duration>,
    pub(crate) idle: Option<Duration>,
}

impl StoredExpiry {
    pub(crate) const ENDLESS: Self = Self { ttl: None, idle: None };
    pub(crate) const OVER: Self = Self { ttl: Some(Duration::ZERO), idle: None };

    pub(crate) fn of(expiry: Expiry) -> Self {
        let ttl = match expiry.fixed {
            Fixed::TablesChoice | Fixed::Never => None,
            Fixed::After(ttl) => Some(ttl),
            Fixed::At(deadline) => Some(deadline - Instant::now()),
            Fixed::AtSystemTime(deadline) => Some(time_until(deadline)),
        };
        let [ttl, idle] = [ttl, expiry.idle].map(|span| {
            let span = span.filter(|span| *span <= LONGEST_LIMIT)?;
            Some(Duration::from_millis(span.as_nanos().div_ceil(1_000_000) as u64))
        });
        Self { ttl, idle }
    }

    pub(crate) fn is_over(self) -> bool {
        [self.ttl, self.idle].contains(&Some(Duration::ZERO))
    }
}
