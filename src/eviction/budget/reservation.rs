//! An entry's share of the budget, and its place there.

use crate::eviction::queues::INDEX_BITS;

const PINNED: u32 = 1 << 31;
pub(super) const MAX_LANES: usize = (PINNED >> INDEX_BITS) as usize;
/// The top number is kept for `Reservation::NONE`.
pub(super) const MAX_PINS: u32 = PINNED - 1;

/// What an entry asks of the budget.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    /// At least 1, so that every bound holds.
    pub(crate) weight: u64,
    pub(crate) is_pinned: bool,
}

impl Share {
    pub(crate) fn of(weight: u64) -> Self {
        Self { weight, is_pinned: false }
    }
}

/// An entry's lane and its index there, or its number among the pinned entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Reservation(u32);

impl Reservation {
    /// The table has no budget, or the entry has no share of it.
    pub(crate) const NONE: Self = Self(u32::MAX);

    pub(super) fn new(lane: usize, index: u32) -> Self {
        Self((lane as u32) << INDEX_BITS | index)
    }

    pub(super) fn pinned(number: u32) -> Self {
        Self(PINNED | number)
    }

    #[inline]
    pub(crate) fn is_pinned(self) -> bool {
        self.0 >= PINNED && self != Self::NONE
    }

    /// Its lane and index, if the policy has it.
    #[inline]
    pub(super) fn parts(self) -> Option<(usize, u32)> {
        (self.0 < PINNED)
            .then_some(((self.0 >> INDEX_BITS) as usize, self.0 & ((1 << INDEX_BITS) - 1)))
    }
}
