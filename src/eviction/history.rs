//! What the policy remembers of keys that have left.

use super::sketch::Sketch;
use crate::hash::KeyHash;

const SLOTS_PER_BUCKET: usize = 8;
const EMPTY: u16 = 0;
const GHOSTS_PER_ENTRY: usize = 4;
const ENTRIES_PER_NEAR_KEY: usize = 8;

pub(super) struct History {
    pub(super) sized_for: usize,
    pub(super) sketch: Sketch,
    /// Every key evicted lately.
    pub(super) ghosts: Fingerprints,
    /// Keys that a slightly larger probation area would have kept.
    pub(super) near_probation: Fingerprints,
    /// Keys that a slightly larger main area would have kept.
    pub(super) near_main: Fingerprints,
}

impl History {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            sized_for: capacity,
            sketch: Sketch::new(capacity),
            ghosts: Fingerprints::new(capacity * GHOSTS_PER_ENTRY, 0xA076_1D64_78BD_642F),
            near_probation: Fingerprints::new(
                capacity / ENTRIES_PER_NEAR_KEY,
                0xE703_7ED1_A0B4_28DB,
            ),
            near_main: Fingerprints::new(capacity / ENTRIES_PER_NEAR_KEY, 0x8EBC_6AF0_9C88_C6E3),
        }
    }

    pub(super) fn bytes_for(capacity: usize) -> usize {
        let slots = capacity * GHOSTS_PER_ENTRY + 2 * capacity / ENTRIES_PER_NEAR_KEY;
        Sketch::bytes_for(capacity) + slots * size_of::<u16>()
    }
}

/// A lossy set of keys, in which the oldest of a bucket makes way for the newest.
pub(super) struct Fingerprints {
    buckets: Box<[[u16; SLOTS_PER_BUCKET]]>,
    salt: u64,
}

impl Fingerprints {
    fn new(slots: usize, salt: u64) -> Self {
        let buckets = slots.div_ceil(SLOTS_PER_BUCKET).max(1);
        Self { buckets: vec![[EMPTY; SLOTS_PER_BUCKET]; buckets].into(), salt }
    }

    #[inline]
    pub(super) fn locate(&mut self, hash: KeyHash) -> (&mut [u16; SLOTS_PER_BUCKET], u16) {
        let bits = hash.remix(self.salt);
        let bucket = ((bits >> 32) * self.buckets.len() as u64) >> 32;
        (&mut self.buckets[bucket as usize], (bits as u16).max(EMPTY + 1))
    }

    #[inline]
    pub(super) fn put(&mut self, hash: KeyHash) {
        let (bucket, fingerprint) = self.locate(hash);
        bucket.copy_within(..SLOTS_PER_BUCKET - 1, 1);
        bucket[0] = fingerprint;
    }

    /// Forgets the key, and says whether it was there.
    #[inline]
    pub(super) fn take(&mut self, hash: KeyHash) -> bool {
        let (bucket, fingerprint) = self.locate(hash);
        // Without an early exit, this is one vector comparison.
        let found = bucket.iter().fold(false, |found, slot| found | (*slot == fingerprint));
        if found {
            *bucket = bucket.map(|slot| if slot == fingerprint { EMPTY } else { slot });
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ghosts_are_the_latest_keys_and_are_taken_once() {
        let mut ghosts = History::new(1_000).ghosts;
        (0..20_000).for_each(|key| ghosts.put(KeyHash::fold(key)));
        let mut taken = |keys: std::ops::Range<u64>| {
            keys.filter(|key| ghosts.take(KeyHash::fold(*key))).count()
        };
        assert!(taken(0..2_000) < 5 && taken(30_000..32_000) < 5);
        assert!(taken(18_000..20_000) > 1_950);
        assert!(taken(18_000..20_000) < 5);
    }
}
