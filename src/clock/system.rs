//! Linux's monotonic clocks, for threads on which Tokio's clock is the real one.
//!
//! Only a current-thread runtime can be paused. Asking for the runtime's kind writes to a
//! reference count that all its workers share, so a thread remembers the answer for a moment.

use std::cell::Cell;
use std::sync::LazyLock;
use std::time::Instant;

use rustix::time::{ClockId, clock_getres, clock_gettime};
use tokio::runtime::{Handle, RuntimeFlavor};

use super::{MILLISECOND, SECOND, Tick};

/// How long a thread believes that it is in a multi-thread runtime.
const TRUST: Tick = MILLISECOND;
/// How many readings a thread takes from Tokio before it asks again. That is never wrong.
const TOKIO_READINGS: u8 = 64;
/// A slower coarse clock could not keep idle limits to 10 ms.
const COARSEST_NANOS: i64 = 4_000_000;

thread_local! {
    static REAL_UNTIL: Cell<Tick> = const { Cell::new(0) };
    static TOKIO_READINGS_LEFT: Cell<u8> = const { Cell::new(0) };
}

/// One moment as both an `Instant` and a system reading, from the tightest of a few tries.
static ANCHOR: LazyLock<(Instant, Tick)> = LazyLock::new(|| {
    let sample = || {
        let before = Instant::now();
        let reading = micros(ClockId::Monotonic);
        (before.elapsed(), before, reading)
    };
    let (_, instant, reading) = sample().min(sample()).min(sample());
    (instant, reading)
});

#[derive(Clone, Copy)]
pub(super) enum Precision {
    Exact,
    /// Moves every few milliseconds, and costs a sixth as much.
    Coarse,
}

pub(super) struct SystemClock {
    /// Added to a system reading, modulo 2^64, it gives the table's tick.
    offset: Tick,
    coarse_is_usable: bool,
}

impl SystemClock {
    /// A clock that reads `tick` at `instant`.
    pub(super) fn new(instant: Instant, tick: Tick) -> Self {
        let (anchor, anchor_reading) = *ANCHOR;
        let reading = anchor_reading
            .wrapping_add(instant.duration_since(anchor).as_micros() as Tick)
            .wrapping_sub(anchor.duration_since(instant).as_micros() as Tick);
        let step = clock_getres(ClockId::MonotonicCoarse);
        Self {
            offset: tick.wrapping_sub(reading),
            coarse_is_usable: step.tv_sec == 0 && step.tv_nsec as i64 <= COARSEST_NANOS,
        }
    }

    /// `None` where the caller must ask Tokio.
    #[inline(always)]
    pub(super) fn read(&self, precision: Precision) -> Option<Tick> {
        let id = match precision {
            Precision::Coarse if self.coarse_is_usable => ClockId::MonotonicCoarse,
            _ => ClockId::Monotonic,
        };
        let real_until = REAL_UNTIL.get();
        if real_until != 0 {
            let reading = micros(id);
            if reading < real_until {
                return Some(reading.wrapping_add(self.offset));
            }
        }
        read_if_real(id).map(|reading| reading.wrapping_add(self.offset))
    }

    /// This thread's last exact reading, if the processor's cycle counter has barely moved since.
    /// The system's own reading waits for all earlier loads, which costs a write a third more.
    #[cfg(target_arch = "x86_64")]
    #[inline]
    pub(super) fn recent(&self) -> Option<Tick> {
        /// Under 0.1 ms on any counter that runs at 500 MHz or more.
        const FRESH_CYCLES: u64 = 50_000;
        thread_local!(static LAST: Cell<(u64, Tick)> = const { Cell::new((0, 0)) });

        let real_until = REAL_UNTIL.get();
        if real_until == 0 {
            return None;
        }
        let (cycles, (read_at, mut reading)) = (safe_arch::read_timestamp_counter(), LAST.get());
        if cycles.wrapping_sub(read_at) >= FRESH_CYCLES {
            reading = micros(ClockId::Monotonic);
            LAST.set((cycles, reading));
        }
        (reading < real_until).then(|| reading.wrapping_add(self.offset))
    }
}

pub(super) fn forget_runtime() {
    REAL_UNTIL.set(0);
}

#[inline(never)]
fn read_if_real(id: ClockId) -> Option<Tick> {
    clock_is_real().then(|| micros(id))
}

fn clock_is_real() -> bool {
    forget_runtime();
    if let Some(left) = TOKIO_READINGS_LEFT.get().checked_sub(1) {
        TOKIO_READINGS_LEFT.set(left);
        return false;
    }
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => {
            REAL_UNTIL.set(micros(ClockId::Monotonic) + TRUST);
            true
        }
        Ok(_) => {
            TOKIO_READINGS_LEFT.set(TOKIO_READINGS);
            false
        }
        Err(_) => true,
    }
}

#[inline]
fn micros(id: ClockId) -> Tick {
    let reading = clock_gettime(id);
    reading.tv_sec as Tick * SECOND + Tick::from(reading.tv_nsec as u32 / 1_000)
}
