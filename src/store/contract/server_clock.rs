//! Puts a deadline on a server's clock, which may be set to any time.
//!
//! A write must not land after the repeat of its invalidation. Each change carries a deadline on
//! the server's clock, one timeout after it was sent, and the server refuses it after that. A
//! change whose connection breaks fails only at that deadline. So once a call has returned, its
//! change will not begin.
//!
//! A node reads the server's clock at each heartbeat. That reading is late by the time that it took
//! to arrive, so the deadline passes on the server first. If a server refuses a change that is on
//! time, the node takes a new reading and sends it once more. A cluster's deadline comes from its
//! slowest clock.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

/// What a server's clock showed, and when this node learned of it.
#[derive(Clone, Copy)]
pub(crate) struct ClockReading {
    shown: SystemTime,
    received: Instant,
}

impl ClockReading {
    pub(crate) fn just_received(shown: SystemTime) -> Self {
        Self { shown, received: Instant::now() }
    }

    /// The least that the server's clock shows at `moment`. It is behind by the time that the
    /// reading took to arrive, so a deadline made from it passes there no later than here.
    pub(crate) fn at(self, moment: Instant) -> SystemTime {
        let later: Duration = moment - self.received;
        let earlier: Duration = self.received - moment;
        // One of the two is zero.
        self.shown + later - earlier
    }
}
