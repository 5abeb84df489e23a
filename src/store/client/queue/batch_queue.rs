//! Waiting calls that can share a batch, and how many of them make a round trip.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::RandomState;
use tokio::time::Instant;

use super::op::{Class, Op};
use crate::store::contract::{Batch, Kind, Outgoing};

/// A call costs its bytes, and this for the server's work. So a batch has at most 1,024 calls.
const COST_PER_CALL: usize = 1 << 10;
/// What a batch may cost moves between these, so that it takes under half of the timeout.
const LEAST_LIMIT: usize = 32 << 10;
const MOST_LIMIT: usize = 1 << 20;

/// The calls of one round trip, which are of one kind.
pub(crate) struct RoundTrip {
    /// Where they were taken from, in the `Schedule`.
    pub(super) source: usize,
    pub(super) kind: Kind,
    pub(super) ops: Vec<Op>,
    /// The limit on its cost, if that kept more calls out.
    pub(super) filled: Option<usize>,
    pub(super) taken: Instant,
    /// Names it among those in flight.
    pub(super) number: u64,
}

impl RoundTrip {
    pub(crate) fn len(&self) -> usize {
        self.ops.len()
    }

    pub(crate) fn outgoing(&self, deadline: Instant) -> Outgoing<'_> {
        let requests = self.ops.iter().map(|op| &op.request);
        let is_large = self.ops.first().is_some_and(|op| op.request.is_large());
        Outgoing { batch: Batch::of(self.kind, requests), deadline, is_large }
    }
}

pub(super) struct BatchQueue {
    pub(super) class: Class,
    pub(super) in_flight: usize,
    /// Each table's calls, oldest first. None is empty.
    calls: HashMap<Arc<str>, VecDeque<Op>, RandomState>,
    /// The keys of `calls`, in the order in which they are served.
    rotation: VecDeque<Arc<str>>,
    limit: usize,
    favours_newest: bool,
}

impl BatchQueue {
    pub(super) fn new(class: Class) -> Self {
        Self {
            class,
            in_flight: 0,
            calls: HashMap::default(),
            rotation: VecDeque::new(),
            limit: MOST_LIMIT / 8,
            favours_newest: false,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rotation.is_empty()
    }

    pub(super) fn push(&mut self, op: Op) {
        let table = &op.request.space().table;
        let calls = self.calls.entry(table.clone()).or_insert_with(|| {
            self.rotation.push_back(table.clone());
            VecDeque::new()
        });
        calls.push_back(op);
    }

    /// The calls for a round trip, and the limit if it kept more out.
    ///
    /// Once a table's calls are a timeout behind, every other batch takes its newest. So service is
    /// prompt again as soon as a spike ends, and the old calls still move.
    pub(super) fn take(&mut self, now: Instant, timeout: Duration) -> (Vec<Op>, Option<usize>) {
        let limit = if self.class == Class::Page { 0 } else { self.limit };
        let mut batch = Vec::new();
        let mut cost = 0;
        self.favours_newest = !self.favours_newest;
        while let Some(table) = self.rotation.front()
            && let Some(calls) = self.calls.get_mut(table)
        {
            let is_behind = calls.front().is_some_and(|oldest| now - oldest.since > timeout);
            let next = if is_behind && self.favours_newest { calls.len() - 1 } else { 0 };
            cost += COST_PER_CALL + calls[next].request.bytes();
            if cost > limit && !batch.is_empty() {
                return (batch, Some(limit));
            }
            batch.extend(calls.remove(next));
            if calls.is_empty() {
                self.calls.remove(table);
                self.rotation.pop_front();
            } else {
                self.rotation.rotate_left(1);
            }
        }
        (batch, None)
    }

    /// Round trips queue behind each other on the network, so a quick one only argues for a step up
    /// from the limit that it had, and only while calls wait for a runner.
    pub(super) fn adapt(&mut self, took: Duration, timeout: Duration, filled: Option<usize>) {
        if took > timeout / 2 {
            self.limit = LEAST_LIMIT.max(self.limit / 2);
        } else if took < timeout / 4 && filled == Some(self.limit) && !self.is_empty() {
            self.limit = MOST_LIMIT.min(self.limit + self.limit / 4);
        }
    }

    /// Takes out the calls that are `due`.
    pub(super) fn remove(&mut self, due: &impl Fn(&Op) -> bool) -> Vec<Op> {
        let removed = self.calls.values_mut().flat_map(|calls| Op::remove(calls, due)).collect();
        self.calls.retain(|_, calls| !calls.is_empty());
        self.rotation.retain(|table| self.calls.contains_key(table));
        removed
    }
}
