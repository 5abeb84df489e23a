//! Time that includes what the machine spends suspended, which Linux's monotonic clock leaves out.
//!
//! Linux has no coarse form of its boot clock. So a thread watches the coarse wall clock, which
//! changes at each tick of the kernel and after any suspension, and reads the exact ones only then.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::time::{ClockId, clock_gettime};

/// Readings of two clocks differ by chance, so a smaller gap is no suspension.
const SHORTEST_MICROS: u64 = 1_000;

/// Shared, so that all threads convert a moment alike.
static TOTAL_MICROS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The coarse wall clock, when this thread last saw it change.
    static TICK: Cell<u64> = const { Cell::new(0) };
    /// The coarse wall clock at this thread's last coarse reading, and the uptime in milliseconds
    /// then.
    static LAST_COARSE: Cell<(u64, u64)> = const { Cell::new((0, 0)) };
}

/// The microseconds for which the machine has been suspended. It never falls.
#[inline]
pub(super) fn total() -> u64 {
    let tick = kernel_tick();
    if tick != TICK.get() {
        measure(tick);
    }
    known_total()
}

/// The microseconds since the machine started.
#[inline]
pub(super) fn uptime() -> u64 {
    total() + micros(ClockId::Monotonic)
}

/// It is as old as one tick at most, and exact unless the kernel `has_fine_ticks`.
#[inline(always)]
pub(super) fn coarse_uptime_millis(has_fine_ticks: &bool) -> u64 {
    let (tick, (read_at, millis)) = (kernel_tick(), LAST_COARSE.get());
    if tick == read_at { millis } else { read_coarse_anew(tick, has_fine_ticks) }
}

#[cold]
fn read_coarse_anew(tick: u64, has_fine_ticks: &bool) -> u64 {
    let millis = uptime() / 1_000;
    if *has_fine_ticks {
        LAST_COARSE.set((tick, millis));
    }
    millis
}

#[inline(always)]
fn kernel_tick() -> u64 {
    let wall = clock_gettime(ClockId::RealtimeCoarse);
    (wall.tv_sec as u64) << 32 | wall.tv_nsec as u64
}

#[cold]
fn measure(tick: u64) {
    // In this order, a delay between the two makes the gap too small, and never too large.
    let boot = micros(ClockId::Boottime);
    let monotonic = micros(ClockId::Monotonic);
    let gap = boot.saturating_sub(monotonic);
    if gap >= TOTAL_MICROS.load(Relaxed) + SHORTEST_MICROS {
        TOTAL_MICROS.fetch_max(gap, Relaxed);
    }
    TICK.set(tick);
}

#[inline]
fn known_total() -> u64 {
    let total = TOTAL_MICROS.load(Relaxed);
    #[cfg(test)]
    let total = total + tests::SIMULATED_MICROS.get();
    total
}

#[inline]
pub(super) fn micros(id: ClockId) -> u64 {
    let reading = clock_gettime(id);
    reading.tv_sec as u64 * 1_000_000 + u64::from(reading.tv_nsec as u32 / 1_000)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::Instant;

    use super::*;
    use crate::{Expiry, Table, Ttl};

    const HOUR: Duration = Duration::from_secs(3_600);

    thread_local!(pub(super) static SIMULATED_MICROS: Cell<u64> = const { Cell::new(0) });

    fn suspend_for(span: Duration) {
        SIMULATED_MICROS.set(SIMULATED_MICROS.get() + span.as_micros() as u64);
        LAST_COARSE.take();
    }

    #[test]
    fn entries_age_while_the_machine_is_suspended() {
        suspend_for(HOUR);
        let table = Table::new();
        let ending = [HOUR.into(), Expiry::idle(HOUR), Expiry::at(Instant::now() + HOUR)];
        for (key, expiry) in ending.into_iter().enumerate() {
            table.sync().set_with(key, (), expiry);
        }
        table.sync().set_with(3, (), 3 * HOUR);
        assert_eq!([0, 1, 2, 3].map(|key| table.sync().touch(&key)), [true; 4]);

        suspend_for(2 * HOUR);
        assert_eq!([0, 1, 2, 3].map(|key| table.sync().touch(&key)), [false, false, false, true]);

        // An `Instant` has stood still, and is still converted right in both directions.
        table.sync().set_with(4, (), Expiry::at(Instant::now() + HOUR));
        for key in [3, 4] {
            let Some(Ttl::In(left)) = table.ttl(&key) else { panic!("{key} has no deadline") };
            let until_deadline = table.peek(&key).unwrap().deadline.unwrap() - Instant::now();
            assert!(left.abs_diff(HOUR) < HOUR / 60 && until_deadline.abs_diff(HOUR) < HOUR / 60);
        }
    }
}
