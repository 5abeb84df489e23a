//! An entry's times and hit count.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::access::{self, Access, Flag};
use super::packing::{Packing, Template, Times, Unpacked};
use super::wall_time::WallTime;
use crate::Entry;
use crate::clock::{self, Clock, CoarseTime, MILLISECOND, NEVER, Tick, Timeline};

/// An `Expiry` with nothing left to choose, ready to apply under a lock.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    ttl: Tick,
    not_after: Tick,
    idle: Tick,
    wall_time: Option<WallTime>,
    template: Option<Template>,
}

impl Limits {
    pub(super) fn new(ttl: Tick, not_after: Tick, idle: Tick) -> Self {
        Self { ttl, not_after, idle, wall_time: None, template: None }
    }

    pub(super) fn and_wall_time(self, deadline: WallTime) -> Self {
        Self { wall_time: Some(deadline), template: None, ..self }
    }

    /// One fixed deadline, whenever the entry is written.
    pub(crate) fn until(deadline: Tick) -> Self {
        Self::new(NEVER, deadline, NEVER)
    }

    /// The same limits, with the TTL measured from `start` and not from the write.
    pub(crate) fn counted_from(self, start: Tick) -> Self {
        let not_after = self.not_after.min(clock::after(start, self.ttl));
        Self { ttl: NEVER, not_after, template: None, ..self }
    }

    pub(crate) fn fixed_deadline(self) -> Tick {
        self.not_after
    }

    /// Whether an entry written at `now` would be expired already.
    pub(crate) fn is_over(self, now: Tick) -> bool {
        self.times(now).deadline <= now || self.idle == 0
    }

    /// For limits that many entries will have.
    pub(super) fn with_template(self) -> Self {
        Self {
            template: Template::new(self.ttl, self.idle).filter(|_| self.not_after == NEVER),
            ..self
        }
    }

    /// The times of an entry written at `now`.
    #[inline]
    fn times(self, now: Tick) -> Times {
        let deadline = (now + self.ttl).min(self.not_after);
        Times { created: now - now % MILLISECOND, deadline, idle: self.idle }
    }
}

impl Times {
    #[inline(always)]
    fn end(self, access: Access<'_>) -> Tick {
        if self.idle == NEVER {
            self.deadline
        } else {
            self.deadline.min(access.time() + self.idle)
        }
    }

    #[inline(always)]
    fn is_live(self, access: Access<'_>, now: Tick) -> bool {
        now < self.deadline && (self.idle == NEVER || access.is_within(self.idle, now))
    }
}

#[derive(Clone)]
pub(crate) struct Metadata(Packing);

impl Metadata {
    #[inline(always)]
    pub(crate) fn new(now: Tick, limits: Limits) -> Self {
        let from_template = limits.template.and_then(|template| template.pack_at(now));
        let pack = || Packing::new(limits.times(now), limits.wall_time, access::fresh(now));
        Self(from_template.unwrap_or_else(pack))
    }

    /// After `update`: the idle time restarts.
    pub(crate) fn updated(&self, now: Tick, tracks_access: bool) -> Self {
        let times = self.0.times();
        let accessed = if tracks_access || times.idle != NEVER { now } else { 0 };
        self.with(times, self.0.wall_time(), accessed)
    }

    /// After `expire`: both limits are measured from `now`.
    pub(crate) fn retimed(&self, now: Tick, limits: Limits) -> Self {
        let times = Times { created: self.created(), ..limits.times(now) };
        self.with(times, limits.wall_time, if limits.idle == NEVER { 0 } else { now })
    }

    /// After a refresh: new limits, with the old entry's last access and hits. An idle limit cannot
    /// go by an access time that was never kept.
    pub(crate) fn refreshed(&self, now: Tick, limits: Limits, tracks_access: bool) -> Self {
        let is_unknown = !tracks_access && self.0.times().idle == NEVER && limits.idle != NEVER;
        self.with(limits.times(now), limits.wall_time, if is_unknown { now } else { 0 })
    }

    fn with(&self, times: Times, wall_time: Option<WallTime>, accessed: Tick) -> Self {
        Self(Packing::new(times, wall_time, self.0.access().carried(accessed)))
    }

    /// For the copy that is kept of an expired entry.
    pub(crate) fn stale(&self) -> Self {
        Self(Packing::boxed(self.0.times(), None, self.0.access().carried(0), true))
    }

    #[inline]
    pub(crate) fn created(&self) -> Tick {
        self.0.times().created
    }

    /// When it expires, if it is not accessed again.
    #[inline(always)]
    pub(crate) fn deadline(&self) -> Tick {
        self.0.times().end(self.0.access())
    }

    /// A `deadline` for a caller that is to compare it with `now`.
    #[inline(always)]
    pub(crate) fn deadline_at(&self, now: Tick) -> Tick {
        self.0.times_at(now).end(self.0.access())
    }

    /// Once this has said no to one thread, it says no to all.
    #[inline(always)]
    pub(crate) fn is_live(&self, now: Tick) -> bool {
        self.0.times_at(now).is_live(self.0.access(), now)
    }

    /// Where to record a hit, if one comparison with a coarse reading of the clock shows it to be
    /// live.
    #[inline(always)]
    pub(crate) fn if_surely_live(&self, coarse: CoarseTime) -> Option<Access<'_>> {
        self.0.if_surely_live(coarse)
    }

    /// The same for an entry with an idle limit, whose hit must always be recorded.
    #[inline(always)]
    pub(crate) fn if_surely_not_idle(&self, coarse: CoarseTime) -> Option<Access<'_>> {
        self.0.if_surely_not_idle(coarse)
    }

    /// Records an access if the entry is live, and gives its time. `count` gives the number of the
    /// reader's hits, or `None` where access is not tracked.
    #[inline(always)]
    pub(crate) fn hit_if_live(
        &self,
        coarse: CoarseTime,
        clock: &Clock,
        count: impl FnOnce() -> Option<u64>,
    ) -> Option<Tick> {
        let (times, access) = (self.0.times_at(coarse.tick), self.0.access());
        let now = clock.sharpen(coarse, times.end(access));
        let serial = times.is_live(access, now.tick).then(count)?;
        if serial.is_some() || times.idle != NEVER {
            access.hit(now, serial);
        }
        Some(now.tick)
    }

    #[inline(always)]
    pub(crate) fn heap_bytes(&self) -> usize {
        if matches!(self.0, Packing::Boxed(_)) { size_of::<Unpacked>() } else { 0 }
    }

    pub(crate) fn hits(&self) -> u64 {
        self.0.access().hits()
    }

    #[inline(always)]
    pub(crate) fn has(&self, flag: Flag) -> bool {
        self.0.access().has(flag)
    }

    /// A `set` for a reader.
    #[inline]
    pub(crate) fn raise(&self, flag: Flag) {
        self.0.access().word.fetch_or(flag as u64, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn set(&mut self, flag: Flag, on: bool) {
        let word = self.0.access().word;
        let rest = word.load(Relaxed) & !(flag as u64);
        word.store(if on { rest | flag as u64 } else { rest }, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn describe<V>(&self, value: V, timeline: &Timeline) -> Entry<V> {
        let (times, access) = (self.0.times(), self.0.access());
        let Times { created, deadline, idle } = times;
        // An `Instant` is slow to make, and the times are often the same in pairs.
        let (accessed, end) = (access.time(), times.end(access));
        let (created_at, deadline_at) =
            (timeline.past_instant(created), timeline.instant(deadline));
        Entry {
            value,
            created: created_at,
            accessed: if accessed == created {
                created_at
            } else {
                timeline.past_instant(accessed)
            },
            hits: access.hits(),
            idle: (idle != NEVER).then(|| Duration::from_micros(idle)),
            deadline: deadline_at,
            expires_at: if end == deadline { deadline_at } else { timeline.instant(end) },
            stale: matches!(&self.0, Packing::Boxed(unpacked) if unpacked.is_stale),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::{EPOCH, SECOND};

    /// One entry in each of the ways that an idle limit is kept.
    fn idle_for_a_second() -> [Metadata; 3] {
        [NEVER, 3_600 * SECOND, 3_600 * SECOND + MILLISECOND]
            .map(|ttl| Metadata::new(EPOCH, Limits::new(ttl, NEVER, SECOND)))
    }

    fn hit(meta: &Metadata, now: Tick, serial: u64) {
        meta.0.access().hit(CoarseTime::at(now), Some(serial));
    }

    #[test]
    fn a_slower_reader_neither_revives_an_entry_nor_moves_its_access_back() {
        for meta in idle_for_a_second() {
            let end = EPOCH + SECOND * 3 / 2;
            hit(&meta, EPOCH + SECOND / 2, 0);
            hit(&meta, EPOCH + SECOND / 4, 1);
            hit(&meta, EPOCH - SECOND, 2);
            assert_eq!(meta.deadline(), end);
            assert!(meta.is_live(end - 1) && !meta.is_live(end));
            hit(&meta, EPOCH + SECOND, 3);
            assert!(!meta.is_live(EPOCH + SECOND) && meta.deadline() == end);
            assert!(meta.if_surely_not_idle(CoarseTime::at(EPOCH)).is_none());
        }
    }

    #[test]
    fn a_hot_entrys_hits_are_sampled_and_its_access_time_is_not() {
        for meta in idle_for_a_second() {
            let writes = (0..100_000).filter(|serial| {
                let before = meta.hits();
                hit(&meta, EPOCH, *serial);
                meta.hits() != before
            });
            assert!(writes.count() < 8_000 && meta.hits().abs_diff(100_000) < 1_000);
            for (serial, now) in (1..100).map(|serial| (serial, EPOCH + serial * MILLISECOND)) {
                hit(&meta, now, serial);
                assert_eq!(meta.deadline(), now + SECOND);
            }
        }
    }
}
