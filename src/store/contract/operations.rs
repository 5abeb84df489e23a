//! What a table can ask of a store. Each operation is atomic for its key, on the store's own clock.
//!
//! A *lease* is the right to fill a key. It is taken before the source is read, so a fill that a
//! change has overtaken finds its lease gone. A lease that is lost for any other reason only
//! refuses a fill.
//!
//! The operations from `Set` to `Delete` are *changes*. A change ends its key's lease and sends its
//! notice, unless it loses.

use std::sync::Arc;
use std::time::Duration;

use super::invalidation::{Logged, Reach};
use super::space::{EntryId, Space};
use super::token::Token;

/// Other nodes wait this long for a node that died while loading.
pub(crate) const LEASE: Duration = Duration::from_secs(3);
/// Other listeners wait this long for a report whose listener died.
pub(crate) const CHECKOUT: Duration = Duration::from_secs(5);
/// A wait in the queue and a round trip, which is the longest between two steps of one call.
pub(crate) const TIMEOUTS_PER_STEP: u32 = 8;
/// About how many keys one step of a clear, a list or a batch of purges looks at.
pub(crate) const PAGE: usize = 1_000;

/// Where an operation that takes several steps goes on from. The first step's is empty.
pub(crate) type Cursor = Vec<u8>;

/// How far a store's log of invalidated tags had come.
pub(crate) type LogPosition = u64;

pub(crate) struct Read {
    pub(crate) entry: EntryId,
    pub(crate) mode: ReadMode,
    /// A value with this stamp counts as missing. It stays in place for other readers.
    pub(crate) over: Option<Token>,
    pub(crate) expected_bytes: usize,
}

impl Read {
    /// The largest value that it takes, as one of `reads` in a round trip. That bounds the reply.
    pub(crate) fn room(&self, reads: usize) -> usize {
        const SPARE_BYTES: usize = 256 << 10;
        2 * self.expected_bytes + 1_024 + SPARE_BYTES / reads
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReadMode {
    Peek,
    /// It restarts idle time.
    Get,
    /// A get that leases what is missing.
    Lease(Token),
    /// A peek that takes the key's *lock*: a lease with an even token, under which other nodes'
    /// swaps lose. It is `Busy` only while another has the lock.
    Lock(Token),
}

impl ReadMode {
    pub(crate) fn restarts_idle_time(self) -> bool {
        matches!(self, Self::Get | Self::Lease(_))
    }

    /// 0 if it takes no lease.
    pub(crate) fn token(self) -> Token {
        match self {
            Self::Peek | Self::Get => 0,
            Self::Lease(token) | Self::Lock(token) => token,
        }
    }
}

/// Stores a value if the lease that its stamp names still stands, and none of its tags is under
/// way or has been logged since that lease was granted. Says whether it did.
pub(crate) struct Fill {
    pub(crate) entry: EntryId,
    pub(crate) value: NewValue,
    pub(crate) leased_at: LogPosition,
}

/// Makes a lease that still stands last for `span` from now.
pub(crate) struct Hold {
    pub(crate) entry: EntryId,
    pub(crate) lease: Token,
    pub(crate) span: Duration,
}

/// What the changes that store a value have in common.
pub(crate) struct Put {
    pub(crate) entry: EntryId,
    pub(crate) value: NewValue,
    pub(crate) notice: Vec<u8>,
}

pub(crate) struct Set(pub(crate) Put);

/// A set that loses to a live value. Says whether it won.
pub(crate) struct Add(pub(crate) Put);

/// An add that may lose to a lock too, and that takes effect once even if it is sent twice.
pub(crate) struct Create(pub(crate) Put);

/// A set that loses to a lock, and to any but the expected value. Says whether it won. With a value
/// that is born expired, it is a delete.
pub(crate) struct Swap {
    pub(crate) put: Put,
    /// The stamp that it expects.
    pub(crate) over: Token,
    /// The new value takes over the old one's age and limits, and its idle time restarts. Its
    /// own expiry only tells an index what those were.
    pub(crate) keeps_limits: bool,
}

/// Adds to a stored integer, and gives the sum. A new entry gets the expiry, which is not zero.
/// Wherever the server cannot add exactly, it loses and gives nothing.
pub(crate) struct Increment {
    /// Its bytes are those that go before the sum.
    pub(crate) put: Put,
    pub(crate) by: i64,
}

/// Gives a live value an expiry, which is not zero. Says whether there was one.
pub(crate) struct Expire {
    pub(crate) entry: EntryId,
    pub(crate) expiry: StoredExpiry,
    pub(crate) notice: Vec<u8>,
}

/// With the reach `All`, it says whether the key was live.
pub(crate) struct Delete {
    pub(crate) entry: EntryId,
    pub(crate) reach: Reach,
    /// The stamp of a set, an add or a create that was given up. Its value goes too, unless that
    /// replaced a written one, which would then be lost.
    pub(crate) undo: Option<Token>,
    pub(crate) notice: Vec<u8>,
}

/// Deletes some of a table's entries and leases. Gives the next cursor, if there may be more.
pub(crate) struct Clear {
    pub(crate) space: Arc<Space>,
    pub(crate) reach: Reach,
    pub(crate) cursor: Cursor,
}

/// A clear of the values that have a tag. Its first step logs the tag, which is then *under way*:
/// no value with it is filled until a `Conclude`, or until the steps have stopped for long.
pub(crate) struct Purge {
    pub(crate) space: Arc<Space>,
    pub(crate) logged: Logged,
    pub(crate) reach: Reach,
    pub(crate) cursor: Cursor,
}

/// Follows a purge: sends its notice and logs its tag again, in one step. Says whether the tag was
/// under way throughout, which it was not if the server has evicted its log.
pub(crate) struct Conclude {
    pub(crate) space: Arc<Space>,
    pub(crate) logged: Logged,
    pub(crate) notice: Vec<u8>,
}

/// Only sends a notice.
pub(crate) struct Announce {
    pub(crate) space: Arc<Space>,
    pub(crate) notice: Vec<u8>,
}

/// Gives some of a table's keys, which need not be live.
pub(crate) struct List {
    pub(crate) space: Arc<Space>,
    pub(crate) cursor: Cursor,
}

/// Gives about `most` due reports, and keeps them from other listeners for `CHECKOUT`.
pub(crate) struct Checkout {
    pub(crate) space: Arc<Space>,
    pub(crate) most: usize,
}

/// Makes a report that is checked out due again after `hold`, or with none, removes it.
pub(crate) struct Settle {
    pub(crate) entry: EntryId,
    pub(crate) stamp: Token,
    pub(crate) hold: Option<Duration>,
}

pub(crate) struct NewValue {
    pub(crate) bytes: Vec<u8>,
    pub(crate) expiry: StoredExpiry,
    pub(crate) stamp: Token,
}

/// An entry's limits, in whole milliseconds.
#[derive(Clone, Copy, Default)]
pub(crate) struct StoredExpiry {
    pub(crate) ttl: Option<Duration>,
    pub(crate) idle: Option<Duration>,
}

impl StoredExpiry {
    pub(crate) const ENDLESS: Self = Self { ttl: None, idle: None };
    pub(crate) const OVER: Self = Self { ttl: Some(Duration::ZERO), idle: None };

    /// How long the entry lives if nobody reads it, or `None` for ever.
    pub(crate) fn life(self) -> Option<Duration> {
        self.ttl.into_iter().chain(self.idle).min()
    }

    pub(crate) fn is_over(self) -> bool {
        self.life() == Some(Duration::ZERO)
    }
}

/// As servers take a span.
pub(crate) fn millis(span: Duration) -> i64 {
    span.as_millis() as i64
}
