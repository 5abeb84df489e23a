//! A writer's work on timers: filing them, following them up, and tidying as it unlocks.

use std::hint::black_box;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::Writer;
use crate::clock::{NEVER, SECOND, Tick};
use crate::engine::shard::{Pair, Side, first_deadline, rehash};
use crate::eviction::Reservation;
use crate::expiry::Timers;
use crate::hash::KeyHash;
use crate::pace::charge_next_call;
use crate::{Key, Value};

/// Where entries leave early, most timers would be filed only to be compacted away. So a shard
/// that has had to compact files only those that fall due within this, and the rest later.
const NEAR_FUTURE: Tick = 30 * SECOND;
/// Timers that were put off are filed this long before the first is due, so that none is late.
const FILING_LEAD: Tick = 2 * SECOND;
/// They are filed in one step, so a shard that holds more than this puts none off.
const SMALL_SHARD: usize = 8_192;
/// An expirer this late counts as missing, as on a runtime that nobody drives.
const EXPIRER_GRACE: Tick = 5 * SECOND;
/// With no expirer, a write reclaims this many due entries. That outruns the one that it adds.
const REAPED_BY_A_WRITE: usize = 16;

impl<K: Key, V: Value> Writer<'_, K, V> {
    #[inline]
    pub(super) fn file_timer(&mut self, hash: KeyHash, deadline: Tick) {
        let (now, shard) = (self.now, self.effects.shard);
        // Filing leads to tidying, which a shard that is due needs if its expirer is missing.
        let must_file = self.entries.len() > SMALL_SHARD || shard.due.load(Relaxed) <= now;
        if deadline < shard.unfiled_from.load(Relaxed) || must_file {
            self.side().timers.file(hash, deadline, now);
            // Or a loop of writes would file more in its turn than the expirer handles in one.
            charge_next_call();
        }
    }

    /// Follows up to `limit` due timers, and says how many there were, or `limit` while a
    /// compaction needs more turns.
    pub(in crate::engine) fn reap(&mut self, limit: usize) -> usize {
        let (now, mut handled, mut reservations) = (self.now, 0, Vec::new());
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
            self.reap_hash(hash, Some(&mut reservations));
            let Some(Side { timers, states, .. }) = self.side.as_deref_mut() else { break };
            match first_deadline(&self.entries, states, hash) {
                NEVER => {}
                deadline => timers.file(hash, deadline, now),
            }
        }
        self.effects.engine.budget.get().inspect(|budget| budget.release_all(&mut reservations));
        if self.side().timers.is_compacting() { limit } else { handled }
    }

    /// Removes all that is due under `hash`. Given `reservations`, it leaves their release to the
    /// caller, since workers that release one at a time contend for the budget.
    #[inline]
    pub(in crate::engine) fn reap_hash(
        &mut self,
        hash: KeyHash,
        mut reservations: Option<&mut Vec<Reservation>>,
    ) {
        let now = self.now;
        let is_due =
            |(_, slot): &Pair<K, V>| slot.get().hash == hash && !slot.get().meta.is_live(now);
        while let Some((key, mut slot)) = self.take(hash, is_due) {
            let keeps_stale = self.effects.engine.loading.stale_if_error != 0;
            if let Some(reservations) = reservations.as_mut().filter(|_| !keeps_stale) {
                reservations.push(std::mem::replace(&mut slot.reservation, Reservation::NONE));
            }
            self.expire(key, slot);
        }
        self.reap_states(hash);
    }

    /// Gives memory back, and tells the expirer when to look here next.
    #[inline(never)]
    fn tidy(&mut self) {
        let (engine, shard) = (self.effects.engine, self.effects.shard);
        let (was_due, held) =
            (shard.due.load(SeqCst), self.entries.len() + self.side().states.len());
        let mut unfiled_from = shard.unfiled_from.load(Relaxed);
        if unfiled_from != NEVER && (unfiled_from <= self.now + FILING_LEAD || held > SMALL_SHARD) {
            unfiled_from = NEVER;
            self.file_all();
        }
        let grace = if engine.expirer.is_missing() { 0 } else { EXPIRER_GRACE };
        if was_due + grace <= self.now {
            self.reap(REAPED_BY_A_WRITE);
        }
        let (now, Some(Side { timers, states, .. })) = (self.now, self.side.as_deref_mut()) else {
            return;
        };
        if timers.is_bloated(held) && held <= SMALL_SHARD {
            unfiled_from = unfiled_from.min(now + NEAR_FUTURE);
            shard.unfiled_from.store(unfiled_from, Relaxed);
        }
        if timers.is_bloated(held) || timers.is_compacting() {
            timers.compact(held, unfiled_from, |hash| first_deadline(&self.entries, states, hash));
        }
        let due = if timers.is_compacting() { now.min(was_due) } else { timers.next_due() };
        // In a backlog, what a shrink would move is about to leave anyway.
        if due > now {
            timers.shrink();
            if is_sparse(self.entries.len(), self.entries.capacity()) {
                let wanted = self.entries.len() * 2;
                self.entries.shrink_to(wanted, rehash);
            }
            if is_sparse(states.len(), states.capacity()) {
                states.shrink_to(states.len() * 2, |state| state.hash.wide());
            }
        }
        // It stays set for the next writer, or each load would write it twice.
        if states.is_empty() && !self.has_taken_a_state && shard.has_states.load(Relaxed) {
            shard.has_states.store(false, Relaxed);
        }
        let due = due.min(if unfiled_from == NEVER { NEVER } else { unfiled_from - FILING_LEAD });
        if due != was_due {
            shard.due.store(due, SeqCst);
        }
        if due < was_due {
            engine.earliest_due.fetch_min(due, SeqCst);
            self.effects.wakes_expirer = true;
        }
        if engine.counts_bytes {
            self.fit_and_report();
        }
    }

    /// Files the timers that were put off.
    #[cold]
    fn file_all(&mut self) {
        self.effects.shard.unfiled_from.store(NEVER, Relaxed);
        self.side().timers = Timers::default();
        self.edit_all_states(|_| {});
        self.drain(|writer, key, slot| writer.insert(key, slot, NEVER));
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
