//! How often keys were used lately: a count-min sketch of 4-bit counters.

use crate::hash::KeyHash;

const SALT: u64 = 0xD6E8_FEB8_6659_FD93;
const MAX_COUNT: u64 = 15;
/// A key's four counters lie in the four words of one block, so they share a cache line.
type Block = [u64; 4];
const COUNTERS_PER_WORD: usize = 16;
const COUNTERS_PER_ROW_AND_ENTRY: usize = 3;
/// All counts are halved after this many rises for each entry of capacity.
const RISES_PER_ENTRY: usize = 20;
/// Blocks halved by one addition, so that none does unbounded work.
const AGEING_STEP: usize = 256;

pub(super) struct Sketch {
    blocks: Box<[Block]>,
    rises: usize,
    period: usize,
    /// The blocks below this index are still to be halved.
    unaged: usize,
}

impl Sketch {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            blocks: vec![[0; 4]; blocks_for(capacity)].into(),
            rises: 0,
            period: capacity * RISES_PER_ENTRY,
            unaged: 0,
        }
    }

    pub(super) fn bytes_for(capacity: usize) -> usize {
        blocks_for(capacity) * size_of::<Block>()
    }

    fn locate(&self, hash: KeyHash) -> (usize, [u64; 4]) {
        let bits = hash.remix(SALT);
        let block = ((bits >> 32) * self.blocks.len() as u64) >> 32;
        (block as usize, [0, 4, 8, 12].map(|row| (bits >> row & 15) * 4))
    }

    pub(super) fn estimate(&self, hash: KeyHash) -> u64 {
        let (block, shifts) = self.locate(hash);
        let counts = self.blocks[block].iter().zip(shifts).map(|(word, at)| word >> at & MAX_COUNT);
        counts.fold(MAX_COUNT, u64::min)
    }

    #[inline]
    pub(super) fn add(&mut self, hash: KeyHash, uses: u8) {
        let (block, shifts) = self.locate(hash);
        let mut largest_rise = 0;
        for (word, at) in self.blocks[block].iter_mut().zip(shifts) {
            let rise = u64::from(uses).min(MAX_COUNT - (*word >> at & MAX_COUNT));
            *word += rise << at;
            largest_rise = largest_rise.max(rise);
        }
        self.rises += largest_rise as usize;
        if self.rises >= self.period {
            self.rises /= 2;
            self.unaged = self.blocks.len();
        }
        if self.unaged > 0 {
            self.age();
        }
    }

    fn age(&mut self) {
        let from = self.unaged.saturating_sub(AGEING_STEP);
        for word in self.blocks[from..self.unaged].as_flattened_mut() {
            *word = *word >> 1 & 0x7777_7777_7777_7777;
        }
        self.unaged = from;
    }
}

fn blocks_for(capacity: usize) -> usize {
    (capacity * COUNTERS_PER_ROW_AND_ENTRY).div_ceil(COUNTERS_PER_WORD).max(64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimates_are_never_low_and_seldom_high() {
        let (mut sketch, uses) = (Sketch::new(2_000), |key| key % 18);
        (0..2_000).for_each(|key| sketch.add(KeyHash::fold(key), uses(key) as u8));
        let excess = |key| sketch.estimate(KeyHash::fold(key)).checked_sub(uses(key).min(15));
        let high = (0..2_000).filter(|key| excess(*key).expect("a low estimate") > 0).count();
        assert!(high < 40, "{high}");
    }

    #[test]
    fn counts_halve_once_a_period_and_a_step_at_a_time() {
        let (mut sketch, key) = (Sketch::new(10_000), KeyHash::fold(0));
        sketch.blocks.fill([0x9999_9999_9999_9999; 4]);
        sketch.rises = 10_000 * RISES_PER_ENTRY - 3;
        sketch.add(key, 2);
        assert_eq!((sketch.estimate(key), sketch.unaged), (11, 0));
        sketch.add(key, 1);
        assert_eq!(sketch.unaged, sketch.blocks.len() - AGEING_STEP);
        (0..10).for_each(|_| sketch.add(key, 0));
        assert_eq!((sketch.estimate(key), sketch.rises), (6, sketch.period / 2));
        assert!((1..10_000).all(|other| sketch.estimate(KeyHash::fold(other)) == 4));
    }
}
