//! A writer's work on timers: filing them, following them up, and giving memory back.

use std::hint::black_box;

use super::{Cause, Writer};
use crate::clock::{NEVER, SECOND, Tick};
use crate::eviction::Releases;
use crate::expiry::Timers;
use crate::hash::KeyHash;
use crate::table::core::{Pair, each_with_hash, rehash};
use crate::table::side::{Side, is_sparse};
use crate::{Key, Value};

/// A shard with too many timers files only those that fall due within this.
const NEAR_FUTURE: Tick = 30 * SECOND;

impl<'a, K: Key, V: Value> Writer<'a, K, V> {
    #[inline]
    pub(super) fn file(&mut self, hash: KeyHash, deadline: Tick) {
        if deadline < self.side.unfiled_from() {
            self.file_now(hash, deadline);
        }
    }

    #[inline(never)]
    fn file_now(&mut self, hash: KeyHash, deadline: Tick) {
        self.side.get().timers.file(hash, deadline, self.now);
        self.compact_timers();
        self.publish_next_due();
    }

    /// Follows up to `limit` due records, and says how many there were.
    pub(in crate::table) fn reap(&mut self, limit: usize) -> usize {
        let mut handled = if self.side.refiling_due() <= self.now { self.refile() } else { 0 };
        // This tight loop's cache misses overlap, and the removals' would not.
        for hash in self.side.get().timers.queued_until(self.now).take(limit) {
            self.map.get(hash.wide(), |(_, slot)| {
                black_box((slot.get().hash, slot.get().meta.deadline()));
                true
            });
        }
        let mut releases = self.releases();
        while handled < limit {
            let Some(hash) = self.side.get().timers.pop_due(self.now) else { break };
            handled += 1;
            let deadline = self.remove_due(hash, &mut releases);
            if deadline != NEVER {
                self.side.get().timers.file(hash, deadline, self.now);
            }
        }
        drop(releases);
        // In a backlog, what a shrink would move is about to leave anyway.
        if handled < limit {
            self.tidy();
            self.side.get().timers.shrink();
        }
        self.publish_next_due();
        handled
    }

    /// Files the timers that were put off, and says how many.
    #[cold]
    fn refile(&mut self) -> usize {
        let mut timed = self.survey(|slot| (slot.meta.deadline(), slot.hash));
        let Side { timers, shadows, .. } = self.side.get();
        timed.extend(shadows.iter().map(|shadow| (shadow.until, shadow.hash)));
        timed.retain(|(deadline, _)| *deadline != NEVER);
        timed.sort_unstable();
        *timers = Timers::default();
        timed.iter().for_each(|(deadline, hash)| timers.file(*hash, *deadline, self.now));
        self.side.set_unfiled_from(NEVER);
        timed.len()
    }

    /// A value that stays on as a stale one keeps its seat, so such a table batches nothing.
    fn releases(&self) -> Releases<'a> {
        let core = self.after.core;
        Releases::new(
            core.budget.get().filter(|_| core.loading.stale_if_error == 0).map(Box::as_ref),
        )
    }

    pub(in crate::table) fn reap_hash(&mut self, hash: KeyHash) {
        self.remove_due(hash, &mut self.releases());
        self.tidy();
    }

    /// Removes all that is due under `hash`, and gives the first deadline of the rest.
    #[inline]
    fn remove_due(&mut self, hash: KeyHash, releases: &mut Releases<'_>) -> Tick {
        let now = self.now;
        let mut next = NEVER;
        let mut is_due = |(_, slot): &Pair<K, V>| {
            let slot = slot.get();
            let due = slot.hash == hash && !slot.meta.is_live(now);
            if slot.hash == hash && !due {
                next = next.min(slot.meta.deadline());
            }
            due
        };
        while let Some(mut pair) = self.map.remove_entry(hash.wide(), &mut is_due) {
            releases.take(&mut pair.1.get_mut().seat);
            self.discard(pair, Cause::Expired);
        }
        self.remove_shadows(hash, |shadow| {
            if shadow.until > now {
                next = next.min(shadow.until);
            }
            shadow.until <= now
        });
        next
    }

    /// Shrinks a shard that has mostly emptied.
    #[inline]
    pub(in crate::table) fn tidy(&mut self) {
        if is_sparse(self.map.len(), self.map.capacity()) {
            self.shrink();
        }
    }

    #[cold]
    fn shrink(&mut self) {
        let wanted = self.map.len() * 2;
        self.map.shrink_to(wanted, rehash);
        if self.side.if_present().is_some() {
            self.compact_timers();
            self.side.get().timers.shrink();
            self.publish_next_due();
        }
    }

    pub(super) fn drop_timers(&mut self) {
        if let Some(side) = self.side.if_present() {
            side.timers = Timers::default();
            self.side.set_unfiled_from(NEVER);
            self.publish_next_due();
        }
    }

    #[inline]
    fn compact_timers(&mut self) {
        let unfiled_from = self.side.unfiled_from();
        let Side { timers, shadows, .. } = self.side.get();
        let held = self.map.len() + shadows.len();
        if !timers.is_bloated(held) {
            return;
        }
        // Entries are leaving before their deadlines, so most distant timers would be wasted.
        let horizon = unfiled_from.min(self.now + NEAR_FUTURE);
        timers.compact(horizon, |hash| {
            let mut timed = shadows.find(hash.wide(), |shadow| shadow.hash == hash).is_some();
            each_with_hash(&self.map, hash, |slot| timed |= slot.meta.deadline() != NEVER);
            timed
        });
        self.side.set_unfiled_from(horizon);
    }

    #[inline]
    fn publish_next_due(&mut self) {
        let due = self.side.next_due();
        if self.after.core.expirer.schedule.set(self.after.shard, due) {
            self.after.wake_expirer();
        }
    }
}
