//! What a table knows of a key, apart from its live entry.

use std::sync::Arc;

use super::flight::Flight;
use super::slot::Slot;
use crate::Error;
use crate::clock::{NEVER, Tick};
use crate::eviction::Seat;
use crate::hash::KeyHash;
use crate::tags::ShortMark;

/// Only loading reads see it. Each part ends at its own time, and the state goes with the last.
pub(crate) struct KeyState<K, V> {
    pub(super) key: K,
    pub(super) hash: KeyHash,
    /// The one load that may store its answer. It has no outcome for as long as it is here.
    pub(crate) flight: Option<Arc<Flight<V>>>,
    /// A `compute` is running, and may still make its change.
    pub(crate) is_computing: bool,
    /// The entry that expired.
    pub(super) stale: Option<Box<(K, Slot<V>)>>,
    pub(super) stale_until: Tick,
    /// The last load gave no value: it found nothing, or it failed.
    pub(crate) absence: Option<Result<(), Error>>,
    pub(crate) absence_until: Tick,
    /// A remembered miss answers only while no tag has been invalidated since this.
    pub(crate) absence_mark: ShortMark,
    /// No refresh starts before this. It is 0 unless refreshes are paused. An init that refreshes
    /// holds a pause, and is revoked if that runs out.
    pub(crate) paused_until: Tick,
    /// The stale entry's share of the budget, or else the absence's.
    pub(super) seat: Seat,
}

impl<K, V> KeyState<K, V> {
    pub(super) fn new(key: K, hash: KeyHash) -> Self {
        let (flight, stale, stale_until, absence, absence_until, paused_until) = Default::default();
        let (is_computing, seat) = (false, Seat::NONE);
        Self {
            key,
            hash,
            flight,
            is_computing,
            stale,
            stale_until,
            absence,
            absence_until,
            absence_mark: ShortMark::default(),
            paused_until,
            seat,
        }
    }

    pub(super) fn has(&self, flight: &Arc<Flight<V>>) -> bool {
        self.flight.as_ref().is_some_and(|own| Arc::ptr_eq(own, flight))
    }

    pub(crate) fn stale(&self) -> Option<&Slot<V>> {
        self.stale.as_ref().map(|stale| &stale.1)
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
