//! What this node knows of its servers' clocks. Each primary of a cluster has its own.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::endpoints::Primary;
use crate::store::contract::ClockReading;

#[derive(Default)]
pub(super) struct Clocks(Mutex<HashMap<Primary, ClockReading>>);

/// From the two numbers that `TIME` gives.
pub(super) fn reading((seconds, micros): (u32, u32)) -> ClockReading {
    let since_1970 = Duration::from_secs(seconds.into()) + Duration::from_micros(micros.into());
    ClockReading::just_received(SystemTime::UNIX_EPOCH + since_1970)
}

impl Clocks {
    pub(super) fn note(&self, primary: Primary, reading: ClockReading) {
        self.0.lock().insert(primary, reading);
    }

    pub(super) fn forget(&self, primary: &Primary) {
        self.0.lock().remove(primary);
    }

    pub(super) fn forget_all(&self) {
        self.0.lock().clear();
    }

    /// What the slowest clock shows at `moment`, since a script may go to any primary. With no
    /// reading, it is a time that has passed everywhere.
    pub(super) fn earliest_at(&self, moment: Instant) -> SystemTime {
        let earliest = self.0.lock().values().map(|reading| reading.at(moment)).min();
        earliest.unwrap_or(SystemTime::UNIX_EPOCH)
    }
}
