//! Writes to the whole table. They go shard by shard, and yield as they go.

use std::sync::atomic::Ordering::SeqCst;

use super::core::{Core, Slot, each_with_hash};
use super::{Table, cooperate};
use crate::eviction::Budget;
use crate::sync;
use crate::{Key, Value};

/// Entries handled between yields. A smaller table is done in one poll.
const ENTRIES_PER_YIELD: usize = 4_096;

#[derive(Default)]
struct Pace(usize);

impl Pace {
    async fn after(&mut self, entries: usize) {
        self.0 += entries;
        if self.0 >= ENTRIES_PER_YIELD {
            self.0 = 0;
            tokio::task::yield_now().await;
        }
    }
}

impl<K: Key, V: Value> Table<K, V> {
    /// Deletes the entries that `keep` says no to, and revokes every running load.
    ///
    /// An entry that is written after `keep` saw it stays. `keep` runs under no lock, and may
    /// call the table's looks. Cancelling it leaves the entries that it has not reached.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// table.set("low", 1).await;
    /// table.set("high", 9).await;
    /// table.retain(|_, height| *height > 5).await;
    /// assert!(table.contains("high") && !table.contains("low"));
    /// # });
    /// ```
    pub async fn retain(&self, mut keep: impl FnMut(&K, &V) -> bool) {
        let core = &*self.core;
        core.forget_all();
        let mut pace = Pace::default();
        // Unconstrained, so that a small table is done in one poll even with no budget left.
        let turn = tokio::task::unconstrained(core.bulk_turn.lock()).await;
        for shard in 0..core.shard_count() {
            pace.after(core.retain_in(shard, &mut keep)).await;
        }
        drop(turn);
        cooperate().await;
    }

    /// Deletes every entry, and revokes every running load.
    ///
    /// A table of more than 4,096 entries is cleared over several polls, and cancelling it then
    /// leaves the entries that it has not reached.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// table.set("tide", 4).await;
    /// table.clear().await;
    /// assert!(table.is_empty());
    /// # });
    /// ```
    pub async fn clear(&self) {
        self.core.forget_all();
        let mut pace = Pace::default();
        for shard in 0..self.core.shard_count() {
            let entries = self.core.write_shard(shard).clear();
            pace.after(entries).await;
        }
        tracing::debug!(table = self.name(), "cleared");
        cooperate().await;
    }

    /// Sets the budget, in entries or, with a weigher, in weight, and evicts until it is met. It
    /// also bounds a table that was built without one.
    ///
    /// Cancelling it once it has begun finishes the work at once, without yielding.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// for n in 0..100 {
    ///     table.set(n, n).await;
    /// }
    /// table.resize(10).await;
    /// assert_eq!(table.len(), 10);
    /// # });
    /// ```
    pub async fn resize(&self, max: u64) {
        let turn = tokio::task::unconstrained(self.core.bulk_turn.lock()).await;
        let mut resize = Resize::begin(&self.core, max);
        let mut pace = Pace::default();
        while let Some(entries) = resize.step() {
            pace.after(entries).await;
        }
        drop((resize, turn));
        tracing::debug!(table = self.name(), max, "resized");
        cooperate().await;
    }
}

impl<K: Key, V: Value> Core<K, V> {
    fn forget_all(&self) {
        for shard in 0..self.shard_count() {
            self.write_shard_at(shard, 0).forget_all();
        }
    }

    /// A `clear` that does not yield.
    #[cfg(feature = "shared")]
    pub(crate) fn clear_now(&self) {
        (0..self.shard_count()).for_each(|shard| _ = self.write_shard(shard).clear());
    }

    /// Ends every entry's life, every remembered miss and error, and every claim.
    #[cfg(feature = "shared")]
    pub(crate) fn expire_all(&self) {
        (0..self.shard_count()).for_each(|shard| self.write_shard(shard).expire_all());
    }

    fn retain_in(&self, shard: usize, keep: &mut impl FnMut(&K, &V) -> bool) -> usize {
        let seen = self.copy_shard(shard, |slot| slot.meta.mark_seen());
        let count = seen.len();
        for (key, copy) in seen {
            // A copy may look due although reads have kept its entry alive.
            let is_live = copy.meta.is_live(self.clock.now_against(copy.meta.deadline()))
                || self.look(&key, |_, _| ()).is_some();
            if !is_live {
                self.reap_hash(copy.hash);
            } else if !keep(&key, &copy.value) {
                let _deleted;
                let mut writer = self.write_shard(shard);
                if writer.live(copy.hash, &key).is_none_or(|(_, slot)| slot.meta.is_seen()) {
                    writer.forget(copy.hash, &key);
                    _deleted = writer.delete(copy.hash, &key);
                }
            }
        }
        // An entry that fell due on the way was not shown, so it must not serve as a stale value.
        self.write_shard(shard).drop_shadows();
        count
    }

    /// Copies a shard's entries, and shows each original to `visit` under the same lock.
    pub(super) fn copy_shard(&self, shard: usize, visit: impl Fn(&Slot<V>)) -> Vec<(K, Slot<V>)> {
        let map = sync::read(self.shard(shard));
        // Cloning is the only safe way to go through one shard.
        let copies = map.clone().into_iter().map(|(key, slot)| (key, slot.into_inner()));
        copies.inspect(|(_, copy)| each_with_hash(&map, copy.hash, &visit)).collect()
    }
}

/// A resize under way. Dropping it finishes it.
struct Resize<'a, K: Key, V: Value> {
    core: &'a Core<K, V>,
    /// The shards whose entries were written while there was no budget.
    unadopted: std::ops::Range<usize>,
    /// The shards that may have due entries, which go before live ones.
    unreaped: std::ops::Range<usize>,
}

impl<'a, K: Key, V: Value> Resize<'a, K, V> {
    fn begin(core: &'a Core<K, V>, max: u64) -> Self {
        core.resizing.store(true, SeqCst);
        let unadopted = if core.budget.get().is_some() { 0 } else { core.shard_count() };
        core.budget.get_or_init(|| Box::new(Budget::new(max, false))).set_max(max);
        Self { core, unadopted: 0..unadopted, unreaped: 0..core.shard_count() }
    }

    /// Does a little of the work and says how much, or gives `None` when it is done.
    fn step(&mut self) -> Option<usize> {
        let core = self.core;
        if let Some(shard) = self.unreaped.next() {
            return Some(core.write_shard(shard).reap(usize::MAX));
        }
        let Some(shard) = self.unadopted.next() else {
            return Some(core.shed(ENTRIES_PER_YIELD)).filter(|evicted| *evicted > 0);
        };
        let hashes = core.write_shard(shard).survey(|slot| slot.hash);
        hashes.iter().for_each(|hash| core.write_shard(shard).adopt(*hash));
        core.write_shard(shard).drop_shadows();
        Some(hashes.len())
    }
}

impl<K: Key, V: Value> Drop for Resize<'_, K, V> {
    fn drop(&mut self) {
        while self.step().is_some() {}
        self.core.resizing.store(false, SeqCst);
        self.core.shed(usize::MAX);
    }
}
