//! Random names.

use std::hash::{BuildHasher, RandomState};

/// Names one lease, one stored value or one node. It is never 0, and is even only for a lock.
pub(crate) type Token = i64;

/// From the system's entropy: programs seed the usual generators, and then nodes would clash.
pub(crate) fn new_token() -> Token {
    RandomState::new().hash_one(()) as Token | 1
}
