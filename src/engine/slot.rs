//! An entry, as a shard holds it beside its key.

use crate::eviction::Reservation;
use crate::expiry::Metadata;
use crate::hash::KeyHash;

#[derive(Clone)]
pub(crate) struct Slot<V> {
    pub(crate) value: V,
    pub(crate) meta: Metadata,
    pub(crate) hash: KeyHash,
    pub(super) reservation: Reservation,
}

impl<V: Clone> Slot<V> {
    pub(crate) fn new(hash: KeyHash, value: V, meta: Metadata) -> Self {
        Self { value, meta, hash, reservation: Reservation::NONE }
    }

    pub(crate) fn value(&self) -> V {
        self.value.clone()
    }
}
