//! Converts between an entry's times here and in a store.

use std::time::Duration;

use tokio::time::Instant;

use crate::expiry::{Fixed, time_until};
use crate::store::contract::{LONGEST_LIMIT, StoredExpiry};
use crate::{Entry, Expiry};

/// Each limit is rounded up to whole milliseconds.
pub(super) fn stored_expiry(expiry: Expiry) -> StoredExpiry {
    let ttl = match expiry.fixed {
        Fixed::TablesChoice | Fixed::Never => None,
        Fixed::After(ttl) => Some(ttl),
        Fixed::At(deadline) => Some(deadline - Instant::now()),
        Fixed::AtSystemTime(deadline) => Some(time_until(deadline)),
    };
    let whole = |span: Duration| {
        let millis = span.as_nanos().div_ceil(1_000_000);
        (span <= LONGEST_LIMIT).then(|| Duration::from_millis(millis as u64))
    };
    StoredExpiry { ttl: ttl.and_then(whole), idle: expiry.idle.and_then(whole) }
}

/// An entry that had this age and these limits left at `asked`, and has just been written.
pub(super) fn describe<V>(value: V, asked: Instant, age: Duration, left: StoredExpiry) -> Entry<V> {
    let accessed = Instant::now();
    let deadline = left.ttl.map(|ttl| asked + ttl);
    let expires_at = deadline.into_iter().chain(left.idle.map(|idle| accessed + idle)).min();
    let created = asked.checked_sub(age).unwrap_or(asked);
    Entry { value, created, accessed, hits: 0, idle: left.idle, deadline, expires_at, stale: false }
}
