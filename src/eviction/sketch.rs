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
        let blocks = (capacity * COUNTERS_PER_ROW_AND_ENTRY).div_ceil(COUNTERS_PER_WORD);
        Self {
            blocks: vec![[0; 4]; blocks.max(64)].into(),
            rises: 0,
            period: capacity * RISES_PER_ENTRY,
            unaged: 0,
        }
    }

    #[inline]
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
