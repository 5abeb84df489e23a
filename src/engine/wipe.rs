//! Removing what a table can no longer vouch for, because it may have missed writes elsewhere.
//!
//! A wipe takes effect at once, however large the table: a call that comes to a shard which the
//! wipe has not reached empties that shard first. A runner goes through the rest.
//!
//! `Engine::lock` and every read compare the time with one word of the table's `Trust`. While a
//! wipe is under way, they compare the shard's number for its last wipe too. Tables that are wiped
//! together start to load again only when all have been told.

use std::iter::from_fn;
use std::sync::atomic::Ordering::SeqCst;

use super::Engine;
use super::trust::{FeedNews, FollowUp};
use super::writer::Locked;
use crate::catch_panic::catch_panic;
use crate::clock::Tick;
use crate::pace::{ENTRIES_PER_YIELD, Steps, run_in_slices};
use crate::{Key, Value};

impl<K: Key, V: Value> Engine<K, V> {
    /// Whether the shard's entries may be served. The caller holds its lock.
    #[inline]
    pub(crate) fn vouches_for(&self, shard: usize, now: Tick) -> bool {
        self.trust.holds(now) || self.trust.holds_after(self.shards[shard].wiped.load(SeqCst), now)
    }

    /// Gives back the lock of a shard that the table vouches for.
    #[cold]
    pub(super) fn once_vouched_for<'a>(
        &'a self,
        shard: usize,
        mut locked: Locked<'a, K, V>,
    ) -> Locked<'a, K, V> {
        while !self.vouches_for(shard, locked.1) {
            let now = locked.1;
            drop(locked);
            let follow_up = self.trust.lock().edit(|state| state.note_lapse(now));
            self.follow_up(follow_up);
            self.wipe_shard(shard);
            locked = self.lock_as_it_is(shard, None);
        }
        locked
    }

    pub(crate) fn follow_up(&self, FollowUp { must_run_wipe, news }: FollowUp) {
        if must_run_wipe {
            let weak = self.weak.clone();
            self.run_soon(Box::new(from_fn(move || {
                let engine = weak.upgrade()?;
                let shard = engine.trust.lock().next_shard(engine.shards.len())?;
                let entries = engine.wipe_shard(shard);
                if entries.is_none() {
                    engine.trust.lock().stop_running();
                }
                entries
            })));
        }
        let table = &*self.name;
        match news {
            Some(FeedNews::Lost) => {
                tracing::warn!(table, "lost the invalidation feed; copies live 1 s");
            }
            Some(FeedNews::Live) => tracing::debug!(table, "the invalidation feed is live"),
            None => {}
        }
    }

    /// A small job is done at once. A task does the rest, or else whoever drops that task.
    pub(crate) fn run_soon(&self, steps: Steps) {
        let mut steps = scopeguard::guard(steps.fuse(), |rest| rest.for_each(drop));
        let mut handled = 0;
        while handled < ENTRIES_PER_YIELD {
            let Some(entries) = steps.next() else { return };
            handled += entries;
        }
        if let Some(runtime) = self.tasks.runtime() {
            self.tasks.spawn(&runtime, run_in_slices(from_fn(move || steps.next())));
        }
    }

    /// Says how many entries there were. It gives `None` after a panic, as when the embedded store
    /// has brought an invalidation to a thread that holds one of this table's locks.
    fn wipe_shard(&self, shard: usize) -> Option<usize> {
        let Some(wipe) = self.trust.lock().wipe() else { return Some(0) };
        let empty = || {
            let burst = self.burst();
            let mut writer = self.writer(shard, self.lock_as_it_is(shard, None)).in_burst(burst);
            let wiped = &self.shards[shard].wiped;
            // The numbers wrap, and a later wipe may have been here first.
            if wipe.number.wrapping_sub(wiped.load(SeqCst)).cast_signed() <= 0 {
                return 0;
            }
            wiped.store(wipe.number, SeqCst);
            writer.wipe(wipe.stale_since)
        };
        catch_panic(&self.name, empty)
    }
}
