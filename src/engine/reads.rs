//! The calls that change no live entry.
//!
//! A hit is a few cache misses, and the processor overlaps those of successive calls only while
//! each call is short. So all but the common case is out of line.
//!
//! - An entry's times are packed into two words, and one comparison with the first shows that it is
//!   far from its deadline. An idle limit takes one more. `expiry/packing` gives the layout.
//! - The second word holds the hits and the time of access, and is all that a reader writes in the
//!   entry.
//! - The eviction policy counts an entry's hits up to three, in an array of its own. The third sets
//!   a flag in the entry, and later hits stop there. When the policy resets a full count, the
//!   writer that caused it clears the flag, under the entry's write lock and after releasing its
//!   own. So the policy never looks into a shard.
//! - Sixteen reads or sets share one unit of Tokio's cooperative budget. A call spends a quarter of
//!   one if it stages an event. It spends a whole one if a subscriber has only its buffer, or if it
//!   files a timer, runs a closure under the lock or runs a slow init. That lets subscribers and
//!   the expirer on the same thread keep up.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use dashmap::RwLockReadGuard;

use super::shard::{Entries, each_with_hash, is_key};
use super::{Engine, Slot};
use crate::clock::{CoarseTime, NEVER, Tick};
use crate::expiry::Flag;
use crate::hash::{KeyHash, Query};
use crate::hash_tables::hashes_of;
use crate::stats::Counter;
use crate::sync::{Held, Marked, block_for};
use crate::{Key, Value};

/// A reader is held back no longer, since it may hold the very lock that the writer waits for.
const READER_PATIENCE: Duration = Duration::from_secs(1);

impl<K: Key, V: Value> Engine<K, V> {
    #[inline(always)]
    pub(super) fn read_shard(&self, shard: usize) -> Marked<RwLockReadGuard<'_, Entries<K, V>>> {
        let _held = Held::new(self.locks);
        if self.closed_turnstiles.load(Relaxed) != 0 {
            self.pass_turnstile(shard);
        }
        let entries = &self.map.shards()[shard];
        #[cfg(test)]
        crate::sync::explore::wait_while(|| entries.is_locked_exclusive());
        Marked { guard: entries.try_read().unwrap_or_else(|| self.wait_to_read(shard)), _held }
    }

    #[cold]
    fn wait_to_read(&self, shard: usize) -> RwLockReadGuard<'_, Entries<K, V>> {
        block_for(|| self.map.shards()[shard].read())
    }

    #[cold]
    fn pass_turnstile(&self, shard: usize) {
        if self.shards[shard].turnstile.is_locked() {
            drop(self.shards[shard].turnstile.try_lock_for(READER_PATIENCE));
        }
    }

    /// Reads a live entry, and counts a hit or a miss.
    #[inline(always)]
    pub(crate) fn access<R>(
        &self,
        key: impl Query<K>,
        read: impl FnOnce(&Slot<V>, Tick) -> R,
    ) -> Option<R> {
        let hash = self.hash(key);
        let entries = self.read_shard(self.shard_of(hash));
        if let Some((_, slot)) = entries.get(hash.wide(), is_key(hash, key)) {
            let (slot, coarse) = (slot.get(), self.clock.coarse_now());
            let now = match slot.meta.if_surely_live(coarse) {
                Some(access) if self.trust.holds(coarse.tick) => {
                    let serial = self.counters.add(Counter::Hits, 1);
                    if self.tracks_access {
                        access.hit(coarse, Some(serial));
                    }
                    Some(coarse.tick)
                }
                _ => match slot.meta.if_surely_not_idle(coarse) {
                    Some(access) if self.trust.holds(coarse.tick) => {
                        let serial = self.counters.add(Counter::Hits, 1);
                        access.hit(coarse, self.tracks_access.then_some(serial));
                        Some(coarse.tick)
                    }
                    _ => self.hit_if_live(slot, coarse),
                },
            };
            if let Some(now) = now {
                self.record_use(slot);
                return Some(read(slot, now));
            }
            drop(entries);
            self.reap_hash(hash);
        }
        self.counters.add(Counter::Misses, 1);
        None
    }

    /// For near deadlines, times that do not pack, and wipes. It gives the time of the hit.
    #[inline(never)]
    fn hit_if_live(&self, slot: &Slot<V>, coarse: CoarseTime) -> Option<Tick> {
        if !self.vouches_for(self.shard_of(slot.hash), coarse.tick) {
            return None;
        }
        let count = || Some(self.counters.add(Counter::Hits, 1)).filter(|_| self.tracks_access);
        slot.meta.hit_if_live(coarse, &self.clock, count)
    }

    /// Tells the eviction policy of a hit, unless its count is full.
    #[inline(always)]
    fn record_use(&self, slot: &Slot<V>) {
        if !slot.meta.has(Flag::UsesFull)
            && self.budget.get().is_some_and(|budget| budget.touch(slot.reservation))
        {
            slot.meta.raise(Flag::UsesFull);
        }
    }

    /// Reads a live entry, and changes nothing.
    pub(crate) fn look<R>(
        &self,
        key: impl Query<K>,
        read: impl FnOnce(&Slot<V>, Tick) -> R,
    ) -> Option<R> {
        let hash = self.hash(key);
        let shard = self.shard_of(hash);
        let entries = self.read_shard(shard);
        let slot = entries.get(hash.wide(), is_key(hash, key))?.1.get();
        let now = self.clock.now();
        (slot.meta.is_live(now) && self.vouches_for(shard, now)).then(|| read(slot, now))
    }

    /// The distinct hashes of a shard's keys. It runs no user code.
    pub(crate) fn hashes_in(&self, shard: usize) -> Vec<KeyHash> {
        if self.read_shard(shard).is_empty() {
            return Vec::new();
        }
        let mut hashes = hashes_of(&mut self.lock(shard, None).0, |(_, slot)| slot.get().hash);
        hashes.sort_unstable();
        hashes.dedup();
        hashes
    }

    /// Adds the keys that have this hash to `keys`.
    pub(crate) fn keys_with(&self, hash: KeyHash, keys: &mut Vec<K>) {
        let entries = self.read_shard(self.shard_of(hash));
        each_with_hash(&entries, hash, |key, _| keys.push(key.clone()));
    }

    #[inline]
    pub(crate) fn is_old(&self, slot: &Slot<V>, now: Tick) -> bool {
        let age = self.loading.refresh_after;
        age != NEVER && slot.meta.created() + age <= now
    }

    /// Whether a hit should try to start a refresh. A key state means that one is running or
    /// paused, and a pause that has ended makes its shard due.
    #[inline]
    pub(crate) fn wants_refresh(&self, slot: &Slot<V>, now: Tick) -> bool {
        let is_shard_due = || self.shards[self.shard_of(slot.hash)].due.load(SeqCst) <= now;
        self.is_old(slot, now) && (!slot.meta.has(Flag::KeyState) || is_shard_due())
    }
}
