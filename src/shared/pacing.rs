//! How much one caller puts in the store's queue at a time, so that bulk calls never overflow it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub(super) const KEYS_PER_CALL: usize = 500;
const BYTES_PER_CALL: usize = 4 << 20;
/// One huge value must not make every read go alone.
const LARGEST_TYPICAL: usize = 256 << 10;

/// Gathers the items of one call.
pub(super) struct CallGroup<T> {
    items: Vec<T>,
    bytes: usize,
}

impl<T> Default for CallGroup<T> {
    fn default() -> Self {
        Self { items: Vec::new(), bytes: 0 }
    }
}

impl<T> CallGroup<T> {
    pub(super) fn push(&mut self, bytes: usize, item: T) {
        self.items.push(item);
        self.bytes += bytes;
    }

    pub(super) fn is_full(&self) -> bool {
        self.items.len() >= KEYS_PER_CALL || self.bytes >= BYTES_PER_CALL
    }

    pub(super) fn take(&mut self) -> Vec<T> {
        std::mem::take(self).items
    }
}

/// A moving average of the sizes of a table's stored values, which tells what a read will cost.
#[derive(Default)]
pub(super) struct TypicalSize(AtomicUsize);

impl TypicalSize {
    pub(super) fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub(super) fn note(&self, bytes: usize) {
        self.0.store((7 * self.get() + bytes.min(LARGEST_TYPICAL)) / 8, Relaxed);
    }
}
