//! Turns a requested `Expiry` and the table's settings into an entry's limits.

use std::time::Duration;

use super::metadata::Limits;
use super::packing::LONGEST_FINE_LIFE;
use super::wall_time::{WallTime, time_until};
use super::{Expiry, Fixed};
use crate::clock::{self, Clock, NEVER, SECOND, Tick};

/// An idle limit of 34 years or more is none.
const LONGEST_IDLE: Tick = SECOND << 30;

type ExpiryBy<K, V> = Box<dyn Fn(&K, &V) -> Expiry + Send + Sync>;

pub(crate) struct Rules<K, V> {
    /// `Expiry::DEFAULT` if the table has chosen none.
    pub(crate) default: Expiry,
    pub(crate) by: Option<ExpiryBy<K, V>>,
    pub(crate) jitter: f64,
    /// The longest that any entry stays in memory. `choose` ignores it.
    pub(crate) longest_life: Tick,
    /// The table's choice, where it is the same for every entry.
    constant: Option<Limits>,
}

impl<K, V> Rules<K, V> {
    pub(crate) fn new() -> Self {
        Self {
            default: Expiry::DEFAULT,
            by: None,
            jitter: 0.0,
            longest_life: NEVER,
            constant: None,
        }
    }

    pub(crate) fn prepared(self, clock: &Clock) -> Self {
        let is_constant = self.by.is_none() && self.jitter == 0.0;
        Self {
            constant: is_constant.then(|| self.resolve(self.default, clock).with_template()),
            ..self
        }
    }

    /// Whether the table gives its entries any limit.
    pub(crate) fn ends_entries(&self) -> bool {
        let is_dated = matches!(self.default.fixed, Fixed::At(_) | Fixed::AtSystemTime(_));
        let has_idle_limit = idle_limit(self.default) != NEVER;
        self.may_choose_a_ttl() || is_dated || has_idle_limit || self.longest_life != NEVER
    }

    pub(crate) fn may_choose_a_ttl(&self) -> bool {
        self.by.is_some()
            || matches!(self.default.fixed, Fixed::After(ttl) if clock::span(ttl) != NEVER)
    }

    #[inline]
    pub(crate) fn limits(&self, asked: Expiry, key: &K, value: &V, clock: &Clock) -> Limits {
        match (asked, self.constant) {
            (Expiry { fixed: Fixed::TablesChoice, idle: None }, Some(limits)) => limits,
            _ => self.resolve(self.choose(asked, Some((key, value))), clock),
        }
    }

    /// What is known of the limits before there is a value for `expiry_by` to see.
    pub(crate) fn limits_without_entry(&self, asked: Expiry, clock: &Clock) -> Limits {
        let chosen = if self.by.is_some() { asked } else { asked.or(self.default) };
        self.resolve(chosen, clock)
    }

    fn resolve(&self, expiry: Expiry, clock: &Clock) -> Limits {
        let (ttl, not_after) = match expiry.fixed {
            Fixed::TablesChoice | Fixed::Never => (NEVER, NEVER),
            Fixed::After(ttl) => (clock::span(ttl), NEVER),
            Fixed::At(deadline) => (NEVER, clock.tick(deadline)),
            Fixed::AtSystemTime(deadline) => {
                // The table's clock first, so that the time between the readings extends no life.
                let now = clock.now();
                (NEVER, clock::after(now, clock::span(time_until(deadline))))
            }
        };
        let limits = Limits::new(ttl.min(self.longest_life), not_after, idle_limit(expiry));
        match expiry.fixed {
            Fixed::AtSystemTime(deadline) if not_after != NEVER => {
                limits.and_wall_time(WallTime::of(deadline))
            }
            _ => limits,
        }
    }

    /// Fills in what `asked` leaves to the table. `expiry_by` has a say if there is an entry.
    pub(crate) fn choose(&self, asked: Expiry, entry: Option<(&K, &V)>) -> Expiry {
        if asked.fixed != Fixed::TablesChoice {
            return asked;
        }
        let by = self.by.as_ref().zip(entry);
        let for_entry = by.map_or(Expiry::DEFAULT, |(by, (key, value))| by(key, value));
        let mut chosen = asked.or(for_entry).or(self.default);
        if let Fixed::After(ttl) = &mut chosen.fixed
            && clock::span(*ttl) != NEVER
        {
            let most = ttl.mul_f64(self.jitter).min(*ttl);
            let cut = most.mul_f64(fastrand::f64()).min(most);
            // An entry packs a long life only in whole seconds, which a wide spread can spare.
            let is_long = clock::span(*ttl - cut) >= LONGEST_FINE_LIFE && most.as_secs() >= 60;
            *ttl -= if is_long { Duration::from_secs(cut.as_secs()) } else { cut };
        }
        chosen
    }
}

fn idle_limit(expiry: Expiry) -> Tick {
    expiry.idle.map(clock::span).filter(|idle| *idle < LONGEST_IDLE).unwrap_or(NEVER)
}
