//! An entry's times and hit count, packed into 24 bytes.
//!
//! A hash table has up to two buckets an entry, so each byte here costs two.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::Entry;
use crate::clock::{self, Clock, MILLISECOND, NEVER, SECOND, Tick};

const DEADLINE_BITS: u32 = NEVER.count_ones();

// The access word, from the bottom: hit code, four flags, and milliseconds in the top 42 bits.
const HIT_CODE: u64 = (1 << 16) - 1;
/// Someone saw the idle limit pass, so a slower reader must not extend it.
const LAPSED: u64 = 1 << 16;
/// A `retain` has copied this entry, and no write has changed it since.
const SEEN: u64 = 1 << 17;
/// The shard has a `KeyState` for this key, so a write must look for it.
const HAS_KEY_STATE: u64 = 1 << 18;
/// It is the copy that is kept of an expired entry.
const STALE: u64 = 1 << 19;
const ACCESSED_SHIFT: u32 = 22;
/// The hit code counts ones for this many bits, then twos, then fours.
const EXACT_HIT_BITS: u32 = 10;
/// 2^64 over the golden ratio. Its multiples spread evenly, at any stride.
const EVEN_SPREAD: u64 = 0x9E37_79B9_7F4A_7C15;

/// An idle limit as a 30-bit count of the finest unit that can hold it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct IdleLimit(u32);

impl IdleLimit {
    pub(super) const NONE: Self = Self(u32::MAX);
    /// They reach 17 minutes, 12 days, 124 days and 34 years.
    const UNITS: [Tick; 4] = [1, MILLISECOND, 10 * MILLISECOND, SECOND];

    pub(super) fn new(limit: Duration) -> Self {
        let span = clock::span(limit);
        let counts = Self::UNITS.iter().map(|unit| span.div_ceil(*unit));
        let fitting = counts.zip(0..).find(|(count, _)| *count < 1 << 30);
        fitting.map_or(Self::NONE, |(count, unit)| Self((count as u32) << 2 | unit))
    }

    #[inline]
    pub(super) fn span(self) -> Option<Tick> {
        (self != Self::NONE).then(|| Tick::from(self.0 >> 2) * Self::UNITS[self.0 as usize & 3])
    }
}

/// An `Expiry` with nothing left to choose, ready to apply under a lock.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(super) ttl: Tick,
    pub(super) not_after: Tick,
    pub(super) idle: IdleLimit,
}

impl Limits {
    /// One fixed deadline, whenever the entry is written.
    pub(crate) fn until(deadline: Tick) -> Self {
        Self { ttl: NEVER, not_after: deadline, idle: IdleLimit::NONE }
    }

    /// The fixed deadline of an entry written at `now`.
    #[inline]
    fn deadline(self, now: Tick) -> Tick {
        (now + self.ttl).min(self.not_after)
    }
}

pub(crate) struct Metadata {
    /// The fixed deadline, below the top 10 of the 42 bits of the creation time.
    deadline_and_created: u64,
    created_low: u32,
    idle: IdleLimit,
    access: AtomicU64,
}

impl Metadata {
    #[inline]
    pub(crate) fn new(now: Tick, limits: Limits) -> Self {
        let created = now / MILLISECOND;
        Self {
            deadline_and_created: limits.deadline(now) | (created >> 32) << DEADLINE_BITS,
            created_low: created as u32,
            idle: limits.idle,
            access: AtomicU64::new(created << ACCESSED_SHIFT),
        }
    }

    /// After `update`: the idle time restarts.
    pub(crate) fn updated(&self, now: Tick) -> Self {
        let access = accessed_at(self.access.load(Relaxed), now) & !(SEEN | HAS_KEY_STATE);
        Self { access: AtomicU64::new(access), ..*self }
    }

    /// After `expire`: both limits are measured from `now`.
    pub(crate) fn retimed(&self, now: Tick, limits: Limits) -> Self {
        let since = if limits.idle == IdleLimit::NONE { 0 } else { now };
        Self {
            deadline_and_created: self.deadline_and_created & !NEVER | limits.deadline(now),
            idle: limits.idle,
            ..self.updated(since)
        }
    }

    /// After a refresh: new limits, with the old entry's last access and hits.
    pub(crate) fn refreshed(&self, now: Tick, limits: Limits) -> Self {
        Self { access: self.updated(0).access, ..Self::new(now, limits) }
    }

    #[inline]
    pub(crate) fn created(&self) -> Tick {
        let high = self.deadline_and_created >> DEADLINE_BITS;
        (high << 32 | u64::from(self.created_low)) * MILLISECOND
    }

    /// When it expires, if it is not accessed again.
    #[inline]
    pub(crate) fn deadline(&self) -> Tick {
        let fixed = self.deadline_and_created & NEVER;
        let Some(idle) = self.idle.span() else { return fixed };
        fixed.min(accessed(self.access.load(Relaxed)) + idle)
    }

    /// Once this has said no to one thread, it says no to all.
    #[inline]
    pub(crate) fn is_live(&self, now: Tick) -> bool {
        now < self.deadline_and_created & NEVER
            && self.idle.span().is_none_or(|idle| self.is_within(idle, now))
    }

    #[inline]
    fn is_within(&self, idle: Tick, now: Tick) -> bool {
        let lapse =
            |word| (word & LAPSED == 0 && accessed(word) + idle <= now).then_some(word | LAPSED);
        self.access.fetch_update(Relaxed, Relaxed, lapse).is_err_and(|word| word & LAPSED == 0)
    }

    /// Records an access, and says whether that changed anything. On a hot entry it rarely does.
    /// `serial` counts the reader's hits, and decides which of them a large count samples.
    #[inline]
    pub(crate) fn hit(&self, now: Tick, serial: u64) -> bool {
        let word = self.access.load(Relaxed);
        let doublings = (word & HIT_CODE) >> EXACT_HIT_BITS;
        let counts = serial.wrapping_mul(EVEN_SPREAD) <= u64::MAX >> doublings;
        let changes = counts | (word >> ACCESSED_SHIFT < now / MILLISECOND);
        if changes {
            let next =
                |word| (word & LAPSED == 0).then(|| accessed_at(word, now) + u64::from(counts));
            _ = self.access.fetch_update(Relaxed, Relaxed, next);
        }
        changes
    }

    pub(crate) fn hits(&self) -> u64 {
        const EXACT: u64 = 1 << EXACT_HIT_BITS;
        let code = self.access.load(Relaxed) & HIT_CODE;
        ((EXACT + code % EXACT) << (code / EXACT)) - EXACT
    }

    pub(crate) fn mark_seen(&self) {
        self.access.fetch_or(SEEN, Relaxed);
    }

    pub(crate) fn mark_stale(&self) {
        self.access.fetch_or(STALE, Relaxed);
    }

    pub(crate) fn is_seen(&self) -> bool {
        self.access.load(Relaxed) & SEEN != 0
    }

    pub(crate) fn set_has_key_state(&mut self, has: bool) {
        let word = self.access.get_mut();
        *word = if has { *word | HAS_KEY_STATE } else { *word & !HAS_KEY_STATE };
    }

    #[inline]
    pub(crate) fn has_key_state(&self) -> bool {
        self.access.load(Relaxed) & HAS_KEY_STATE != 0
    }

    pub(crate) fn describe<V>(&self, value: V, clock: &Clock) -> Entry<V> {
        Entry {
            value,
            created: clock.past_instant(self.created()),
            accessed: clock.past_instant(accessed(self.access.load(Relaxed))),
            hits: self.hits(),
            idle: self.idle.span().map(Duration::from_micros),
            deadline: clock.instant(self.deadline_and_created & NEVER),
            expires_at: clock.instant(self.deadline()),
            stale: self.access.load(Relaxed) & STALE != 0,
        }
    }
}

impl Clone for Metadata {
    fn clone(&self) -> Self {
        Self { access: AtomicU64::new(self.access.load(Relaxed)), ..*self }
    }
}

#[inline]
fn accessed(word: u64) -> Tick {
    (word >> ACCESSED_SHIFT) * MILLISECOND
}

/// The time of access never moves back, or a filed timer could be late.
#[inline]
fn accessed_at(word: u64, now: Tick) -> u64 {
    word.max(word & ((1 << ACCESSED_SHIFT) - 1) | (now / MILLISECOND) << ACCESSED_SHIFT)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn idle(limit: Duration) -> Limits {
        let mut limits = Limits::until(NEVER);
        limits.idle = IdleLimit::new(limit);
        limits
    }

    #[test]
    fn an_idle_limit_is_rounded_up_by_a_millionth_at_most() {
        for micros in (0..50).flat_map(|bits| [(1 << bits) - 1, 1 << bits]) {
            let kept = IdleLimit::new(Duration::from_micros(micros)).span().unwrap();
            assert!((micros..=micros + micros / 1_000_000).contains(&kept), "{micros}: {kept}");
        }
        assert_eq!(IdleLimit::new(Duration::from_secs(1 << 30)).span(), None);
    }

    #[test]
    fn a_slower_reader_neither_revives_an_entry_nor_moves_its_access_back() {
        let meta = Metadata::new(0, idle(Duration::from_secs(1)));
        meta.hit(SECOND / 2, 0);
        meta.hit(SECOND / 4, 1);
        assert_eq!(meta.deadline(), SECOND * 3 / 2);
        assert!(meta.is_live(SECOND * 3 / 2 - 1) && !meta.is_live(SECOND * 3 / 2));
        meta.hit(SECOND, 2);
        assert!(!meta.is_live(SECOND) && meta.deadline() == SECOND * 3 / 2);
    }

    #[test]
    fn a_hot_entrys_hits_are_sampled_and_its_access_time_is_not() {
        let meta = Metadata::new(0, idle(Duration::from_secs(1)));
        let writes = (0..100_000).filter(|serial| meta.hit(0, *serial)).count();
        assert!(writes < 8_000 && meta.hits().abs_diff(100_000) < 1_000);
        for serial in 1..100 {
            meta.hit(serial * MILLISECOND, serial);
            assert_eq!(meta.deadline(), serial * MILLISECOND + SECOND);
        }
    }
}
