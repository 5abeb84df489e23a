//! One shard's reminders to look at a key's deadline.
//!
//! Whatever has a deadline has a timer under its hash, due no later than that deadline rounded up
//! to a millisecond. Hits, later deadlines and removals leave timers alone: one that falls due
//! early is filed again. When left-over ones pile up, all are set aside, and those that are still
//! needed come back a slice at a time. That is a compaction, and the shard is due until it ends.
//! The one exception is a shard that has put its distant timers off: see `Shard::unfiled_from`.
//!
//! With one TTL, timers arrive in order and go through a queue. The rest go through a heap.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::mem::take;

use foldhash::{HashSet, HashSetExt};

use crate::clock::{MILLISECOND, NEVER, Tick};
use crate::hash::KeyHash;

/// How far behind the present a new base is put, since threads disagree a little on the time.
const BASE_MARGIN_MS: u64 = 1 << 20;
/// The base moves up after 25 days, so timers always reach 25 days ahead.
const BASE_LIFE_MS: u64 = 1 << 31;
/// Timers that a compaction checks under one hold of the shard's lock.
const COMPACTION_SLICE: usize = 2_048;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Timer {
    ms_after_base: u32,
    hash: KeyHash,
}

struct Compaction {
    unchecked: Vec<Timer>,
    kept: HashSet<KeyHash>,
}

#[derive(Default)]
pub(crate) struct Timers {
    base_ms: u64,
    in_order: VecDeque<Timer>,
    out_of_order: BinaryHeap<Reverse<Timer>>,
    compaction: Option<Box<Compaction>>,
}

impl Timers {
    #[inline]
    pub(crate) fn file(&mut self, hash: KeyHash, deadline: Tick, now: Tick) {
        let now_ms = now / MILLISECOND;
        if now_ms.wrapping_sub(self.base_ms) > BASE_LIFE_MS {
            self.rebase(now_ms.saturating_sub(BASE_MARGIN_MS));
        }
        let ms_after_base = offset(deadline.div_ceil(MILLISECOND), self.base_ms);
        let is_later = |last: &Timer| last.ms_after_base > ms_after_base;
        // Moving the last one aside stops a single far deadline from blocking the queue.
        if self.in_order.back().is_some_and(is_later) {
            self.out_of_order.extend(self.in_order.pop_back().map(Reverse));
        }
        if self.in_order.back().is_some_and(is_later) {
            return self.out_of_order.push(Reverse(Timer { ms_after_base, hash }));
        }
        if self.in_order.len() == self.in_order.capacity() {
            self.in_order.reserve_exact(self.in_order.len() / 4 + 8);
        }
        self.in_order.push_back(Timer { ms_after_base, hash });
    }

    #[inline]
    fn due(&self, timer: Option<&Timer>) -> Tick {
        timer.map_or(NEVER, |timer| (self.base_ms + u64::from(timer.ms_after_base)) * MILLISECOND)
    }

    pub(crate) fn next_due(&self) -> Tick {
        let heap_top = self.out_of_order.peek().map(|top| &top.0);
        self.due(self.in_order.front()).min(self.due(heap_top))
    }

    #[inline]
    pub(crate) fn pop_due(&mut self, now: Tick) -> Option<KeyHash> {
        if self.due(self.in_order.front()) <= now {
            self.in_order.pop_front().map(|timer| timer.hash)
        } else if self.next_due() <= now {
            self.out_of_order.pop().map(|timer| timer.0.hash)
        } else {
            None
        }
    }

    /// The due hashes that came in order, which in a backlog is most of them.
    pub(crate) fn queued_until(&self, now: Tick) -> impl Iterator<Item = KeyHash> {
        let due = self.in_order.iter().take_while(move |timer| self.due(Some(timer)) <= now);
        due.map(|timer| timer.hash)
    }

    pub(crate) fn len(&self) -> usize {
        self.in_order.len() + self.out_of_order.len()
    }

    /// It leaves out a compaction, which soon ends.
    pub(crate) fn bytes(&self) -> usize {
        (self.in_order.capacity() + self.out_of_order.capacity()) * size_of::<Timer>()
    }

    /// Whether there are too many timers for `held` keys. Small shards get more slack, which
    /// makes compaction rarer where its memory does not matter.
    pub(crate) fn is_bloated(&self, held: usize) -> bool {
        self.len() > held + (held / 2).max((held * 4).min(2_048)) + 16
    }

    pub(crate) fn is_compacting(&self) -> bool {
        self.compaction.is_some()
    }

    /// Does one slice of a compaction. It leaves one timer for each hash that has a `deadline`,
    /// unless that timer is due from `horizon` on.
    #[cold]
    pub(crate) fn compact(
        &mut self,
        held: usize,
        horizon: Tick,
        deadline: impl Fn(KeyHash) -> Tick,
    ) {
        let mut compaction = self.compaction.take().unwrap_or_else(|| {
            let heap = take(&mut self.out_of_order).into_iter().map(|timer| timer.0);
            let unchecked = heap.chain(take(&mut self.in_order)).collect();
            Box::new(Compaction { unchecked, kept: HashSet::with_capacity(held) })
        });
        let Compaction { unchecked, kept } = &mut *compaction;
        // Latest first, so that each goes in front of those kept or filed before it.
        for timer in unchecked.drain(unchecked.len().saturating_sub(COMPACTION_SLICE)..).rev() {
            let due = self.due(Some(&timer));
            let serves = |deadline| deadline != NEVER && due < deadline + MILLISECOND;
            if due >= horizon || !serves(deadline(timer.hash)) || !kept.insert(timer.hash) {
                continue;
            }
            match due <= self.due(self.in_order.front()) {
                true => self.in_order.push_front(timer),
                false => self.out_of_order.push(Reverse(timer)),
            }
        }
        self.compaction = (!unchecked.is_empty()).then_some(compaction);
    }

    /// Gives back the memory of timers that are gone.
    pub(crate) fn shrink(&mut self) {
        if self.in_order.capacity() > self.in_order.len() * 4 + 8 {
            self.in_order.shrink_to(self.in_order.len() * 2);
        }
        if self.out_of_order.capacity() > self.out_of_order.len() * 4 + 8 {
            self.out_of_order.shrink_to(self.out_of_order.len() * 2);
        }
    }

    #[cold]
    fn rebase(&mut self, base_ms: u64) {
        let mut heap = take(&mut self.out_of_order).into_vec();
        let unchecked = self.compaction.iter_mut().flat_map(|compaction| &mut compaction.unchecked);
        let filed = heap.iter_mut().map(|timer| &mut timer.0).chain(&mut self.in_order);
        for timer in filed.chain(unchecked) {
            timer.ms_after_base = offset(self.base_ms + u64::from(timer.ms_after_base), base_ms);
        }
        (self.out_of_order, self.base_ms) = (heap.into(), base_ms);
    }

    #[cfg(test)]
    pub(crate) fn earliest(&self, hash: KeyHash) -> Tick {
        let timers = self.in_order.iter().chain(self.out_of_order.iter().map(|timer| &timer.0));
        self.due(timers.filter(|timer| timer.hash == hash).min())
    }
}

/// A deadline out of reach gets the last offset, falls due early and is filed again.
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
        timers.compact(100, 5 * DAY, |hash| match hash {
            _ if hash == unwanted => NEVER,
            _ if hash == twice => DAY,
            _ => 5 * DAY,
        });
        timers.shrink();
        assert_eq!((timers.len(), timers.earliest(twice)), (1, DAY));
        assert!(timers.in_order.capacity() < 16);
    }

    #[test]
    fn compaction_checks_one_slice_at_a_time_and_keeps_what_is_filed_meanwhile() {
        let (mut timers, checked) = (Timers::default(), std::cell::Cell::new(0));
        let deadline = |_| {
            checked.set(checked.get() + 1);
            DAY
        };
        (0..3 * COMPACTION_SLICE).for_each(|n| timers.file(KeyHash::fold(n as u64 % 100), DAY, 0));
        for slice in 1..=3 {
            timers.compact(100, NEVER, deadline);
            assert_eq!((checked.take(), timers.is_compacting()), (COMPACTION_SLICE, slice < 3));
            timers.file(KeyHash::fold(100 + slice), slice * MILLISECOND, 0);
        }
        assert_eq!((timers.len(), timers.next_due()), (103, MILLISECOND));
    }
}
