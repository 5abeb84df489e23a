//! Applies proofs and invalidations to one local table.

use std::iter::from_fn;
use std::sync::{Arc, Weak};

use super::trust::{Proof, Trust};
use crate::catch_panic::catch_panic;
use crate::clock::{Clock, NEVER, Tick};
use crate::engine::{Distrust, Engine, Measured};
use crate::pace::{ENTRIES_PER_YIELD, Steps, run_in_slices};
use crate::{Key, Value};

/// A table of any key and value types.
trait Followed: Measured {
    fn shard_count(&self) -> usize;
    /// Says how many entries there were.
    fn sweep_shard(&self, shard: usize, distrust: Distrust) -> usize;
    fn run_in_background(&self, steps: Steps);
}

impl<K: Key, V: Value> Followed for Engine<K, V> {
    fn shard_count(&self) -> usize {
        self.shard_numbers().end
    }

    fn sweep_shard(&self, shard: usize, distrust: Distrust) -> usize {
        catch_panic(&self.name, || self.write_in_bulk(shard).distrust_all(distrust)).unwrap_or(0)
    }

    fn run_in_background(&self, steps: Steps) {
        if let Some(runtime) = self.tasks.runtime() {
            self.tasks.spawn(&runtime, run_in_slices(steps));
        }
    }
}

/// Removes the key's entry and what is remembered of it, and revokes its load.
pub(crate) fn drop_key<K: Key, V: Value>(engine: &Engine<K, V>, key: &K) {
    let hash = engine.hash(key);
    engine.write(hash).delete_unseen(hash, key);
}

pub(crate) struct Follower {
    table: Weak<dyn Followed>,
    name: Arc<str>,
    clock: Clock,
    trust: Trust,
}

impl Follower {
    /// It has no proof yet.
    pub(crate) fn new<K: Key, V: Value>(engine: &Engine<K, V>) -> Arc<Self> {
        Arc::new(Self {
            table: engine.weak.clone(),
            name: engine.name.clone(),
            clock: engine.clock,
            trust: Trust::unproved(),
        })
    }

    /// Whether a read may hit.
    #[inline]
    pub(crate) fn trusts_entries(&self, now: Tick) -> bool {
        self.trust.holds(now)
    }

    /// What a read that has missed must not rely on.
    pub(crate) fn distrust(self: &Arc<Self>) -> Option<Distrust> {
        let now = self.clock.now();
        if self.trust.holds(now) {
            return None;
        }
        self.lose_proof_if(|proved_until| proved_until <= now);
        self.trust.distrust()
    }

    /// The most that an entry which is stored now may live.
    pub(crate) fn longest_life(&self) -> Tick {
        self.trust.longest_life()
    }

    /// A value that was fetched before this number rose must not be stored. Whoever compares it
    /// under the shard's lock either sees the rise, or stores in time for the sweep.
    pub(crate) fn sweeps_begun(&self) -> u64 {
        self.trust.sweeps_begun()
    }

    pub(crate) fn set_proof(self: &Arc<Self>, proof: Proof) {
        match proof {
            Proof::Lost => self.lose_proof_if(|_| true),
            Proof::Closed => _ = self.sweep_if(true, |proved_until| proved_until.take().is_some()),
            Proof::Until(until) => {
                let until = until.map_or(NEVER, |until| self.clock.tick(until));
                // What was stored with no proof may have missed an invalidation.
                let is_regained =
                    |proved_until: &mut Option<_>| proved_until.replace(until).is_none();
                if until > self.clock.now() && self.sweep_if(false, is_regained) {
                    tracing::debug!(table = &*self.name, "the invalidation feed is live");
                }
            }
        }
    }

    /// Removes every entry, and revokes every load.
    pub(crate) fn drop_all(self: &Arc<Self>) {
        self.sweep_if(false, |_| true);
    }

    /// For invalidating a tag.
    pub(crate) fn table(&self) -> Option<Arc<dyn Measured>> {
        self.table.upgrade().map(|table| table as _)
    }

    /// A small job is done at once. A task does the rest, or else whoever drops that task.
    pub(crate) fn run_soon(&self, steps: Steps) {
        let mut steps = scopeguard::guard(steps.fuse(), |rest| rest.for_each(drop));
        let mut handled = 0;
        while handled < ENTRIES_PER_YIELD {
            let Some(entries) = steps.next() else { return };
            handled += entries;
        }
        if let Some(table) = self.table.upgrade() {
            table.run_in_background(Box::new(from_fn(move || steps.next())));
        }
    }

    fn lose_proof_if(self: &Arc<Self>, has_lapsed: impl FnOnce(Tick) -> bool) {
        let lose = |proved_until: &mut Option<Tick>| {
            proved_until.take_if(|until| has_lapsed(*until)).is_some()
        };
        if self.sweep_if(true, lose) {
            tracing::warn!(table = &*self.name, "lost the invalidation feed; copies live 1 s");
        }
    }

    /// `is_needed` may change the proof. Gives what it said.
    fn sweep_if(
        self: &Arc<Self>,
        keeps_stale: bool,
        is_needed: impl FnOnce(&mut Option<Tick>) -> bool,
    ) -> bool {
        let mut was_sweeping = false;
        let has_begun = self.trust.edit(|state| {
            was_sweeping = state.distrust().is_some();
            let is_needed = is_needed(&mut state.proved_until);
            if is_needed {
                state.begin_sweep(self.clock.now(), keeps_stale);
            }
            is_needed
        });
        // The steps of a sweep that was under way go on with this one.
        if has_begun && !was_sweeping {
            let follower = self.clone();
            self.run_soon(Box::new(from_fn(move || follower.sweep_next_shard())));
        }
        has_begun
    }

    fn sweep_next_shard(&self) -> Option<usize> {
        let table = self.table.upgrade()?;
        let (shard, distrust) = self.trust.edit(|state| state.next_shard(table.shard_count()))?;
        Some(table.sweep_shard(shard, distrust))
    }
}
