//! A writer's work on timers: filing them, following them up, and tidying as it unlocks.

use std::hint::black_box;
use std::sync::atomic::Ordering::SeqCst;

use super::Writer;
use crate::clock::{NEVER, SECOND, Tick};
use crate::engine::shard::{Pair, Side, first_deadline, rehash};
use crate::hash::KeyHash;
use crate::{Key, Value};

/// An expirer this late counts as missing, as on a runtime that nobody drives.
const EXPIRER_GRACE: Tick = 5 * SECOND;
/// With no expirer, a write reclaims this many due entries. That outruns the one that it adds.
const REAPED_BY_A_WRITE: usize = 16;

impl<K: Key, V: Value> Writer<'_, K, V> {
    #[inline]
    pub(super) fn file_timer(&mut self, hash: KeyHash, deadline: Tick) {
        let now = self.now;
        self.side().timers.file(hash, deadline, now);
    }

    /// Follows up to `limit` due timers, and says how many there were, or `limit` while a
    /// compaction needs more turns.
    pub(in crate::engine) fn reap(&mut self, limit: usize) -> usize {
        let (now, mut handled) = (self.exact_now(), 0);
        let side = self.side.get_or_insert_with(|| self.effects.shard.lock_side());
        // This tight loop's cache misses overlap, and the removals' would not.
        for hash in side.timers.queued_until(now).take(limit) {
            self.entries.get(hash.wide(), |(_, slot)| {
                black_box((slot.get().hash, slot.get().meta.deadline()));
                true
            });
        }
        while handled < limit
            && let Some(hash) = self.side().timers.pop_due(now)
        {
            handled += 1;
            self.reap_hash(hash);
            let Some(Side { timers, states }) = self.side.as_deref_mut() else { break };
            match first_deadline(&self.entries, states, hash) {
                NEVER => {}
                deadline => timers.file(hash, deadline, now),
            }
        }
        if self.side().timers.is_compacting() { limit } else { handled }
    }

    /// Removes all that is due under `hash`.
    #[inline]
    pub(super) fn reap_hash(&mut self, hash: KeyHash) {
        let now = self.exact_now();
        let is_due =
            |(_, slot): &Pair<K, V>| slot.get().hash == hash && !slot.get().meta.is_live(now);
        while let Some((key, slot)) = self.take(hash, is_due) {
            self.expire(key, slot);
        }
        self.reap_states(hash);
    }

    /// Gives memory back, and tells the expirer when to look here next.
    #[inline(never)]
    fn tidy(&mut self) {
        let (engine, shard) = (self.effects.engine, self.effects.shard);
        let was_due = shard.due.load(SeqCst);
        if was_due <= self.now
            && (engine.expirer.is_missing() || was_due + EXPIRER_GRACE <= self.now)
        {
            self.reap(REAPED_BY_A_WRITE);
        }
        let now = self.now;
        // In a backlog, what a shrink would move is about to leave anyway.
        let has_backlog = self.side_if_any().is_some_and(|side| side.timers.next_due() <= now);
        if !has_backlog && is_sparse(self.entries.len(), self.entries.capacity()) {
            let wanted = self.entries.len() * 2;
            self.entries.shrink_to(wanted, rehash);
        }
        let Some(Side { timers, states }) = self.side.as_deref_mut() else { return };
        if is_sparse(states.len(), states.capacity()) {
            states.shrink_to(states.len() * 2, |state| state.hash.wide());
        }
        let held = self.entries.len() + states.len();
        if timers.is_compacting() || timers.is_bloated(held) {
            timers.compact(held, |hash| first_deadline(&self.entries, states, hash));
        }
        if !has_backlog && !timers.is_compacting() {
            timers.shrink();
        }
        let due = if timers.is_compacting() { now.min(was_due) } else { timers.next_due() };
        if due != was_due {
            shard.due.store(due, SeqCst);
        }
        if due < was_due {
            engine.earliest_due.fetch_min(due, SeqCst);
            self.effects.chores().wakes_expirer = true;
        }
    }
}

impl<K: Key, V: Value> Drop for Writer<'_, K, V> {
    #[inline]
    fn drop(&mut self) {
        if self.side.is_some() || is_sparse(self.entries.len(), self.entries.capacity()) {
            self.tidy();
        }
    }
}

/// Whether a hash table should shrink. A tiny one is kept, or a key that comes and goes would
/// allocate each time.
#[inline]
fn is_sparse(len: usize, capacity: usize) -> bool {
    capacity > 7 && len * 8 < capacity
}
