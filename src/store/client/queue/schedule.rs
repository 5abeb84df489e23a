//! Chooses which calls make the next round trip.

use std::time::Duration;

use tokio::time::Instant;

use super::batch_queue::{BatchQueue, RoundTrip};
use super::op::{Class, Op};
use crate::store::contract::{Kind, Priority, Width};

/// Each kind has a queue for tables with tags or reports, and one for the rest. After those comes
/// one for requests of any kind that are too large to share a round trip.
const LARGE: usize = 2 * Kind::ALL.len();

pub(super) struct Schedule {
    timeout: Duration,
    width: Width,
    queues: Vec<BatchQueue>,
    /// For each `Priority`, the queue to try first.
    next: [usize; 2],
}

fn priority_of(queue: &BatchQueue) -> Priority {
    if queue.class == Class::Urgent { Priority::Urgent } else { Priority::Normal }
}

impl Schedule {
    pub(super) fn new(timeout: Duration, width: Width) -> Self {
        let classes = Kind::ALL.iter().flat_map(|kind| [Class::of(*kind); 2]).chain([Class::Page]);
        Self { timeout, width, queues: classes.map(BatchQueue::new).collect(), next: [0; 2] }
    }

    /// Says which runners can take it.
    pub(super) fn push(&mut self, op: Op) -> Priority {
        let request = &op.request;
        let usual = 2 * request.kind() as usize + usize::from(request.space().is_indexed());
        let queue = &mut self.queues[if request.is_large() { LARGE } else { usual }];
        queue.push(op);
        priority_of(queue)
    }

    fn may_go(&self, source: usize, priority: Priority) -> bool {
        let queue = &self.queues[source];
        if queue.is_empty() || priority_of(queue) != priority {
            return false;
        }
        if source == LARGE {
            return queue.in_flight == 0;
        }
        let changes = self.queues.iter().filter(|queue| queue.class == Class::Change);
        queue.class != Class::Change
            || changes.map(|queue| queue.in_flight).sum::<usize>() < self.width.changes
    }

    fn choose(&self, priority: Priority) -> Option<usize> {
        let next = self.next[priority as usize];
        (next..self.queues.len()).chain(0..next).find(|source| self.may_go(*source, priority))
    }

    pub(super) fn has_work(&self, priority: Priority) -> bool {
        self.choose(priority).is_some()
    }

    pub(super) fn has_any_in_flight(&self) -> bool {
        self.queues.iter().any(|queue| queue.in_flight > 0)
    }

    /// `finish` must follow.
    pub(super) fn take(
        &mut self,
        priority: Priority,
        now: Instant,
        number: u64,
    ) -> Option<RoundTrip> {
        let source = self.choose(priority)?;
        self.next[priority as usize] = source + 1;
        let (ops, filled) = self.queues[source].take(now, self.timeout);
        let kind = ops.first()?.request.kind();
        self.queues[source].in_flight += 1;
        Some(RoundTrip { source, kind, ops, filled, taken: now, number })
    }

    pub(super) fn finish(&mut self, round_trip: &RoundTrip, now: Instant) {
        let queue = &mut self.queues[round_trip.source];
        queue.in_flight -= 1;
        queue.adapt(now - round_trip.taken, self.timeout, round_trip.filled);
    }

    /// Takes out the waiting calls that are `due`.
    pub(super) fn remove(&mut self, due: &impl Fn(&Op) -> bool) -> Vec<Op> {
        self.queues.iter_mut().flat_map(|queue| queue.remove(due)).collect()
    }
}
