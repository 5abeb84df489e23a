//! An entry, as a shard holds it beside its key.

use crate::eviction::Seat;
use crate::expiry::Metadata;
use crate::hash::KeyHash;

#[derive(Clone)]
pub(crate) struct Slot<V> {
    pub(crate) value: V,
    pub(crate) meta: Metadata,
    pub(super) hash: KeyHash,
    pub(super) seat: Seat,
}

impl<V: Clone> Slot<V> {
    pub(crate) fn new(hash: KeyHash, value: V, meta: Metadata) -> Self {
        Self { value, meta, hash, seat: Seat::NONE }
    }

    pub(crate) fn value(&self) -> V {
        self.value.clone()
    }
}
