//! An entry's times in 16 bytes, since a hash table has up to two buckets an entry.
//!
//! They share the *head*, which only writers change, and the access word. The top two bits of the
//! head give its form:
//!
//! | Form | Limits | The rest of the head |
//! |---|---|---|
//! | `ENDLESS` | none | creation time |
//! | `DATED` | a fixed deadline | deadline; how long before it the entry was created |
//! | `DATED_IDLE` | both | the same, and the idle limit, each in half the bits |
//! | `IDLE` | an idle limit | creation time; idle limit |
//!
//! So a head that is above `surely_live_above` needs no closer look. In the dated forms the access
//! time is short, and the spans run over into the bits that it leaves. Times that no form holds
//! exactly go in a box, and so does a deadline on the wall clock.

#[cfg(test)]
mod tests;

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::access::{self, Access, SHORT_TIME_BITS, SPARE_SHIFT};
use super::wall_time::WallTime;
use crate::clock::{self, COARSE_MARGIN, CoarseTime, EPOCH, MILLISECOND, NEVER, SECOND, Tick};

const FORM: u64 = 3 << 62;
const ENDLESS: u64 = 3 << 62;
const DATED: u64 = 2 << 62;
const DATED_IDLE: u64 = 1 << 62;
const IDLE: u64 = 0;

/// Packed moments lie less than this after `EPOCH`.
const REACH: Tick = MILLISECOND << SHORT_TIME_BITS;
const DEADLINE_SHIFT: u32 = 16;
const SPAN_BITS: u32 = DEADLINE_SHIFT + u64::BITS - SPARE_SHIFT;
const HALF_SPAN_BITS: u32 = SPAN_BITS / 2;
/// Below this, any life packs if there is no idle limit. It is about 70 minutes.
pub(super) const LONGEST_FINE_LIFE: Tick = MILLISECOND << (SPAN_BITS - 2);
/// A span is a count of one of these.
const UNITS: [Tick; 4] = [MILLISECOND, SECOND, 60 * SECOND, 3_600 * SECOND];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Times {
    /// A whole millisecond.
    pub(super) created: Tick,
    pub(super) deadline: Tick,
    pub(super) idle: Tick,
}

pub(super) struct Unpacked {
    created: Tick,
    /// Whoever sees the wall time pass brings it forward to that moment.
    deadline: AtomicU64,
    idle: Tick,
    wall_time: Option<WallTime>,
    access: AtomicU64,
    /// It is the copy that is kept of an expired entry.
    pub(super) is_stale: bool,
}

impl Unpacked {
    #[cold]
    fn follow_wall_clock(&self, now: Tick) {
        if self.wall_time.is_some_and(WallTime::has_passed) {
            self.deadline.fetch_min(now, Relaxed);
        }
    }
}

pub(super) enum Packing {
    Packed { head: NonZeroU64, access: AtomicU64 },
    Boxed(Box<Unpacked>),
}

impl Packing {
    /// The time in `access` is in full.
    pub(super) fn new(times: Times, wall_time: Option<WallTime>, access: u64) -> Self {
        match pack(times, access).filter(|_| wall_time.is_none()) {
            Some((head, access)) => Self::Packed { head, access: access.into() },
            None => Self::boxed(times, wall_time, access, false),
        }
    }

    #[cold]
    pub(super) fn boxed(
        Times { created, deadline, idle }: Times,
        wall_time: Option<WallTime>,
        access: u64,
        is_stale: bool,
    ) -> Self {
        let (deadline, access) = (deadline.into(), access.into());
        Self::Boxed(Box::new(Unpacked { created, deadline, idle, wall_time, access, is_stale }))
    }

    pub(super) fn wall_time(&self) -> Option<WallTime> {
        match self {
            Self::Packed { .. } => None,
            Self::Boxed(unpacked) => unpacked.wall_time,
        }
    }

    /// The times, ended at `now` if the wall time has passed.
    #[inline(always)]
    pub(super) fn times_at(&self, now: Tick) -> Times {
        if let Self::Boxed(unpacked) = self {
            unpacked.follow_wall_clock(now);
        }
        self.times()
    }

    #[inline(always)]
    pub(super) fn times(&self) -> Times {
        match self {
            Self::Packed { head, access } => unpack(head.get(), access.load(Relaxed)),
            Self::Boxed(unpacked) => Times {
                created: unpacked.created,
                deadline: unpacked.deadline.load(Relaxed),
                idle: unpacked.idle,
            },
        }
    }

    #[inline(always)]
    pub(super) fn access(&self) -> Access<'_> {
        match self {
            Self::Packed { head, access } => Access { word: access, is_short: is_dated(*head) },
            Self::Boxed(unpacked) => Access { word: &unpacked.access, is_short: false },
        }
    }

    /// The access word, if the entry has no idle limit and is far from its deadline.
    #[inline(always)]
    pub(super) fn if_surely_live(&self, coarse: CoarseTime) -> Option<Access<'_>> {
        let Self::Packed { head, access } = self else { return None };
        // Within `REACH`, a time in full reads the same as a short one.
        (head.get() > surely_live_above(coarse)).then_some(Access { word: access, is_short: true })
    }

    /// The access word, if the entry has an idle limit and is far from that and its deadline.
    #[inline(always)]
    pub(super) fn if_surely_not_idle(&self, coarse: CoarseTime) -> Option<Access<'_>> {
        let Self::Packed { head, access } = self else { return None };
        let (head, far) = (head.get(), surely_live_above(coarse));
        let bits = match head {
            ..DATED_IDLE if far != u64::MAX => SPAN_BITS,
            DATED_IDLE..DATED if head + (DATED - DATED_IDLE) > far => HALF_SPAN_BITS,
            _ => return None,
        };
        let access = Access { word: access, is_short: true };
        access.outlasts(span(low(head, bits)), coarse.tick + COARSE_MARGIN).then_some(access)
    }
}

/// An entry with a table's usual limits, packed as if written at `EPOCH`. One that is written later
/// differs only by its age, which saves packing it.
#[derive(Clone, Copy)]
pub(super) struct Template {
    head: NonZeroU64,
    access: u64,
    /// The age from which its deadline is out of reach.
    lasts: Tick,
}

impl Template {
    pub(super) fn new(ttl: Tick, idle: Tick) -> Option<Self> {
        let times = Times { created: EPOCH, deadline: clock::after(EPOCH, ttl), idle };
        let (head, access) = pack(times, access::fresh(EPOCH))?;
        let span = if times.deadline == NEVER { 0 } else { ttl };
        span.is_multiple_of(MILLISECOND).then_some(Self { head, access, lasts: REACH - span })
    }

    #[inline(always)]
    pub(super) fn pack_at(self, now: Tick) -> Option<Packing> {
        let age = Some(now.wrapping_sub(EPOCH)).filter(|age| *age < self.lasts)?;
        let later = match is_dated(self.head) {
            true => age << DEADLINE_SHIFT,
            false => (age / MILLISECOND) << SPAN_BITS,
        };
        let access = (self.access + access::fresh(age)).into();
        Some(Packing::Packed { head: self.head.saturating_add(later), access })
    }
}

#[inline(always)]
fn is_dated(head: NonZeroU64) -> bool {
    (DATED_IDLE..ENDLESS).contains(&head.get())
}

impl Clone for Packing {
    #[inline]
    fn clone(&self) -> Self {
        let access = self.access().word.load(Relaxed);
        match self {
            Self::Packed { head, .. } => Self::Packed { head: *head, access: access.into() },
            Self::Boxed(unpacked) => {
                Self::boxed(self.times(), unpacked.wall_time, access, unpacked.is_stale)
            }
        }
    }
}

#[inline(always)]
fn surely_live_above(coarse: CoarseTime) -> u64 {
    match coarse.millis < (REACH - COARSE_MARGIN) / MILLISECOND {
        true => DATED + ((coarse.millis * MILLISECOND + COARSE_MARGIN) << DEADLINE_SHIFT),
        false => u64::MAX,
    }
}

#[inline(always)]
fn pack(Times { created, deadline, idle }: Times, access: u64) -> Option<(NonZeroU64, u64)> {
    let in_reach = |moment: Tick| Some(moment.wrapping_sub(EPOCH)).filter(|age| *age < REACH);
    // The access time must be within reach too. Its top bits then are those of `EPOCH`.
    let is_short = access >> SPARE_SHIFT == (EPOCH / MILLISECOND) >> SHORT_TIME_BITS;
    let created = in_reach(created).filter(|_| is_short)?;
    if deadline == NEVER {
        let limit = if idle == NEVER { ENDLESS } else { IDLE | span_code(idle, SPAN_BITS)? };
        return Some((NonZeroU64::new(limit | (created / MILLISECOND) << SPAN_BITS)?, access));
    }
    let deadline = in_reach(deadline)?;
    let life = deadline.checked_sub(created)? / MILLISECOND * MILLISECOND;
    let (form, spans) = match idle {
        NEVER => (DATED, span_code(life, SPAN_BITS)?),
        _ => {
            let [life, idle] = [life, idle].map(|span| span_code(span, HALF_SPAN_BITS));
            (DATED_IDLE, life? << HALF_SPAN_BITS | idle?)
        }
    };
    let head = form | deadline << DEADLINE_SHIFT | low(spans, DEADLINE_SHIFT);
    Some((
        NonZeroU64::new(head)?,
        spans >> DEADLINE_SHIFT << SPARE_SHIFT | low(access, SPARE_SHIFT),
    ))
}

#[inline(always)]
fn unpack(head: u64, access: u64) -> Times {
    let deadline = EPOCH + ((head & !FORM) >> DEADLINE_SHIFT);
    let spans = access >> SPARE_SHIFT << DEADLINE_SHIFT | low(head, DEADLINE_SHIFT);
    let dated =
        |life, idle| Times { created: deadline - deadline % MILLISECOND - life, deadline, idle };
    let created = EPOCH + ((head & !FORM) >> SPAN_BITS) * MILLISECOND;
    match head {
        ENDLESS.. => Times { created, deadline: NEVER, idle: NEVER },
        DATED.. => dated(span(spans), NEVER),
        DATED_IDLE.. => dated(span(spans >> HALF_SPAN_BITS), span(low(spans, HALF_SPAN_BITS))),
        IDLE.. => Times { created, deadline: NEVER, idle: span(low(head, SPAN_BITS)) },
    }
}

/// A count of the finest unit that holds the span exactly in `bits`, above that unit's number.
#[inline(always)]
fn span_code(span: Tick, bits: u32) -> Option<u64> {
    let (unit, number) = UNITS.into_iter().zip(0..).find(|(unit, _)| span < unit << (bits - 2))?;
    span.is_multiple_of(unit).then(|| (span / unit) << 2 | number)
}

#[inline(always)]
fn span(code: u64) -> Tick {
    (code >> 2) * UNITS[low(code, 2) as usize]
}

#[inline(always)]
fn low(word: u64, bits: u32) -> u64 {
    word & ((1 << bits) - 1)
}
