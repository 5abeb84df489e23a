//! The way to change a shard. Only `set`'s plain swap of a value does without it.
//!
//! A `Writer` is a shard's write lock, the time at which it was taken, and the list of what to do
//! after it. In every method, user code that may panic runs before the first change. A caller
//! declares its writer after its keys and values, so that they are dropped after the lock.

mod entries;
mod key_states;
mod listing;
mod sizing;
mod tagging;
mod timing;
mod updates;

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
pub(super) use tagging::label;

use dashmap::RwLockWriteGuard;

use super::Engine;
use super::effects::Effects;
use super::shard::{Entries, Side, States};
use crate::clock::{NEVER, Tick};
use crate::events::Burst;
use crate::expiry::Reap;
use crate::hash::KeyHash;
use crate::sync::{Held, Marked, MutexGuard, block_for, spin_for};
use crate::{Key, Value};

/// A write that needs room looks for due entries in this many small batches at most.
const DUE_BATCHES: usize = 32;
const DUE_BATCH: usize = 16;

type WriteLock<'a, K, V> = Marked<RwLockWriteGuard<'a, Entries<K, V>>>;

/// A shard's write lock, and the time at which it was taken.
pub(super) type Locked<'a, K, V> = (WriteLock<'a, K, V>, Tick);

/// The fields drop in order, so the effects run once both locks are released.
pub(crate) struct Writer<'a, K: Key, V: Value> {
    /// Locked on first use, which many writes never come to.
    side: Option<MutexGuard<'a, Side<K, V>>>,
    entries: WriteLock<'a, K, V>,
    pub(super) effects: Effects<'a, K, V>,
    pub(crate) now: Tick,
    has_taken_a_state: bool,
}

impl<K: Key, V: Value> Writer<'_, K, V> {
    /// Has its events sent as part of `burst`.
    #[inline]
    pub(super) fn in_burst(mut self, burst: Burst) -> Self {
        self.effects.burst = burst;
        self
    }

    #[inline]
    fn side(&mut self) -> &mut Side<K, V> {
        self.side.get_or_insert_with(|| self.effects.shard.lock_side())
    }

    #[inline]
    fn states(&mut self) -> Option<&mut States<K, V>> {
        self.effects.shard.has_states.load(Relaxed).then(|| &mut self.side().states)
    }
}

impl<K: Key, V: Value> Engine<K, V> {
    /// Locks a shard for writing, with nothing in it that the table cannot vouch for.
    #[inline(always)]
    pub(super) fn lock(&self, number: usize, recent: Option<Tick>) -> Locked<'_, K, V> {
        let locked = self.lock_as_it_is(number, recent);
        if self.trust.holds(locked.1) { locked } else { self.once_vouched_for(number, locked) }
    }

    /// The one place where a shard is locked for writing. The time is read under the lock, unless
    /// the caller has just read it, which is faster, and has not had to wait since.
    #[inline(always)]
    pub(super) fn lock_as_it_is(&self, number: usize, recent: Option<Tick>) -> Locked<'_, K, V> {
        if self.expirer.is_missing() {
            self.expirer.wake(&self.weak, &self.tasks);
        }
        let _held = Held::new(self.locks);
        let entries = &self.map.shards()[number];
        #[cfg(test)]
        crate::sync::explore::wait_while(|| entries.is_locked());
        let (guard, now) = match entries.try_write() {
            Some(entries) => (entries, recent.unwrap_or_else(|| self.clock.now())),
            None => (self.wait_to_write(number), self.clock.now()),
        };
        (Marked { guard, _held }, now)
    }

    #[inline(always)]
    pub(super) fn writer<'a>(
        &'a self,
        number: usize,
        (entries, now): Locked<'a, K, V>,
    ) -> Writer<'a, K, V> {
        Writer {
            side: None,
            entries,
            effects: Effects::new(self, number, now),
            now,
            has_taken_a_state: false,
        }
    }

    #[cold]
    fn wait_to_write(&self, number: usize) -> RwLockWriteGuard<'_, Entries<K, V>> {
        let entries = &self.map.shards()[number];
        let hold_readers_back = || {
            let _closed = self.shards[number].turnstile.lock();
            self.closed_turnstiles.fetch_add(1, Relaxed);
            let entries = entries.write();
            self.closed_turnstiles.fetch_sub(1, Relaxed);
            entries
        };
        spin_for(|| entries.try_write()).unwrap_or_else(|| block_for(hold_readers_back))
    }

    /// The burst of events that a job over the whole table may send from here on.
    pub(super) fn burst(&self) -> Burst {
        Burst::of_up_to(self.counters.len())
    }

    /// A writer for the table's own bulk work, whose events a subscriber gets room for.
    pub(crate) fn write_in_bulk(&self, number: usize) -> Writer<'_, K, V> {
        let burst = self.burst();
        self.write_shard(number).in_burst(burst)
    }

    pub(crate) fn write_shard(&self, number: usize) -> Writer<'_, K, V> {
        self.writer(number, self.lock(number, None))
    }

    #[inline]
    pub(crate) fn write(&self, hash: KeyHash) -> Writer<'_, K, V> {
        self.write_shard(self.shard_of(hash))
    }

    /// A writer that goes by a `recent` time, unless there is an entry that may just have expired.
    #[inline]
    pub(crate) fn write_at(&self, hash: KeyHash, recent: Tick) -> Writer<'_, K, V> {
        let shard = self.shard_of(hash);
        let (entries, recent) = self.lock(shard, Some(recent));
        let is_there = entries.get(hash.wide(), |(_, slot)| slot.get().hash == hash).is_some();
        self.writer(shard, (entries, if is_there { self.clock.now() } else { recent }))
    }

    /// For a write that may add this much weight, or an amount that it learns only under the
    /// lock. Due entries make room first, so that live ones need not. It gives a recent time.
    #[inline(always)]
    pub(crate) fn make_room(&self, weight: Option<u64>) -> Tick {
        let now = self.clock.recent();
        if self.earliest_due.load(SeqCst) <= now {
            self.reap_for_room(weight);
        }
        now
    }

    #[inline(never)]
    fn reap_for_room(&self, weight: Option<u64>) {
        let Some(budget) = self.budget.get() else { return };
        let weight = weight.unwrap_or(if budget.is_weighted() { u64::MAX } else { 1 });
        for _ in (0..DUE_BATCHES).take_while(|_| !budget.has_room_for(weight)) {
            // Reset first: a time that is set during the scan then lowers it again by itself.
            self.earliest_due.store(NEVER, SeqCst);
            let due_times = self.shards.iter().map(|shard| shard.due.load(SeqCst));
            let Some((due, shard)) = due_times.zip(0..).min() else { return };
            self.earliest_due.fetch_min(due, SeqCst);
            if due > self.clock.now() {
                return;
            }
            self.write_in_bulk(shard).reap(DUE_BATCH);
        }
    }

    #[cold]
    pub(super) fn reap_hash(&self, hash: KeyHash) {
        self.write(hash).reap_hash(hash, None);
    }

    /// Under `max_bytes`, evicting from a shard may make its due entries stale, which adds to the
    /// excess. The loop that is running takes that on, or the calls would nest without limit.
    #[inline]
    pub(super) fn shed_after_write(&self) {
        thread_local!(static SHEDDING_TABLE: Cell<usize> = const { Cell::new(0) });
        if !self.counts_bytes {
            self.shed(usize::MAX);
        } else if SHEDDING_TABLE.get() != self.id() {
            let outer = SHEDDING_TABLE.replace(self.id());
            scopeguard::defer!(SHEDDING_TABLE.set(outer));
            self.shed(usize::MAX);
        }
    }

    /// Evicts up to `limit` entries while the table is over its budget, and says how many.
    pub(super) fn shed(&self, limit: usize) -> usize {
        let mut burst = None;
        let mut evicted = 0;
        while evicted < limit
            && let Some(decisions) = self.budget.get().and_then(|budget| budget.shed(evicted))
        {
            let burst = *burst.get_or_insert_with(|| self.burst());
            for decision in decisions {
                self.write(decision.hash).in_burst(burst).carry_out(decision);
            }
            evicted += 1;
        }
        evicted
    }
}

/// The subscribers' backlogs take the number after the last shard's.
impl<K: Key, V: Value> Reap for Engine<K, V> {
    fn due_times(&self) -> impl ExactSizeIterator<Item = Tick> + Clone {
        (0..self.shards.len() + 1).map(|number| match self.shards.get(number) {
            Some(shard) => shard.due.load(SeqCst),
            None => self.events.host.backlogs.due(),
        })
    }

    fn reap(&self, shard: usize, limit: usize) -> usize {
        if shard == self.shards.len() {
            self.events.host.review_backlogs();
            return 0;
        }
        let timers = self.write_in_bulk(shard).reap(limit);
        tracing::trace!(table = &*self.name, shard, timers, "followed up due timers");
        timers
    }
}
