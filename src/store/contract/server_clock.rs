//! Puts a deadline on a server's clock, which may be set to any time.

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
