//! Each entry's recent hits, from 0 to 3: the only part of the policy that a reader touches.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::queues::INDEX_BITS;

pub(super) const MAX_USES: u8 = 3;
const FIRST_SEGMENT_BITS: u32 = 8;
const SEGMENTS: usize = (INDEX_BITS - FIRST_SEGMENT_BITS + 1) as usize;

/// An array that grows by doubling without moving, so readers need no lock. A lost update only
/// makes a count a little low.
#[derive(Default)]
pub(super) struct Uses([OnceLock<Box<[AtomicU8]>>; SEGMENTS]);

impl Uses {
    #[inline]
    fn cell(&self, index: u32) -> &AtomicU8 {
        let segment = u32::BITS - (index >> FIRST_SEGMENT_BITS).leading_zeros();
        let len = 1 << (FIRST_SEGMENT_BITS + segment.saturating_sub(1));
        let cells = self.0[segment as usize].get_or_init(|| (0..len).map(|_| 0.into()).collect());
        &cells[index as usize & (len - 1)]
    }

    #[inline]
    pub(super) fn bump(&self, index: u32) {
        let cell = self.cell(index);
        let uses = cell.load(Relaxed);
        if uses < MAX_USES {
            cell.store(uses + 1, Relaxed);
        }
    }

    /// Resets the count, and gives what it was.
    #[inline]
    pub(super) fn take(&self, index: u32) -> u8 {
        let cell = self.cell(index);
        let uses = cell.load(Relaxed);
        if uses != 0 {
            cell.store(0, Relaxed);
        }
        uses
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_index_has_its_own_capped_count() {
        let uses = Uses::default();
        (0..5_000).for_each(|index| (0..index % 5).for_each(|_| uses.bump(index)));
        assert!((0..5_000).all(|index| u32::from(uses.take(index)) == (index % 5).min(3)));
        assert!((0..5_000).all(|index| uses.take(index) == 0));
    }
}
