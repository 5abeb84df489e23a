//! Counts the writes to the whole table that no load may overlap.

use crate::sync::{AtomicU32, AtomicUsize};

/// The calls of `clear` and `retain` that are under way. A load that overlaps one may be made from
/// an entry that it has yet to reach, and be stored in a shard that it has passed. So none is kept.
#[derive(Default)]
pub(super) struct Sweeps {
    pub(super) clears: AtomicUsize,
    pub(super) retains: AtomicUsize,
    pub(super) ended: AtomicU32,
}
