//! Writes to the whole table. Each is an iterator of steps, which hold no lock in between and say
//! how many entries they handled, so that a caller may yield. Dropping the steps finishes them.

use std::iter::from_fn;
use std::sync::atomic::Ordering::SeqCst;

use super::key_state::KeyState;
use super::shard::each_with_hash;
use super::{Engine, LinkScope, Slot};
use crate::events::Burst;
use crate::eviction::{Budget, Share};
use crate::expiry::Flag;
use crate::hash::KeyHash;
use crate::pace::{ENTRIES_PER_YIELD, finishing};
use crate::sync::{AtomicUsize, Held, block_for};
use crate::{Key, Value};

/// An entry that is updated this often while `retain` looks at it is deleted, as it was last told.
const LOOKS_AT_ONE_ENTRY: usize = 16;

impl<K: Key, V: Value> Engine<K, V> {
    pub(crate) fn is_being_cleared(&self) -> bool {
        self.sweeps.clears.load(SeqCst) != 0
    }

    pub(crate) fn sweeps_ended(&self) -> u32 {
        self.sweeps.ended.load(SeqCst)
    }

    pub(crate) fn load_overlaps_a_sweep(&self, state: &KeyState<K, V>) -> bool {
        // In this order, since a sweep counts as ended before it stops counting as running.
        self.is_being_cleared()
            || self.sweeps.retains.load(SeqCst) != 0
            || state.sweeps_ended != self.sweeps_ended()
    }

    pub(crate) fn clear(&self) -> impl Iterator<Item = usize> {
        let steps = self.shard_numbers().map(|shard| self.write_in_bulk(shard).clear());
        self.sweep(&self.sweeps.clears, KeyState::revoke, steps)
    }

    pub(crate) fn retain(
        &self,
        mut keep: impl FnMut(&K, &V) -> bool,
    ) -> impl Iterator<Item = usize> {
        let steps = self.shard_numbers().map(move |shard| self.retain_in(shard, &mut keep));
        // A `compute` conflicts only if its own entry is deleted.
        self.sweep(&self.sweeps.retains, KeyState::revoke_load, steps)
    }

    /// Revokes before the steps and after them, and counts as `running` in between.
    fn sweep<'a>(
        &'a self,
        running: &'a AtomicUsize,
        revoke: fn(&mut KeyState<K, V>),
        mut steps: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = usize> {
        let revoke_all = move || {
            self.shard_numbers().for_each(|shard| self.write_shard(shard).edit_all_states(revoke));
        };
        revoke_all();
        running.fetch_add(1, SeqCst);
        let telling = self.will_tell(LinkScope::WholeTable);
        let under_way = scopeguard::guard((), move |()| {
            revoke_all();
            // That took a while, and a load may have begun behind it that joined one ahead of it.
            self.sweeps.ended.fetch_add(1, SeqCst);
            running.fetch_sub(1, SeqCst);
            drop(telling);
        });
        finishing(from_fn(move || {
            let _under_way = &under_way;
            steps.next()
        }))
    }

    fn retain_in(&self, shard: usize, keep: &mut impl FnMut(&K, &V) -> bool) -> usize {
        // It outlives the turn, so that the `Drop` of a value in an `Arc` may call `retain`.
        let seen;
        let _held = Held::new(self.retain_turns);
        let _turn = block_for(|| self.shards[shard].retain_turn.lock());
        let burst = self.burst();
        self.write_shard(shard).note_updates(true);
        scopeguard::defer!(self.write_shard(shard).note_updates(false));
        seen = self.copy_shard(shard, |slot| slot.meta.raise(Flag::Seen));
        for (key, copy) in &seen {
            // A copy may look due although reads have kept its entry alive.
            let is_live = copy.meta.is_live(self.clock.now_against(copy.meta.deadline()))
                || self.look(key, |_, _| ()).is_some();
            if !is_live {
                self.write_shard(shard).in_burst(burst).reap_hash(copy.hash, None);
            } else if !keep(key, &copy.value) {
                self.delete_rejected(copy.hash, key, keep, burst);
            }
        }
        seen.len()
    }

    /// Deletes an entry that `keep` has said no to, unless a new one has been set since. An updated
    /// one was made from what `keep` saw, so it is shown again.
    fn delete_rejected(
        &self,
        hash: KeyHash,
        key: &K,
        keep: &mut impl FnMut(&K, &V) -> bool,
        burst: Burst,
    ) {
        for looks in 1.. {
            let mut writer = self.write(hash).in_burst(burst);
            let was_updated = writer.was_updated(hash);
            let updated = match writer.live(hash, key) {
                Some((_, slot)) if !slot.meta.has(Flag::Seen) && !was_updated => return,
                Some((_, slot)) if !slot.meta.has(Flag::Seen) && looks < LOOKS_AT_ONE_ENTRY => {
                    slot.meta.raise(Flag::Seen);
                    slot.value()
                }
                _ => return writer.delete_unseen(hash, key),
            };
            drop(writer);
            if keep(key, &updated) {
                return;
            }
        }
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

    pub(crate) fn resize(&self, max: u64) -> impl Iterator<Item = usize> {
        self.resizes_running.fetch_add(1, SeqCst);
        self.budget.get_or_init(|| Box::new(Budget::of_entries(max))).set_max(max);
        // Due entries go before live ones.
        let reaping = self.shard_numbers().map(|shard| self.write_in_bulk(shard).reap(usize::MAX));
        let unreserved = self.shard_numbers().filter(|_| self.lacks_reservations.load(SeqCst));
        let reserving = unreserved.map(|shard| {
            let mut writer = self.write_in_bulk(shard);
            writer.edit_all_states(KeyState::forget);
            writer.drain(|writer, key, slot| writer.install(key, slot, Share::of(1), 0))
        });
        let shedding =
            from_fn(|| Some(self.shed(ENTRIES_PER_YIELD)).filter(|evicted| *evicted > 0));
        let mut steps = scopeguard::guard(reaping.chain(reserving).chain(shedding), move |rest| {
            rest.for_each(drop);
            self.lacks_reservations.store(false, SeqCst);
            self.resizes_running.fetch_sub(1, SeqCst);
            self.shed(usize::MAX);
            // Not all spare room goes with the entries.
            self.budget.get().inspect(|budget| budget.withhold_spare(max));
            self.shed(usize::MAX);
        });
        from_fn(move || steps.next())
    }
}
