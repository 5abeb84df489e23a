//! Linux's clocks, for threads on which Tokio's clock is the real one.
//!
//! Only a current-thread runtime can be paused. Asking for the runtime's kind writes to a
//! reference count that all its workers share, so a thread remembers the answer for a moment.

use std::cell::Cell;
use std::time::Instant;

use rustix::time::{ClockId, clock_getres};
use tokio::runtime::{Handle, RuntimeFlavor};

use super::pausing::CAN_PAUSE;
use super::{EPOCH, suspension};

/// How many microseconds a thread believes that it is in a multi-thread runtime.
const TRUST: u64 = 1_000;
/// How many readings a thread takes from Tokio before it asks again. That is never wrong.
const TOKIO_READINGS: u8 = 64;
/// A slower coarse clock could not keep idle limits to 10 ms.
const COARSEST_NANOS: i64 = 4_000_000;

thread_local! {
    static REAL_UNTIL: Cell<u64> = const { Cell::new(0) };
    static TOKIO_READINGS_LEFT: Cell<u8> = const { Cell::new(0) };
}

/// Its readings are microseconds, or `None` where the caller must ask Tokio.
#[derive(Clone, Copy)]
pub(super) struct SystemClock {
    /// Added to the system's own reading, modulo 2^64.
    offset: u64,
    /// The same in milliseconds, rounded down, and less `EPOCH`.
    offset_millis: u64,
    has_fine_ticks: bool,
    /// How long the machine had been suspended when the table was built.
    suspended_before: u64,
}

impl SystemClock {
    /// A clock that agrees with `convert`, by the tightest of a few tries.
    pub(super) fn new(convert: impl Fn(Instant) -> u64) -> Self {
        let suspended_before = suspension::total();
        let sample = || {
            let (before, reading) = (Instant::now(), suspension::micros(ClockId::Monotonic));
            (before.elapsed(), convert(before).wrapping_sub(reading))
        };
        let (_, offset) = sample().min(sample()).min(sample());
        let offset = offset.wrapping_sub(suspended_before);
        let step = clock_getres(ClockId::RealtimeCoarse);
        Self {
            offset,
            offset_millis: offset
                .wrapping_sub(EPOCH)
                .cast_signed()
                .div_euclid(1_000)
                .cast_unsigned(),
            has_fine_ticks: step.tv_sec == 0 && step.tv_nsec as i64 <= COARSEST_NANOS,
            suspended_before,
        }
    }

    /// How long the machine has been suspended since the table was built.
    #[inline]
    pub(super) fn suspended(self) -> u64 {
        suspension::total() - self.suspended_before
    }

    /// Makes this thread check again whether its runtime's clock can be paused.
    pub(super) fn forget_runtime() {
        REAL_UNTIL.set(0);
    }

    #[inline]
    pub(super) fn exact(self) -> Option<u64> {
        if_real::<1>(suspension::uptime).map(|now| now.wrapping_add(self.offset))
    }

    /// Milliseconds from `EPOCH`. It moves every few of them, and costs a sixth as much.
    #[inline(always)]
    pub(super) fn coarse_millis(&self) -> Option<u64> {
        let read = || suspension::coarse_uptime_millis(&self.has_fine_ticks);
        if_real::<1_000>(read).map(|now| now.wrapping_add(self.offset_millis))
    }

    /// This thread's last exact reading, if the processor's cycle counter has barely moved since.
    /// The system's own reading waits for all earlier loads, which costs a write a third more.
    #[inline]
    pub(super) fn recent(self) -> Option<u64> {
        /// Under 0.1 ms on any counter that runs at 500 MHz or more.
        const FRESH_CYCLES: u64 = 50_000;
        thread_local!(static LAST: Cell<(u64, u64)> = const { Cell::new((0, 0)) });

        let read = || {
            let (cycles, (read_at, _)) = (cycle_counter(), LAST.get());
            if cycles.is_none_or(|cycles| cycles.wrapping_sub(read_at) >= FRESH_CYCLES) {
                LAST.set((cycles.unwrap_or(0), suspension::uptime()));
            }
            LAST.get().1
        };
        if_real::<1>(read).map(|now| now.wrapping_add(self.offset))
    }
}

/// `read` counts units of `MICROS`.
#[inline(always)]
fn if_real<const MICROS: u64>(read: impl FnOnce() -> u64) -> Option<u64> {
    if !CAN_PAUSE {
        return Some(read());
    }
    let real_until = REAL_UNTIL.get();
    let trusted = (real_until != 0).then(read).filter(|reading| reading * MICROS < real_until);
    trusted.or_else(|| read_if_real().map(|now| now / MICROS))
}

#[inline(never)]
fn read_if_real() -> Option<u64> {
    REAL_UNTIL.set(0);
    if let Some(left) = TOKIO_READINGS_LEFT.get().checked_sub(1) {
        TOKIO_READINGS_LEFT.set(left);
        return None;
    }
    let now = suspension::uptime();
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => REAL_UNTIL.set(now + TRUST),
        Ok(_) => TOKIO_READINGS_LEFT.set(TOKIO_READINGS),
        Err(_) => {}
    }
    (TOKIO_READINGS_LEFT.get() == 0).then_some(now)
}

#[inline]
fn cycle_counter() -> Option<u64> {
    #[cfg(target_arch = "x86_64")]
    return Some(safe_arch::read_timestamp_counter());
    #[cfg(not(target_arch = "x86_64"))]
    None
}
