//! A deadline on the system's wall clock, which may jump ahead of the table's own.

use std::num::NonZeroU64;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Microseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WallTime(NonZeroU64);

impl WallTime {
    pub(super) fn of(time: SystemTime) -> Self {
        let micros = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros();
        Self(NonZeroU64::new(micros.try_into().unwrap_or(u64::MAX)).unwrap_or(NonZeroU64::MIN))
    }

    pub(super) fn has_passed(self) -> bool {
        self <= Self::of(SystemTime::now())
    }
}

/// How long it is until `time`, or zero.
pub(crate) fn time_until(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::now()).unwrap_or_default()
}
