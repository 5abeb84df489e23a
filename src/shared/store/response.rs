//! What a store answers.

use std::time::Duration;

use super::request::{EncodedKey, StoredExpiry, Token};
use crate::Error;
use crate::tags::Mark;

pub(crate) type Answer = Result<Response, Error>;

#[derive(Clone)]
pub(crate) enum Response {
    Value(Stored),
    /// No lease was asked for, or the store has no room for one.
    Missing,
    /// The mark says how far the store's log of invalidated tags had come.
    Granted(Mark),
    /// Another node has the lease.
    Busy,
    /// Ask again, for this many bytes. The value is larger than expected, or has just changed.
    Again(usize),
    /// The value with this stamp is one that the node has still to delete, or that lacks its tags.
    Doubted(Token),
    Done(bool),
    /// A clear or a purge goes on from this cursor.
    #[cfg(any(feature = "redis", feature = "postgres"))]
    More(Vec<u8>),
    Keys {
        keys: Vec<EncodedKey>,
        next: Option<Vec<u8>>,
    },
    Reports {
        reports: Vec<Report>,
        /// More may be due, even if these are none.
        has_more: bool,
    },
}

impl Response {
    pub(crate) fn is_done(&self) -> bool {
        matches!(self, Self::Done(true))
    }
}

#[derive(Clone)]
pub(crate) struct Stored {
    pub(crate) bytes: Vec<u8>,
    pub(crate) stamp: Token,
    pub(crate) age: Duration,
    /// Until it expires, if nobody reads it.
    pub(crate) left: Option<Duration>,
    /// Until its fixed deadline.
    pub(crate) fixed: Option<Duration>,
    pub(crate) idle: Option<Duration>,
}

impl Stored {
    /// What is left of them, which is not zero, since the value was live.
    pub(crate) fn limits(&self) -> StoredExpiry {
        let ttl = self.fixed.map(|fixed| fixed.max(Duration::from_millis(1)));
        StoredExpiry { ttl, idle: self.idle }
    }
}

/// A value that expired.
#[derive(Clone)]
pub(crate) struct Report {
    pub(crate) key: EncodedKey,
    pub(crate) stamp: Token,
    pub(crate) bytes: Vec<u8>,
}
