//! What a table should hold and announce, in the plainest terms. Times are in milliseconds.

use std::collections::BTreeMap;

use super::{BACKOFF, NOT_FOUND_TTL, STALE_WINDOW, USUAL, Val};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Told {
    Added(Val),
    Replaced { new: Val, old: Val },
    Deleted(Val),
    Expired(Val),
    Evicted(Val),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Spans {
    pub(super) ttl: Option<u64>,
    pub(super) idle: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Held {
    pub(super) value: Val,
    pub(super) created: u64,
    pub(super) accessed: u64,
    pub(super) hits: u64,
    pub(super) fixed: Option<u64>,
    pub(super) idle: Option<u64>,
}

impl Held {
    pub(super) fn deadline(&self) -> Option<u64> {
        self.fixed.into_iter().chain(self.idle.map(|idle| self.accessed + idle)).min()
    }
}

/// All that is known about one key.
#[derive(Default)]
pub(super) struct Cell {
    pub(super) held: Option<Held>,
    /// The number of the load that may store its result.
    pub(super) claim: Option<u32>,
    /// What an `expire` asked for while that load ran, and when.
    pub(super) retiming: Option<(Spans, u64)>,
    /// A `compute` is running, and no write has beaten it.
    pub(super) is_computing: bool,
    pub(super) not_found_until: u64,
    pub(super) failing_until: u64,
    /// An init has failed. Until then a stale value answers in its place.
    pub(super) resting_until: u64,
    pub(super) stale: Option<(Val, u64)>,
    pub(super) told: Vec<Told>,
}

impl Cell {
    pub(super) fn stake(&mut self, load: u32) {
        self.claim = Some(load);
        self.retiming = None;
    }

    pub(super) fn load_deadline(&self) -> u64 {
        let deadline = self.retiming.and_then(|(spans, asked)| Some(asked + spans.ttl?));
        deadline.unwrap_or(u64::MAX)
    }
}

#[derive(Default)]
pub(super) struct Oracle {
    pub(super) now: u64,
    pub(super) cells: BTreeMap<u8, Cell>,
}

impl Oracle {
    pub(super) fn cell(&mut self, key: u8) -> &mut Cell {
        self.cells.entry(key).or_default()
    }

    pub(super) fn value(&mut self, key: u8) -> Option<Val> {
        self.cell(key).held.map(|held| held.value)
    }

    pub(super) fn values(&self) -> impl Iterator<Item = Val> {
        self.cells.values().filter_map(|cell| cell.held).map(|held| held.value)
    }

    pub(super) fn advance(&mut self, ms: u64) {
        self.now += ms;
        for cell in self.cells.values_mut() {
            let Some(deadline) = cell.held.and_then(|held| held.deadline()) else { continue };
            if let Some(held) = cell.held.take_if(|_| deadline <= self.now) {
                cell.told.push(Told::Expired(held.value));
                cell.stale = Some((held.value, deadline + STALE_WINDOW));
            }
        }
    }

    pub(super) fn access(&mut self, key: u8) -> Option<Val> {
        let now = self.now;
        let held = self.cell(key).held.as_mut()?;
        (held.accessed, held.hits) = (now, held.hits + 1);
        Some(held.value)
    }

    pub(super) fn forget(&mut self, key: u8) {
        let cell = self.cell(key);
        *cell = Cell { held: cell.held, told: std::mem::take(&mut cell.told), ..Cell::default() };
    }

    pub(super) fn set(&mut self, key: u8, value: Val, spans: Spans) -> Option<Val> {
        let (now, fixed) = (self.now, spans.ttl.map(|ttl| self.now + ttl));
        self.put(key, Held { value, created: now, accessed: now, hits: 0, fixed, idle: spans.idle })
    }

    pub(super) fn update(&mut self, key: u8, value: Val) -> Option<Val> {
        self.forget(key);
        let held = Held { value, accessed: self.now, ..self.cell(key).held? };
        self.put(key, held).and(Some(value))
    }

    fn put(&mut self, key: u8, held: Held) -> Option<Val> {
        let (old, new) = (self.value(key), held.value);
        self.cell(key).told.push(old.map_or(Told::Added(new), |old| Told::Replaced { new, old }));
        self.hold(key, held);
        old
    }

    pub(super) fn expire(&mut self, key: u8, spans: Spans) -> bool {
        let (now, cell) = (self.now, self.cell(key));
        let fixed = spans.ttl.map(|ttl| now + ttl);
        let held = cell.held.map(|held| {
            let accessed = if spans.idle.is_some() { now } else { held.accessed };
            Held { accessed, fixed, idle: spans.idle, ..held }
        });
        if [spans.ttl, spans.idle].contains(&Some(0)) {
            self.forget(key);
            held.inspect(|held| self.hold(key, *held));
        } else {
            if cell.load_deadline() <= now {
                cell.claim = None;
            }
            cell.held = held;
            cell.retiming = Some((spans, now));
            let ends =
                [&mut cell.not_found_until, &mut cell.failing_until, &mut cell.resting_until];
            for end in ends {
                *end = fixed.unwrap_or(u64::MAX).min(*end);
            }
        }
        held.is_some()
    }

    fn hold(&mut self, key: u8, held: Held) {
        self.forget(key);
        let is_due = held.deadline().is_some_and(|deadline| deadline <= self.now);
        let cell = self.cell(key);
        cell.held = (!is_due).then_some(held);
        cell.told.extend(is_due.then_some(Told::Expired(held.value)));
    }

    pub(super) fn delete(&mut self, key: u8) -> Option<Val> {
        self.forget(key);
        self.remove(key, Told::Deleted)
    }

    pub(super) fn remove(&mut self, key: u8, told: fn(Val) -> Told) -> Option<Val> {
        let value = self.cell(key).held.take()?.value;
        self.cell(key).told.push(told(value));
        Some(value)
    }

    pub(super) fn stale(&mut self, key: u8) -> Option<Val> {
        let now = self.now;
        self.cell(key).stale.filter(|(_, until)| now < *until).map(|(value, _)| value)
    }

    /// Whether a miss is answered with no load.
    pub(super) fn remembers(&mut self, key: u8, is_init: bool) -> bool {
        let (now, has_stale, cell) = (self.now, self.stale(key).is_some(), self.cell(key));
        !is_init && now < cell.not_found_until.max(cell.failing_until)
            || has_stale && now < cell.failing_until.max(cell.resting_until)
    }

    pub(super) fn begin_compute(&mut self, key: u8) -> Option<Val> {
        self.cell(key).is_computing = true;
        self.value(key)
    }

    pub(super) fn finish_load(
        &mut self,
        key: u8,
        load: u32,
        result: Result<Option<Val>, ()>,
        is_init: bool,
    ) {
        if self.cell(key).claim.take_if(|claim| *claim == load).is_none() {
            return;
        }
        let (now, has_stale, cell) = (self.now, self.stale(key).is_some(), self.cell(key));
        let (is_computing, deadline) = (cell.is_computing, cell.load_deadline());
        let spans = cell.retiming.map_or(USUAL, |(spans, asked)| Spans {
            ttl: spans.ttl.map(|ttl| (asked + ttl).saturating_sub(now)),
            ..spans
        });
        match result {
            _ if deadline <= now => {}
            Ok(Some(value)) => _ = self.set(key, value, spans),
            Ok(None) => {
                self.forget(key);
                self.cell(key).not_found_until = deadline.min(now + NOT_FOUND_TTL);
            }
            Err(()) if is_init && !has_stale => {}
            Err(()) if is_init => cell.resting_until = deadline.min(now + BACKOFF),
            Err(()) => cell.failing_until = deadline.min(now + BACKOFF),
        }
        self.cell(key).is_computing = is_computing;
    }
}
