//! Which flights a caller joins, and which outcomes it can return.

use std::sync::atomic::Ordering::SeqCst;

use super::unshared::is_unshared;
use crate::clock::{NEVER, Tick};
use crate::engine::{Flight, Guarantee, Runner, Terms};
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
    /// Only the first flight that it finds can have begun before it did.
    has_waited: bool,
    /// A load has left it to load for itself, so it waits for no other.
    pub(super) is_passed: bool,
    /// When it gives up. It is set once a load has let it down, so that the next takes it no
    /// further than the first could have.
    pub(super) deadline: Tick,
}

impl Seeker {
    pub(super) fn new(own: Terms, mark: ShortMark) -> Self {
        let least = own.guarantee.min(Guarantee::Loads);
        Self {
            own,
            least,
            foreign_errors: 0,
            mark,
            has_waited: false,
            is_passed: false,
            deadline: NEVER,
        }
    }

    pub(super) fn joins(&self, flight: Terms) -> bool {
        // An async load might need the very thread that would block on it.
        let is_safe = self.own.runner != Runner::Thread || flight.runner == Runner::Thread;
        let is_patient = self.foreign_errors < PATIENCE || flight.fails_like(self.own);
        flight.guarantee >= self.least && is_safe && is_patient
    }

    /// Whether the caller can return the outcome of a flight that has landed. If not, it is to ask
    /// the table again. It `has_joined` the flight if another caller began it.
    pub(super) fn accepts<V>(&mut self, flight: &Flight<V>, has_joined: bool) -> bool {
        let is_older = !self.has_waited && flight.mark().is_before(self.mark);
        self.has_waited = true;
        let Some(outcome) = flight.outcome.get() else { return false };
        match outcome {
            _ if has_joined && is_older && flight.is_outdated.load(SeqCst) => {}
            // Joining more loads that may find nothing could starve this caller too.
            Ok(None) if self.least < self.own.guarantee => self.least = self.own.guarantee,
            Err(failure) if failure.is_given_up => {}
            // The init was cancelled, panicked or ran out of time.
            Err(failure) if flight.terms.is_init() && failure.error.of_init().is_none() => {}
            Err(_) if !flight.terms.fails_like(self.own) => self.foreign_errors += 1,
            Err(failure) if is_unshared(failure) => self.is_passed = true,
            Err(_) if has_joined && flight.fails_with_others.load(SeqCst) => {}
            _ => return true,
        }
        false
    }
}
