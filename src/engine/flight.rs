//! Where the callers of one load wait for its outcome.

use std::sync::Arc;

use tokio::sync::SetOnce;

use super::slot::Slot;
use crate::Error;
use crate::sync::{AtomicU64, AtomicUsize};

/// The loaded entry, no such key, or a failure.
pub(crate) type Outcome<V> = Result<Option<Slot<V>>, Failure<V>>;

pub(crate) struct Failure<V> {
    pub(crate) error: Error,
    pub(crate) stale: Option<Slot<V>>,
}

/// How far a flight goes for its callers, least first. A caller joins only one that goes as far
/// as its own would.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Guarantee {
    /// It looks in another cache, and has no loader to fall back on.
    Looks,
    /// It asks a loader, which may find nothing.
    Loads,
    /// It ends in a value or an error.
    Finds,
}

pub(crate) struct Flight<V> {
    pub(crate) guarantee: Guarantee,
    pub(crate) outcome: SetOnce<Outcome<V>>,
    /// It rises only under the shard's lock, so a zero that is read there stays zero.
    pub(crate) waiters: AtomicUsize,
    /// Its load's place in the `LoadQueue`, or 0 if it has not had to queue.
    pub(crate) queued_at: AtomicU64,
}

impl<V> Flight<V> {
    pub(crate) fn new(guarantee: Guarantee) -> Arc<Self> {
        let (outcome, waiters, queued_at) = Default::default();
        Arc::new(Self { guarantee, outcome, waiters, queued_at })
    }
}
