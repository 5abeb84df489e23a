//! Who runs an init's flight, and who may take it over. It changes only under the shard's lock.
//!
//! A leader runs its init for the flight. An heir is a waiter whose own init has the same terms.
//! When the last leader leaves, one heir leads the same flight, so the other waiters sleep on. An
//! heir also joins a leader that is overdue, and then the first answer stands.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use tokio::sync::Notify;

use crate::clock::Tick;

pub(crate) struct Succession {
    leaders: AtomicUsize,
    heirs: AtomicUsize,
    /// When the newest leader began.
    led_since: AtomicU64,
    pub(crate) vacancy: Notify,
}

impl Succession {
    pub(crate) fn new(led_since: Tick) -> Self {
        Self {
            leaders: 1.into(),
            heirs: 0.into(),
            led_since: led_since.into(),
            vacancy: Notify::new(),
        }
    }

    pub(crate) fn led_since(&self) -> Tick {
        self.led_since.load(Relaxed)
    }

    pub(crate) fn is_vacant(&self) -> bool {
        self.leaders.load(Relaxed) == 0
    }

    pub(crate) fn add_heir(&self) {
        self.heirs.fetch_add(1, Relaxed);
    }

    pub(crate) fn promote_heir(&self, now: Tick) {
        self.heirs.fetch_sub(1, Relaxed);
        self.leaders.fetch_add(1, Relaxed);
        self.led_since.store(now, Relaxed);
    }

    /// Takes away an heir or a leader, and says whether anyone is left.
    pub(crate) fn resign(&self, is_heir: bool) -> bool {
        if is_heir { &self.heirs } else { &self.leaders }.fetch_sub(1, Relaxed);
        !self.is_vacant() || self.heirs.load(Relaxed) > 0
    }
}
