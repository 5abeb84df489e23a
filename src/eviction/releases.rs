//! Giving the weight of many entries back at once.

use smallvec::SmallVec;

use super::{Budget, Seat};

/// Seats that are released together when this drops. With no lock taken in between, the cache
/// misses of many removals overlap.
pub(crate) struct Releases<'a> {
    budget: Option<&'a Budget>,
    seats: SmallVec<[Seat; 16]>,
}

impl<'a> Releases<'a> {
    #[inline]
    pub(crate) fn new(budget: Option<&'a Budget>) -> Self {
        Self { budget, seats: SmallVec::new() }
    }

    /// Takes over an entry's seat, and leaves it none.
    #[inline]
    pub(crate) fn take(&mut self, seat: &mut Seat) {
        if self.budget.is_some() {
            self.seats.push(std::mem::replace(seat, Seat::NONE));
        }
    }
}

impl Drop for Releases<'_> {
    fn drop(&mut self) {
        if let Some(budget) = self.budget {
            budget.release_all(&mut self.seats);
        }
    }
}
