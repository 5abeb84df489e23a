//! Which flights a caller joins, and which outcomes it can return.

use std::sync::atomic::Ordering::SeqCst;

use crate::engine::{Flight, Guarantee, Outcome, Runner, Terms};
use crate::tags::ShortMark;

/// After this many errors of other types, a caller joins only flights that have its own type.
/// Otherwise a stream of failing loads could keep it from ever running its own.
const PATIENCE: u8 = 3;

#[derive(Clone, Copy)]
pub(super) struct Seeker {
    /// The terms that its own load would have.
    pub(super) own: Terms,
    least: Guarantee,
    foreign_errors: u8,
    /// Its table's tag mark when it began.
    mark: ShortMark,
}

impl Seeker {
    pub(super) fn new(own: Terms, mark: ShortMark) -> Self {
        Self { own, least: own.guarantee.min(Guarantee::Loads), foreign_errors: 0, mark }
    }

    pub(super) fn joins(&self, flight: Terms) -> bool {
        // An async load might need the very thread that would block on it.
        let is_safe = self.own.runner != Runner::Thread || flight.runner == Runner::Thread;
        let is_patient = self.foreign_errors < PATIENCE || flight.fails_like(self.own);
        flight.guarantee >= self.least && is_safe && is_patient
    }

    /// The outcome of a flight that has landed, unless the caller is to ask the table again.
    pub(super) fn accepts<'a, V>(&mut self, flight: &'a Flight<V>) -> Option<&'a Outcome<V>> {
        match flight.outcome.get()? {
            _ if flight.mark().is_before(self.mark) && flight.is_outdated.load(SeqCst) => {}
            // Joining more loads that may find nothing could starve this caller too.
            Ok(None) if self.least < self.own.guarantee => self.least = self.own.guarantee,
            Err(failure) if failure.error.is_stalled() => {}
            // The init was cancelled, panicked or ran out of time.
            Err(failure) if flight.terms.is_init() && failure.error.of_init().is_none() => {}
            Err(_) if !flight.terms.fails_like(self.own) => self.foreign_errors += 1,
            outcome => return Some(outcome),
        }
        None
    }
}
