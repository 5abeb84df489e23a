//! Removals that no caller asked for: reclaiming what is due, and meeting the budget.

use super::core::Core;
use crate::clock::{Clock, NEVER, Tick};
use crate::eviction::Victim;
use crate::expiry::{Expirer, Reap};
use crate::hash::KeyHash;
use crate::tasks::Tasks;
use crate::{Key, Value};

/// A write that needs room looks for due entries in this many small batches at most.
const DUE_BATCHES: usize = 32;
const DUE_BATCH: usize = 16;

impl<K: Key, V: Value> Core<K, V> {
    #[cold]
    pub(super) fn reap_hash(&self, hash: KeyHash) {
        self.write(hash).reap_hash(hash);
    }

    /// Reclaims due entries before a write of `weight` has live ones evicted. The caller holds no
    /// lock.
    #[inline]
    pub(super) fn prefer_due(&self, now: Tick, weight: u64) {
        if self.budget.get().is_some() && self.expirer.schedule.earliest() <= now {
            self.reap_for_room(now, weight);
        }
    }

    /// The same, for a write that learns its time and weight only under its lock.
    pub(crate) fn prefer_due_for_any_weight(&self) {
        if self.budget.get().is_some() && self.expirer.schedule.earliest() != NEVER {
            let weight = if self.weigher.is_some() { u64::MAX } else { 1 };
            self.prefer_due(self.clock.now(), weight);
        }
    }

    #[inline(never)]
    fn reap_for_room(&self, now: Tick, weight: u64) {
        for _ in 0..DUE_BATCHES {
            if self.budget.get().is_none_or(|budget| budget.has_room_for(weight)) {
                return;
            }
            let Some(shard) = self.expirer.schedule.find_due_shard(now) else { return };
            self.write_shard_at(shard, now).reap(DUE_BATCH);
        }
    }

    pub(super) fn evict(&self, victim: Victim) {
        self.write_shard_at(self.shard_of(victim.hash), 0).evict(victim.hash, victim.seat);
    }

    /// Evicts up to `limit` entries while the table is over its budget, and says how many.
    #[inline]
    pub(super) fn shed(&self, limit: usize) -> usize {
        let Some(budget) = self.budget.get() else { return 0 };
        (0..limit).map_while(|turn| budget.shed(turn)).map(|victim| self.evict(victim)).count()
    }
}

impl<K: Key, V: Value> Reap for Core<K, V> {
    fn name(&self) -> &str {
        &self.name
    }

    fn clock(&self) -> &Clock {
        &self.clock
    }

    fn tasks(&self) -> &Tasks {
        &self.tasks
    }

    fn expirer(&self) -> &Expirer {
        &self.expirer
    }

    fn reap(&self, shard: usize, limit: usize) -> usize {
        let records = self.write_shard(shard).reap(limit);
        tracing::trace!(table = &*self.name, shard, records, "followed up due timers");
        records
    }
}

#[cfg(test)]
mod tests {
    use crate::Table;

    /// The order that leaves such an excess is too rare for shuttle to find, so this sets it up.
    #[tokio::test]
    async fn a_writer_sheds_what_a_resize_left_over_the_budget() {
        let table = Table::builder().max_entries(6).build();
        for key in 0..6 {
            table.set(key, ()).await;
        }
        table.core.budget.get().unwrap().set_max(4);
        table.set(6, ()).await;
        assert_eq!((table.len(), table.core.audit()), (4, 0));
    }
}
