//! Turns a requested `Expiry` and the table's settings into an entry's limits.

use std::time::Duration;

use super::metadata::IdleLimit;
use super::{Expiry, Fixed};
use crate::clock::{self, Clock, NEVER, Tick};

pub(crate) type ExpiryBy<K, V> = Box<dyn Fn(&K, &V) -> Expiry + Send + Sync>;

/// An `Expiry` with nothing left to choose, ready to apply under a lock.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    ttl: Tick,
    not_after: Tick,
    pub(super) idle: IdleLimit,
}

impl Limits {
    pub(crate) const NONE: Self = Self { ttl: NEVER, not_after: NEVER, idle: IdleLimit::NONE };

    /// The fixed deadline of an entry written at `now`.
    #[inline]
    pub(crate) fn deadline(self, now: Tick) -> Tick {
        (now + self.ttl).min(self.not_after)
    }

    /// These limits, ending at `deadline` at the latest.
    pub(crate) fn not_after(self, deadline: Tick) -> Self {
        Self { not_after: self.not_after.min(deadline), ..self }
    }

    fn of(expiry: Expiry, longest: Tick, clock: &Clock) -> Self {
        let (ttl, not_after) = match expiry.fixed {
            Fixed::TablesChoice | Fixed::Never => (NEVER, NEVER),
            Fixed::After(ttl) => (clock::span(ttl), NEVER),
            Fixed::At(deadline) => (NEVER, clock.tick(deadline)),
        };
        Self {
            ttl: ttl.min(longest),
            not_after,
            idle: expiry.idle.map_or(IdleLimit::NONE, IdleLimit::new),
        }
    }
}

pub(crate) struct Rules<K, V> {
    default: Expiry,
    by: Option<ExpiryBy<K, V>>,
    jitter: f64,
    /// A shared table's `local_ttl`. `choose` ignores it, since the store has no such limit.
    pub(crate) longest_life: Tick,
    /// The table's choice, where it is the same for every entry.
    constant: Option<Limits>,
}

impl<K, V> Rules<K, V> {
    pub(crate) fn new(
        default: Expiry,
        by: Option<ExpiryBy<K, V>>,
        jitter: f64,
        longest_life: Tick,
        clock: &Clock,
    ) -> Self {
        let constant =
            (by.is_none() && jitter == 0.0).then(|| Limits::of(default, longest_life, clock));
        Self { default, by, jitter, longest_life, constant }
    }

    #[inline]
    pub(crate) fn limits(&self, asked: Expiry, key: &K, value: &V, clock: &Clock) -> Limits {
        match (asked, self.constant) {
            (Expiry { fixed: Fixed::TablesChoice, idle: None }, Some(limits)) => limits,
            _ => Limits::of(self.choose(asked, Some((key, value))), self.longest_life, clock),
        }
    }

    #[cfg(feature = "shared")]
    pub(crate) fn needs_value(&self, asked: Expiry) -> bool {
        asked.fixed == Fixed::TablesChoice && self.by.is_some()
    }

    /// Fills in what `asked` leaves to the table. `expiry_by` has a say if there is an entry.
    pub(crate) fn choose(&self, asked: Expiry, entry: Option<(&K, &V)>) -> Expiry {
        if asked.fixed != Fixed::TablesChoice {
            return asked;
        }
        let by = self.by.as_ref().zip(entry);
        let for_entry = by.map_or(Expiry::DEFAULT, |(by, (key, value))| by(key, value));
        let mut chosen = asked.or(for_entry).or(self.default);
        if let Fixed::After(ttl) = &mut chosen.fixed {
            *ttl = self.shorten(*ttl);
        }
        chosen
    }

    fn shorten(&self, ttl: Duration) -> Duration {
        let span = clock::span(ttl);
        if span == NEVER || self.jitter == 0.0 {
            return ttl;
        }
        let cut = span as f64 * self.jitter * fastrand::f64();
        ttl.saturating_sub(Duration::from_micros(cut as u64))
    }
}
