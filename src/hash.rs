//! How a key is asked for, and the 32-bit hash by which timers, reservations and watches refer to
//! it.

use std::borrow::Borrow;
use std::hash::{Hash, Hasher};

use equivalent::Equivalent;

/// Stands for a `K` in a search, and hashes as that key does.
pub(crate) trait Query<K>: Hash + Copy {
    fn is(self, key: &K) -> bool;
}

impl<K: Borrow<Q>, Q: Hash + Eq + ?Sized> Query<K> for &Q {
    fn is(self, key: &K) -> bool {
        key.borrow() == self
    }
}

/// A query that no key can be borrowed as.
#[derive(Hash)]
pub(crate) struct Alike<'a, Q: ?Sized>(pub(crate) &'a Q);

impl<K, Q: Hash + Equivalent<K> + ?Sized> Query<K> for Alike<'_, Q> {
    fn is(self, key: &K) -> bool {
        self.0.equivalent(key)
    }
}

impl<Q: ?Sized> Copy for Alike<'_, Q> {}

impl<Q: ?Sized> Clone for Alike<'_, Q> {
    fn clone(&self) -> Self {
        *self
    }
}

/// Distinct keys may share one, so it narrows a search and never ends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct KeyHash(u32);

impl KeyHash {
    pub(crate) fn fold(hash: u64) -> Self {
        Self((hash ^ (hash >> 32)) as u32)
    }

    /// The form that hash tables take: they use both the top and the bottom bits.
    pub(crate) fn wide(self) -> u64 {
        u64::from(self.0).wrapping_mul(0x9E37_79B9_7F4A_7C15)
    }

    /// 64 bits that are unrelated to `wide` and to those of any other odd `salt`.
    pub(crate) fn remix(self, salt: u64) -> u64 {
        let product = u128::from(self.wide() ^ salt) * u128::from(salt);
        (product >> 64) as u64 ^ product as u64
    }
}

/// Adds up the bytes that a key feeds to a hasher, which is about what it holds on the heap.
pub(crate) struct ByteCount(pub(crate) usize);

impl Hasher for ByteCount {
    fn write(&mut self, bytes: &[u8]) {
        self.0 += bytes.len();
    }

    fn finish(&self) -> u64 {
        self.0 as u64
    }
}
