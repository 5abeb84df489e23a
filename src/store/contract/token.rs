//! Random names.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{Error, ErrorKind};

/// Names one lease, one stored value or one node. It is never 0, and is even only for a lock.
pub(crate) type Token = i64;

/// Processes that were forked from one parent have the same `RandomState`s, but not the same seed.
/// Asking the system for each token would cost a write as much as all its other work here.
static SEED: AtomicU64 = AtomicU64::new(0);

/// For each store that connects. A store cannot outlive a fork, since its tasks do not.
pub(crate) fn reseed_tokens() -> Result<(), Error> {
    let seed = getrandom::u64().map_err(|cause| {
        Error::new(ErrorKind::Config, format!("the system gives no random numbers: {cause}"))
    })?;
    SEED.store(seed, Relaxed);
    Ok(())
}

pub(crate) fn new_token() -> Token {
    RandomState::new().hash_one(SEED.load(Relaxed)) as Token | 1
}
