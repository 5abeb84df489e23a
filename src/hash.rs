//! The 32-bit hash by which timers, eviction queues and watches refer to a key.

/// Distinct keys may share one, so it narrows a search and never ends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct KeyHash(u32);

impl KeyHash {
    #[inline]
    pub(crate) fn fold(hash: u64) -> Self {
        Self((hash ^ (hash >> 32)) as u32)
    }

    /// The form that hash tables take: they use both the top and the bottom bits.
    #[inline]
    pub(crate) fn wide(self) -> u64 {
        u64::from(self.0).wrapping_mul(0x9E37_79B9_7F4A_7C15)
    }

    /// 64 bits that are unrelated to `wide` and to those of any other odd `salt`.
    #[inline]
    pub(crate) fn remix(self, salt: u64) -> u64 {
        let product = u128::from(self.wide() ^ salt) * u128::from(salt);
        (product >> 64) as u64 ^ product as u64
    }
}
