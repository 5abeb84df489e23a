//! The one word of an entry that readers write: from the bottom, its hits, four flags, and the
//! millisecond of its last access.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::clock::{CoarseTime, EPOCH, MILLISECOND, Tick};

const HIT_CODE: u64 = (1 << 16) - 1;
/// Someone saw the idle limit pass, so a slower reader must not extend it.
const LAPSED: u64 = 1 << 16;
const TIME_SHIFT: u32 = 20;
/// A short time counts from `EPOCH` in this many bits, which last two years.
pub(super) const SHORT_TIME_BITS: u32 = 36;
/// The bits that a short time leaves free begin here.
pub(super) const SPARE_SHIFT: u32 = TIME_SHIFT + SHORT_TIME_BITS;
/// The hit code counts ones for this many bits, then twos, then fours.
const EXACT_HIT_BITS: u32 = 10;
/// 2^64 over the golden ratio. Its multiples spread evenly, at any stride.
const EVEN_SPREAD: u64 = 0x9E37_79B9_7F4A_7C15;

/// What the engine notes on an entry. New times clear them all.
#[derive(Clone, Copy)]
#[repr(u64)]
pub(crate) enum Flag {
    /// A `retain` has copied this entry, and no write has changed it since.
    Seen = LAPSED << 1,
    /// The shard has a `KeyState` for this key, so a write must look for it.
    KeyState = LAPSED << 2,
    /// The eviction policy's count of its uses is full, so a hit need not go there.
    UsesFull = LAPSED << 3,
}

#[derive(Clone, Copy)]
pub(crate) struct Access<'a> {
    pub(super) word: &'a AtomicU64,
    /// The time is short, so it must be given none that lies beyond.
    pub(super) is_short: bool,
}

/// The word of an entry that has just been written.
#[inline]
pub(super) fn fresh(now: Tick) -> u64 {
    (now / MILLISECOND) << TIME_SHIFT
}

impl Access<'_> {
    #[inline]
    fn time_in(self, word: u64) -> CoarseTime {
        match self.is_short {
            true => CoarseTime::at_millis((word >> TIME_SHIFT) % (1 << SHORT_TIME_BITS)),
            false => CoarseTime::at_millis((word >> TIME_SHIFT).wrapping_sub(EPOCH / MILLISECOND)),
        }
    }

    #[inline]
    pub(super) fn time(self) -> Tick {
        self.time_in(self.word.load(Relaxed)).tick
    }

    /// The word after a write that counts as an access at `now`, with its time in full.
    #[inline]
    pub(super) fn carried(self, now: Tick) -> u64 {
        let word = self.word.load(Relaxed);
        fresh(self.time_in(word).tick.max(now)) | word & (HIT_CODE | LAPSED)
    }

    /// Once this has said no to one thread, it says no to all.
    #[inline]
    pub(super) fn is_within(self, idle: Tick, now: Tick) -> bool {
        let lapse = |word| {
            (word & LAPSED == 0 && self.time_in(word).tick + idle <= now).then_some(word | LAPSED)
        };
        self.word.fetch_update(Relaxed, Relaxed, lapse).is_err_and(|word| word & LAPSED == 0)
    }

    /// Whether the idle limit lies beyond `moment`. It decides nothing if not.
    #[inline(always)]
    pub(super) fn outlasts(self, idle: Tick, moment: Tick) -> bool {
        let word = self.word.load(Relaxed);
        word & LAPSED == 0 && self.time_in(word).tick + idle > moment
    }

    #[inline(always)]
    pub(crate) fn has(self, flag: Flag) -> bool {
        self.word.load(Relaxed) & flag as u64 != 0
    }

    /// Records an access, which on a hot entry rarely writes. `serial` counts the reader's hits,
    /// and decides which of them a large count samples. Without it, only the time moves.
    #[inline(always)]
    pub(crate) fn hit(self, now: CoarseTime, serial: Option<u64>) {
        let word = self.word.load(Relaxed);
        let doublings = (word & HIT_CODE) >> EXACT_HIT_BITS;
        let counts = serial.is_some_and(|n| n.wrapping_mul(EVEN_SPREAD) <= u64::MAX >> doublings);
        // The time never moves back, or a filed timer could be late.
        let elapsed = |word| now.millis.wrapping_sub(self.time_in(word).millis).cast_signed();
        if counts | (elapsed(word) > 0) {
            let rise =
                |word| (elapsed(word).max(0).cast_unsigned() << TIME_SHIFT) + u64::from(counts);
            let next = |word| (word & LAPSED == 0).then(|| word + rise(word));
            _ = self.word.fetch_update(Relaxed, Relaxed, next);
        }
    }

    #[inline]
    pub(super) fn hits(self) -> u64 {
        const EXACT: u64 = 1 << EXACT_HIT_BITS;
        let code = self.word.load(Relaxed) & HIT_CODE;
        ((EXACT + code % EXACT) << (code / EXACT)) - EXACT
    }
}
