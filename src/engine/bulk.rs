//! Writes to the whole table. Each is an iterator of steps, which hold no lock in between and say
//! how many entries they handled, so that a caller may yield.

use std::iter::from_fn;
use std::sync::atomic::Ordering::SeqCst;

use super::key_state::KeyState;
use super::shard::each_with_hash;
use super::{Engine, Slot};
use crate::eviction::{Budget, Share};
use crate::expiry::Flag;
use crate::pace::ENTRIES_PER_YIELD;
use crate::sync::{Held, block_for};
use crate::{Key, Value};

impl<K: Key, V: Value> Engine<K, V> {
    pub(crate) fn clear(&self) -> impl Iterator<Item = usize> {
        self.revoke_all();
        self.shard_numbers().map(|shard| self.write_in_bulk(shard).clear())
    }

    pub(crate) fn retain(
        &self,
        mut keep: impl FnMut(&K, &V) -> bool,
    ) -> impl Iterator<Item = usize> {
        self.revoke_all();
        self.shard_numbers().map(move |shard| self.retain_in(shard, &mut keep))
    }

    fn revoke_all(&self) {
        self.shard_numbers().for_each(|shard| self.write_shard(shard).revoke_all());
    }

    fn retain_in(&self, shard: usize, keep: &mut impl FnMut(&K, &V) -> bool) -> usize {
        let _held = Held::new(self.retain_turns);
        let _turn = block_for(|| self.shards[shard].retain_turn.lock());
        let burst = self.burst();
        let seen = self.copy_shard(shard, |slot| slot.meta.raise(Flag::Seen));
        let count = seen.len();
        for (key, copy) in seen {
            // A copy may look due although reads have kept its entry alive.
            let is_live = copy.meta.is_live(self.clock.now_against(copy.meta.deadline()))
                || self.look(&key, |_, _| ()).is_some();
            if !is_live {
                self.write_shard(shard).in_burst(burst).reap_hash(copy.hash, None);
            } else if !keep(&key, &copy.value) {
                let mut writer = self.write_shard(shard).in_burst(burst);
                if writer.live(copy.hash, &key).is_none_or(|(_, slot)| slot.meta.has(Flag::Seen)) {
                    writer.delete_unseen(copy.hash, &key);
                }
            }
        }
        // An entry that fell due on the way was not shown, so it must not serve as a stale value.
        self.write_shard(shard).edit_all_states(KeyState::forget);
        count
    }

    /// Copies a shard's entries, and shows each original to `visit` under the same lock.
    pub(crate) fn copy_shard(&self, shard: usize, visit: impl Fn(&Slot<V>)) -> Vec<(K, Slot<V>)> {
        let entries = self.read_shard(shard);
        // Cloning is the only safe way to go through one shard.
        let copies = entries.clone().into_iter().map(|(key, slot)| (key, slot.into_inner()));
        copies
            .inspect(|(_, copy)| each_with_hash(&entries, copy.hash, |_, slot| visit(slot)))
            .collect()
    }

    /// Dropping the steps finishes them, since a table must not stay over its budget.
    pub(crate) fn resize(&self, max: u64) -> impl Iterator<Item = usize> {
        self.resizes_running.fetch_add(1, SeqCst);
        self.budget.get_or_init(|| Box::new(Budget::of_entries(max))).set_max(max);
        // Due entries go before live ones.
        let reaping = self.shard_numbers().map(|shard| self.write_in_bulk(shard).reap(usize::MAX));
        let unseated = self.shard_numbers().filter(|_| self.has_unseated.load(SeqCst));
        let seating = unseated.map(|shard| {
            let mut writer = self.write_in_bulk(shard);
            writer.edit_all_states(KeyState::forget);
            writer.drain(|writer, key, slot| writer.install(key, slot, Share::of(1), 0))
        });
        let shedding =
            from_fn(|| Some(self.shed(ENTRIES_PER_YIELD)).filter(|evicted| *evicted > 0));
        let mut steps = scopeguard::guard(reaping.chain(seating).chain(shedding), |rest| {
            rest.for_each(drop);
            self.has_unseated.store(false, SeqCst);
            self.resizes_running.fetch_sub(1, SeqCst);
            self.shed(usize::MAX);
        });
        from_fn(move || steps.next())
    }
}
