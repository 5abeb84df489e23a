//! One shard's reminders to look at a key's deadline.
//!
//! Whatever has a deadline has a record under its hash, due no later than that deadline rounded
//! up to a millisecond. Hits, later deadlines and removals leave records alone: one that falls
//! due early is filed again, and those that are left over are compacted away. The one
//! exception is a shard that has put its distant timers off: see `SideCell::unfiled_from`.
//!
//! With one TTL, records arrive in order and go through a queue. The rest go through a heap.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use foldhash::{HashSet, HashSetExt};

use crate::clock::{MILLISECOND, NEVER, Tick};
use crate::hash::KeyHash;

/// How far behind the present a new base is put, since threads disagree a little on the time.
const BASE_MARGIN_MS: u64 = 1 << 20;
/// The base moves up after 25 days, so records always reach 25 days ahead.
const BASE_LIFE_MS: u64 = 1 << 31;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Timer {
    ms_after_base: u32,
    hash: KeyHash,
}

#[derive(Default)]
pub(crate) struct Timers {
    base_ms: u64,
    in_order: VecDeque<Timer>,
    out_of_order: BinaryHeap<Reverse<Timer>>,
}

impl Timers {
    #[inline]
    pub(crate) fn file(&mut self, hash: KeyHash, deadline: Tick, now: Tick) {
        let now_ms = now / MILLISECOND;
        if now_ms.wrapping_sub(self.base_ms) > BASE_LIFE_MS {
            self.rebase(now_ms.saturating_sub(BASE_MARGIN_MS));
        }
        let ms_after_base = offset(deadline.div_ceil(MILLISECOND), self.base_ms);
        let record = Timer { ms_after_base, hash };
        if self.is_in_order(record) {
            return self.append(record);
        }
        // Moving the last one aside stops a single far deadline from blocking the queue.
        self.out_of_order.extend(self.in_order.pop_back().map(Reverse));
        if self.is_in_order(record) {
            self.append(record);
        } else {
            self.out_of_order.push(Reverse(record));
        }
    }

    #[inline]
    fn is_in_order(&self, record: Timer) -> bool {
        self.in_order.back().is_none_or(|last| last.ms_after_base <= record.ms_after_base)
    }

    #[inline]
    fn append(&mut self, record: Timer) {
        if self.in_order.len() == self.in_order.capacity() {
            self.in_order.reserve_exact(self.in_order.len() / 4 + 8);
        }
        self.in_order.push_back(record);
    }

    #[inline]
    fn due(&self, record: Option<&Timer>) -> Tick {
        record
            .map_or(NEVER, |record| (self.base_ms + u64::from(record.ms_after_base)) * MILLISECOND)
    }

    #[inline]
    pub(crate) fn next_due(&self) -> Tick {
        let heap_top = self.out_of_order.peek().map(|top| &top.0);
        self.due(self.in_order.front()).min(self.due(heap_top))
    }

    #[inline]
    pub(crate) fn pop_due(&mut self, now: Tick) -> Option<KeyHash> {
        if self.due(self.in_order.front()) <= now {
            self.in_order.pop_front().map(|record| record.hash)
        } else if self.next_due() <= now {
            self.out_of_order.pop().map(|record| record.0.hash)
        } else {
            None
        }
    }

    /// The due hashes that came in order, which in a backlog is most of them.
    #[inline]
    pub(crate) fn queued_until(&self, now: Tick) -> impl Iterator<Item = KeyHash> {
        let due = self.in_order.iter().take_while(move |record| self.due(Some(record)) <= now);
        due.map(|record| record.hash)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.in_order.len() + self.out_of_order.len()
    }

    /// Whether there are too many records for `held` keys. Small shards get more slack, which
    /// makes compaction rarer where its memory does not matter.
    #[inline]
    pub(crate) fn is_bloated(&self, held: usize) -> bool {
        self.len() > held + (held / 2).max((held * 4).min(2_048)) + 16
    }

    /// Keeps the earliest record of each hash that is still `wanted`, if it is before `horizon`.
    pub(crate) fn compact(&mut self, horizon: Tick, mut wanted: impl FnMut(KeyHash) -> bool) {
        self.merge();
        self.in_order
            .truncate(self.in_order.partition_point(|record| self.due(Some(record)) < horizon));
        let mut kept = HashSet::new();
        self.in_order.retain(|record| wanted(record.hash) && kept.insert(record.hash));
    }

    /// Gives back the memory of records that are gone.
    pub(crate) fn shrink(&mut self) {
        if self.in_order.capacity() > self.in_order.len() * 4 + 8 {
            self.in_order.shrink_to(self.in_order.len() * 2);
        }
        if self.out_of_order.capacity() > self.out_of_order.len() * 4 + 8 {
            self.out_of_order.shrink_to(self.out_of_order.len() * 2);
        }
    }

    fn merge(&mut self) {
        if !self.out_of_order.is_empty() {
            let heap = std::mem::take(&mut self.out_of_order);
            self.in_order.extend(heap.into_iter().map(|record| record.0));
            self.in_order.make_contiguous().sort_unstable();
        }
    }

    #[cold]
    fn rebase(&mut self, base_ms: u64) {
        self.merge();
        for record in &mut self.in_order {
            record.ms_after_base = offset(self.base_ms + u64::from(record.ms_after_base), base_ms);
        }
        self.base_ms = base_ms;
    }

    #[cfg(test)]
    pub(crate) fn earliest(&self, hash: KeyHash) -> Tick {
        let records = self.in_order.iter().chain(self.out_of_order.iter().map(|record| &record.0));
        self.due(records.filter(|record| record.hash == hash).min())
    }
}

/// A deadline out of reach gets the last offset, falls due early and is filed again.
#[inline]
fn offset(ms: u64, base_ms: u64) -> u32 {
    u32::try_from(ms.saturating_sub(base_ms)).unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Tick = 24 * 60 * 60 * 1_000 * MILLISECOND;

    #[test]
    fn records_fall_due_on_time_in_any_order_and_over_months() {
        let (mut timers, mut rng) = (Timers::default(), fastrand::Rng::with_seed(1));
        let (mut now, mut waiting) = (1_000 * DAY, Vec::new());
        for hash in (0..2_000).map(KeyHash::fold) {
            let deadline = now + rng.u64(..20 * DAY);
            timers.file(hash, deadline, now);
            waiting.push((deadline.next_multiple_of(MILLISECOND), hash));
            assert_eq!(timers.next_due(), waiting.iter().min().unwrap().0);
            now += rng.u64(..DAY / 4);
            let mut popped = Vec::from_iter(std::iter::from_fn(|| timers.pop_due(now)));
            popped.sort();
            let due = waiting.extract_if(.., |(due, _)| *due <= now).map(|(_, hash)| hash);
            assert_eq!((popped, timers.len()), (due.collect(), waiting.len()));
        }
    }

    #[test]
    fn one_far_deadline_sends_no_other_through_the_heap() {
        let mut timers = Timers::default();
        timers.file(KeyHash::fold(0), DAY, 0);
        (1..100).for_each(|key| timers.file(KeyHash::fold(key), key * MILLISECOND, 0));
        assert_eq!(
            (timers.out_of_order.len(), timers.queued_until(9 * MILLISECOND).count()),
            (1, 9)
        );
    }

    #[test]
    fn compaction_keeps_each_wanted_hashs_first_record_and_frees_the_rest() {
        let (mut timers, [twice, unwanted, distant]) =
            (Timers::default(), [1, 2, 3].map(KeyHash::fold));
        for (hash, days) in [(distant, 5), (twice, 2), (twice, 1)] {
            timers.file(hash, days * DAY, 0);
        }
        (0..1_000).for_each(|_| timers.file(unwanted, 3 * DAY, 0));
        assert!(timers.is_bloated(100) && !timers.is_bloated(200));
        timers.compact(5 * DAY, |hash| hash != unwanted);
        timers.shrink();
        assert_eq!((timers.len(), timers.earliest(twice)), (1, DAY));
        assert!(timers.in_order.capacity() < 16);
    }
}
