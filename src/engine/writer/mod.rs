//! The one way to change a shard.
//!
//! A `Writer` is a shard's write lock, the time at which it was taken, and the list of what to do
//! after it. In every method, user code that may panic runs before the first change. A caller
//! declares its writer after its keys and values, so that they are dropped after the lock.

mod entries;
mod key_states;
mod timing;

use std::sync::atomic::Ordering::SeqCst;

use dashmap::RwLockWriteGuard;

use super::Engine;
use super::effects::Effects;
use super::shard::{Entries, Side};
use crate::clock::{NEVER, Tick};
use crate::expiry::Reap;
use crate::hash::KeyHash;
use crate::sync::MutexGuard;
use crate::{Key, Value};

/// A write that needs room looks for due entries in this many small batches at most.
const DUE_BATCHES: usize = 32;
const DUE_BATCH: usize = 16;

/// The fields drop in order, so the effects run once both locks are released.
pub(crate) struct Writer<'a, K: Key, V: Value> {
    /// Locked on first use, which most overwrites never come to.
    side: Option<MutexGuard<'a, Side<K, V>>>,
    entries: RwLockWriteGuard<'a, Entries<K, V>>,
    effects: Effects<'a, K, V>,
    /// It may be 0.1 ms behind, unless `is_now_exact`.
    pub(crate) now: Tick,
    is_now_exact: bool,
}

impl<K: Key, V: Value> Writer<'_, K, V> {
    pub(crate) fn engine(&self) -> &Engine<K, V> {
        self.effects.engine
    }

    /// The clock is read only once, so an entry that was found live stays so for this writer.
    #[inline]
    fn exact_now(&mut self) -> Tick {
        if !self.is_now_exact {
            (self.now, self.is_now_exact) = (self.effects.engine.clock.now(), true);
        }
        self.now
    }

    #[inline]
    fn side(&mut self) -> &mut Side<K, V> {
        self.side.get_or_insert_with(|| self.effects.shard.lock_side())
    }

    #[inline]
    fn side_if_any(&mut self) -> Option<&mut Side<K, V>> {
        self.effects.shard.side.get().map(|_| self.side())
    }
}

impl<K: Key, V: Value> Engine<K, V> {
    /// The time is read under the lock, so that a wait for it cannot revive a due entry.
    #[inline]
    pub(crate) fn write_shard(&self, number: usize) -> Writer<'_, K, V> {
        if self.expirer.is_missing() {
            self.expirer.wake(&self.weak, &self.tasks);
        }
        let shard = &self.shards[number];
        let entries = shard.write(&self.map.shards()[number]);
        let effects = Effects { engine: self, shard, chores: None };
        Writer { side: None, entries, effects, now: self.clock.recent(), is_now_exact: false }
    }

    #[inline]
    pub(crate) fn write(&self, hash: KeyHash) -> Writer<'_, K, V> {
        self.write_shard(self.shard_of(hash))
    }

    /// For a write that may add this much weight, or an amount that it learns only under the
    /// lock. Due entries make room first, so that live ones need not.
    #[inline]
    pub(crate) fn write_with_room(&self, hash: KeyHash, weight: Option<u64>) -> Writer<'_, K, V> {
        let writer = self.write(hash);
        if self.earliest_due.load(SeqCst) > writer.now || self.has_room_for(weight) {
            return writer;
        }
        drop(writer);
        self.reap_for_room(weight);
        self.write(hash)
    }

    fn has_room_for(&self, weight: Option<u64>) -> bool {
        let weight = weight.unwrap_or(if self.weigher.is_some() { u64::MAX } else { 1 });
        self.budget.get().is_none_or(|budget| budget.has_room_for(weight))
    }

    #[inline(never)]
    fn reap_for_room(&self, weight: Option<u64>) {
        for _ in (0..DUE_BATCHES).take_while(|_| !self.has_room_for(weight)) {
            // Reset first: a time that is set during the scan then lowers it again by itself.
            self.earliest_due.store(NEVER, SeqCst);
            let Some((due, shard)) = self.due_times().zip(0..).min() else { return };
            self.earliest_due.fetch_min(due, SeqCst);
            if due > self.clock.now() {
                return;
            }
            self.write_shard(shard).reap(DUE_BATCH);
        }
    }

    #[cold]
    pub(super) fn reap_hash(&self, hash: KeyHash) {
        self.write(hash).reap_hash(hash);
    }

    /// Evicts up to `limit` entries while the table is over its budget, and says how many.
    #[inline]
    pub(super) fn shed(&self, limit: usize) -> usize {
        let victims = (0..limit).map_while(|turn| self.budget.get()?.shed(turn));
        victims.map(|victim| self.write(victim.hash).evict(victim)).count()
    }
}

impl<K: Key, V: Value> Reap for Engine<K, V> {
    fn due_times(&self) -> impl ExactSizeIterator<Item = Tick> {
        self.shards.iter().map(|shard| shard.due.load(SeqCst))
    }

    fn reap(&self, shard: usize, limit: usize) -> usize {
        let timers = self.write_shard(shard).reap(limit);
        tracing::trace!(table = &*self.name, shard, timers, "followed up due timers");
        timers
    }
}
