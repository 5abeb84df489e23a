//! What a table knows of a key, apart from its live entry.

use std::sync::Arc;
use std::time::Duration;

use super::flight::Flight;
use super::slot::Slot;
use crate::clock::{NEVER, Tick};
use crate::eviction::Reservation;
use crate::hash::KeyHash;
use crate::{Error, Expiry};

/// An `expire` that came while the key was loading. The loaded value gets its expiry.
#[derive(Clone, Copy)]
pub(crate) struct Retiming {
    pub(crate) expiry: Expiry,
    pub(crate) asked: Tick,
    /// From this on, the load counts as revoked.
    pub(crate) deadline: Tick,
}

impl Retiming {
    /// For a load that counts as revoked from its start.
    pub(crate) fn over() -> Self {
        Self { expiry: Expiry::ttl(Duration::ZERO), asked: 0, deadline: 0 }
    }
}

/// Only loading reads see it. Each part ends at its own time, and the state goes with the last.
pub(crate) struct KeyState<K, V> {
    pub(super) key: K,
    pub(super) hash: KeyHash,
    /// The one load that may store its answer. It has no outcome for as long as it is here.
    pub(crate) flight: Option<Arc<Flight<V>>>,
    /// It goes with the flight.
    pub(crate) retiming: Option<Box<Retiming>>,
    /// How many calls of `clear` and `retain` had ended when the flight began.
    pub(crate) sweeps_ended: u32,
    /// A `compute` is running, and may still make its change.
    pub(crate) is_computing: bool,
    /// The entry that expired.
    pub(super) stale: Option<Box<Slot<V>>>,
    pub(super) stale_until: Tick,
    /// The last load gave no value: it found nothing, or it failed.
    pub(crate) absence: Option<Result<(), Error>>,
    pub(crate) absence_until: Tick,
    /// No refresh starts before this. It is 0 unless refreshes are paused. A running refresh holds
    /// a pause, and is revoked if that runs out.
    pub(crate) paused_until: Tick,
    /// The stale entry's share of the budget, or else the absence's.
    pub(super) reservation: Reservation,
    /// The stale entry's share has grown by an error's bytes.
    pub(super) has_weighed_an_error: bool,
}

impl<K, V> KeyState<K, V> {
    pub(super) fn new(key: K, hash: KeyHash) -> Self {
        Self {
            key,
            hash,
            flight: None,
            retiming: None,
            sweeps_ended: 0,
            is_computing: false,
            stale: None,
            stale_until: 0,
            absence: None,
            absence_until: 0,
            paused_until: 0,
            reservation: Reservation::NONE,
            has_weighed_an_error: false,
        }
    }

    pub(super) fn has(&self, flight: &Arc<Flight<V>>) -> bool {
        self.flight.as_ref().is_some_and(|own| Arc::ptr_eq(own, flight))
    }

    pub(crate) fn stale(&self) -> Option<&Slot<V>> {
        self.stale.as_deref()
    }

    pub(super) fn remembers_a_miss(&self) -> bool {
        matches!(self.absence, Some(Ok(())))
    }

    /// The latest that its flight's answer may be kept until.
    pub(crate) fn load_deadline(&self) -> Tick {
        self.retiming.as_ref().map_or(NEVER, |retiming| retiming.deadline)
    }

    /// No running load may store its answer, and no earlier one still answers.
    pub(super) fn revoke_load(&mut self) {
        self.forget();
        self.flight = None;
        self.paused_until = 0;
    }

    pub(super) fn revoke(&mut self) {
        self.revoke_load();
        self.is_computing = false;
    }

    pub(super) fn revoke_but_keep_stale(&mut self) {
        (self.flight, self.absence_until, self.is_computing) = (None, 0, false);
    }

    /// The stale entry and the absence end now, and are dropped once the lock is released.
    pub(super) fn forget(&mut self) {
        (self.stale_until, self.absence_until) = (0, 0);
    }

    /// When its next part ends.
    pub(super) fn deadline(&self) -> Tick {
        let ends = [self.stale_until, self.absence_until, self.paused_until];
        ends.into_iter().filter(|end| *end != 0).fold(NEVER, Tick::min)
    }
}
