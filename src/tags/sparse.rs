//! When the index and the log shrink.

/// Whether a collection should give memory back.
pub(super) fn is_sparse(len: usize, capacity: usize) -> bool {
    len * 8 < capacity
}
