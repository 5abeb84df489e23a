//! What a store answers, where that is more than yes or no.

use std::time::Duration;

use super::operations::{Cursor, LogPosition, StoredExpiry};
use super::space::EncodedKey;
use super::token::Token;

/// What a read found.
#[derive(Clone)]
pub(crate) enum Lookup {
    Value(Stored),
    /// No lease was asked for, or the store has no room for one.
    Missing,
    Leased(LogPosition),
    /// Another node has the lease.
    Busy,
    /// Ask again, for this many bytes. The value is larger than expected, or has just changed.
    Again(usize),
    /// A value that the node has still to delete.
    Doubted(Doubted),
}

/// A stored value that counts as missing on this node.
#[derive(Clone, Copy)]
pub(crate) struct Doubted {
    pub(crate) stamp: Token,
    pub(crate) is_reloadable: bool,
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

#[derive(Clone)]
pub(crate) struct KeyPage {
    pub(crate) keys: Vec<EncodedKey>,
    pub(crate) next: Option<Cursor>,
}

#[derive(Clone)]
pub(crate) struct ReportPage {
    pub(crate) reports: Vec<Report>,
    /// More may be due, even if these are none.
    pub(crate) has_more: bool,
}

/// A report's key and stamp.
pub(crate) type ReportId = (EncodedKey, Token);

/// A value that expired.
#[derive(Clone)]
pub(crate) struct Report {
    pub(crate) key: EncodedKey,
    pub(crate) stamp: Token,
    pub(crate) bytes: Vec<u8>,
}
