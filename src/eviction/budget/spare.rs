//! A budget in bytes must also cover the room that no entry owns: empty buckets, timers and the
//! policy's own records. Shards and lanes report theirs, and about that much is *withheld* from the
//! entries.
//!
//! An eviction frees an entry's bucket only once its shard shrinks, and until then adds to the
//! spare room. So following the reports exactly would evict a tenth of a table in one write, and
//! do so again whenever it had refilled. Instead the amount that is withheld rests while it is
//! close enough, and rises a little with each write.

use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use super::bounds::Bounds;
use crate::sync::AtomicU64;

/// This much is not counted. Any table in use has about so much, and a small budget is for entries.
const FREE_BYTES: u64 = 128 << 10;
/// More is withheld once the table is over its budget by this part of it.
const OVER: u64 = 100;
/// Less is withheld once the table would fall short of its budget by this part of it.
const SHORT: u64 = 20;
/// For spare room, a write evicts at most this many times its own weight.
const EVICTION_PER_WRITE: u64 = 4;

#[derive(Default)]
pub(super) struct Spare {
    reported: CachePadded<AtomicU64>,
    /// Copies from `Bounds`, for a look without its lock.
    withheld: AtomicU64,
    max: AtomicU64,
}

impl Spare {
    /// It leaves the entries an eighth, since a lane keeps a little of its largest size for good.
    fn wanted(&self) -> u64 {
        self.reported.load(Relaxed).saturating_sub(FREE_BYTES).min(self.max.load(Relaxed) / 8 * 7)
    }

    /// The part of the table's weight that is spare room.
    pub(super) fn counted(&self) -> u64 {
        self.wanted().min(self.withheld.load(Relaxed))
    }

    pub(super) fn copy_from(&self, bounds: &Bounds) {
        self.withheld.store(bounds.withheld, Relaxed);
        self.max.store(bounds.max_weight, Relaxed);
    }

    /// Small changes wait, so that writers rarely meet here.
    #[inline]
    pub(super) fn report(&self, reported: &mut usize, bytes: usize, parts: usize) {
        if (bytes.abs_diff(*reported) * parts) as u64 > self.max.load(Relaxed) / OVER {
            self.reported.fetch_add((bytes as u64).wrapping_sub(*reported as u64), Relaxed);
            *reported = bytes;
        }
    }

    /// The amount to withhold, unless the present one is close enough.
    #[inline]
    pub(super) fn correction(&self) -> Option<u64> {
        let (wanted, withheld) = (self.wanted(), self.withheld.load(Relaxed));
        let max = self.max.load(Relaxed);
        if wanted > withheld.saturating_add(max / OVER) {
            return Some(wanted);
        }
        // Only just enough is given back, since more entries may make many shards double.
        (wanted + max / SHORT < withheld).then(|| wanted + max / SHORT - max / OVER)
    }
}

/// Moves towards `wanted` as far as a write of this weight may, with so much `used`.
pub(super) fn withhold(bounds: &mut Bounds, wanted: u64, used: u64, weight: u64) {
    let unused = bounds.weight_left().saturating_sub(used);
    let step = unused.saturating_add(weight.saturating_mul(EVICTION_PER_WRITE));
    bounds.withheld = wanted.min(bounds.withheld.saturating_add(step));
}
