//! Each entry's recent hits, from 0 to 3: the only part of the policy that a reader touches.

use std::sync::atomic::Ordering::Relaxed;

use super::cells::Cells;
use crate::sync::AtomicU32;

pub(super) const MAX_USES: u8 = 3;
const BITS: u32 = MAX_USES.count_ones();
const COUNTS_PER_CELL: u32 = u32::BITS / BITS;

/// No update may be lost. An entry whose count is full records no more hits until it hears that
/// `take` has found the count so.
#[derive(Default)]
pub(super) struct Uses(Cells<AtomicU32>);

impl Uses {
    /// The index's cell, and how far its count is shifted there.
    #[inline]
    fn locate(&self, index: u32) -> (&AtomicU32, u32) {
        (self.0.at(index / COUNTS_PER_CELL), index % COUNTS_PER_CELL * BITS)
    }

    /// Says whether the count is now full.
    #[inline]
    pub(super) fn bump(&self, index: u32) -> bool {
        let (cell, shift) = self.locate(index);
        let raise = |counts| (count(counts, shift) < MAX_USES).then(|| counts + (1 << shift));
        let (Ok(before) | Err(before)) = cell.fetch_update(Relaxed, Relaxed, raise);
        count(before, shift) + 1 >= MAX_USES
    }

    /// Resets the count, and gives what it was.
    #[inline]
    pub(super) fn take(&self, index: u32) -> u8 {
        let (cell, shift) = self.locate(index);
        match count(cell.load(Relaxed), shift) {
            0 => 0,
            _ => count(cell.fetch_and(!(u32::from(MAX_USES) << shift), Relaxed), shift),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.bytes()
    }

    #[cfg(test)]
    pub(super) fn is_full(&self, index: u32) -> bool {
        let (cell, shift) = self.locate(index);
        count(cell.load(Relaxed), shift) == MAX_USES
    }
}

#[inline]
fn count(counts: u32, shift: u32) -> u8 {
    (counts >> shift) as u8 & MAX_USES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_index_has_its_own_capped_count() {
        let uses = Uses::default();
        for index in 0..5_000 {
            (1..=index % 5).for_each(|nth| assert_eq!(uses.bump(index), nth >= 3));
        }
        assert!((0..5_000).all(|index| u32::from(uses.take(index)) == (index % 5).min(3)));
        assert!((0..5_000).all(|index| uses.take(index) == 0));
    }
}
