//! Who runs an init's flight, and who may take it over. Roles change only under the shard's lock.
//!
//! A leader runs its init for the flight. A successor is a waiter whose own init has the same
//! terms. When the last leader leaves, one successor leads the same flight, so the other waiters
//! sleep on. A successor also joins a leader that is overdue, and then the first value stands.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use tokio::sync::Notify;

use crate::clock::Tick;

/// Up to this many successors all hear of a vacancy, in case nobody is polling the first.
const FEW_SUCCESSORS: usize = 16;

pub(crate) struct Succession {
    leaders: AtomicUsize,
    successors: AtomicUsize,
    /// When the newest leader began.
    led_since: AtomicU64,
    has_dropped_an_error: AtomicBool,
    vacancy: Notify,
}

impl Succession {
    pub(crate) fn new(led_since: Tick) -> Self {
        Self {
            leaders: 1.into(),
            successors: 0.into(),
            led_since: led_since.into(),
            has_dropped_an_error: false.into(),
            vacancy: Notify::new(),
        }
    }

    pub(crate) fn led_since(&self) -> Tick {
        self.led_since.load(Relaxed)
    }

    pub(crate) fn is_vacant(&self) -> bool {
        self.leaders.load(Relaxed) == 0
    }

    pub(crate) fn has_overtaken(&self) -> bool {
        self.leaders.load(Relaxed) > 1
    }

    /// Whether a leader's error is to give way to the other leader. Only one does, or the waiters
    /// of a source that always fails slowly would each have to try it.
    pub(crate) fn drops_error(&self) -> bool {
        self.has_overtaken() && !self.has_dropped_an_error.swap(true, Relaxed)
    }

    pub(crate) fn announce_vacancy(&self) {
        match self.successors.load(Relaxed) {
            ..=FEW_SUCCESSORS => self.vacancy.notify_waiters(),
            _ => self.vacancy.notify_one(),
        }
    }

    pub(crate) async fn vacancy(&self) {
        let announced = self.vacancy.notified();
        if !self.is_vacant() {
            announced.await;
        }
    }

    pub(crate) fn add_successor(&self) {
        self.successors.fetch_add(1, Relaxed);
    }

    pub(crate) fn promote_successor(&self, now: Tick) {
        self.successors.fetch_sub(1, Relaxed);
        self.leaders.fetch_add(1, Relaxed);
        self.led_since.store(now, Relaxed);
    }

    /// Takes away a successor or a leader, and says whether anyone is left.
    pub(crate) fn resign(&self, is_successor: bool) -> bool {
        if is_successor { &self.successors } else { &self.leaders }.fetch_sub(1, Relaxed);
        !self.is_vacant() || self.successors.load(Relaxed) > 0
    }
}
