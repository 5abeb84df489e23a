//! An array that grows by doubling without moving, so that it can be used without a lock.

use std::sync::OnceLock;

use super::queues::INDEX_BITS;

const FIRST_SEGMENT_BITS: u32 = 6;
const SEGMENTS: usize = (INDEX_BITS - FIRST_SEGMENT_BITS + 1) as usize;

#[derive(Default)]
pub(super) struct Cells<T>([OnceLock<Box<[T]>>; SEGMENTS]);

impl<T: Default> Cells<T> {
    #[inline]
    pub(super) fn at(&self, index: u32) -> &T {
        let segment = u32::BITS - (index >> FIRST_SEGMENT_BITS).leading_zeros();
        let len = 1 << (FIRST_SEGMENT_BITS + segment.saturating_sub(1));
        let empty = || (0..len).map(|_| T::default()).collect();
        &self.0[segment as usize].get_or_init(empty)[index as usize & (len - 1)]
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.iter().filter_map(OnceLock::get).map(|segment| size_of_val(&**segment)).sum()
    }
}
