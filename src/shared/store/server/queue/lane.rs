//! The waiting calls of one kind, and how many of them make a round trip.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::RandomState;
use tokio::time::Instant;

use super::op::Op;
use crate::shared::store::request::{Action, Request, Swap};
use crate::shared::store::server::Line;

/// A call costs its bytes, and this for the server's work. So a trip has at most 1,024 calls.
const COST_PER_CALL: usize = 1 << 10;
/// What a trip may cost moves between these, so that it takes under half of the timeout.
const LEAST_LIMIT: usize = 32 << 10;
const MOST_LIMIT: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Read,
    Fill,
    Set,
    Add,
    /// Swaps that expect no value.
    Create,
    Swap,
    Increment,
    Expire,
    Delete,
    Purge,
    Announce,
    /// Claims, and steps of clears and lists. Each goes alone.
    Page,
    /// Calls that are too large to share a trip. One is in flight at a time.
    Large,
    Hold,
    Settle,
}

impl Kind {
    pub(super) const ALL: [Self; 15] = {
        use Kind::*;
        [
            Read, Fill, Set, Add, Create, Swap, Increment, Expire, Delete, Purge, Announce, Page,
            Large, Hold, Settle,
        ]
    };

    pub(super) fn of(request: &Request) -> Self {
        match request.action {
            _ if request.is_large() => Self::Large,
            Action::Read(_) => Self::Read,
            Action::Fill(_) => Self::Fill,
            Action::Hold { .. } => Self::Hold,
            Action::Set(_) => Self::Set,
            Action::Add(_) => Self::Add,
            Action::Swap(Swap { over: None, .. }) => Self::Create,
            Action::Swap(_) => Self::Swap,
            Action::Increment(_) => Self::Increment,
            Action::Expire(_) => Self::Expire,
            Action::Delete(_) => Self::Delete,
            Action::Purge { .. } => Self::Purge,
            Action::Announce => Self::Announce,
            Action::Clear { .. } | Action::List { .. } | Action::Claim { .. } => Self::Page,
            Action::Settle { .. } => Self::Settle,
        }
    }

    pub(super) fn line(self) -> Line {
        if matches!(self, Self::Hold | Self::Settle) { Line::Urgent } else { Line::Calls }
    }

    pub(super) fn is_change(self) -> bool {
        use Kind::*;
        matches!(self, Set | Add | Create | Swap | Increment | Expire | Delete)
    }
}

pub(super) struct Lane {
    pub(super) kind: Kind,
    pub(super) in_flight: usize,
    /// Each table's calls, oldest first. None is empty.
    calls: HashMap<Arc<str>, VecDeque<Op>, RandomState>,
    /// The keys of `calls`, in the order of their turns.
    turns: VecDeque<Arc<str>>,
    limit: usize,
    favours_newest: bool,
}

impl Lane {
    pub(super) fn new(kind: Kind) -> Self {
        let (in_flight, calls, turns, favours_newest) = Default::default();
        Self { kind, in_flight, calls, turns, limit: MOST_LIMIT / 8, favours_newest }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    pub(super) fn push(&mut self, op: Op) {
        let path = &op.request.space.path;
        let calls = self.calls.entry(path.clone()).or_insert_with(|| {
            self.turns.push_back(path.clone());
            VecDeque::new()
        });
        calls.push_back(op);
    }

    /// The calls for a trip, and the limit if it kept more out. The lane is not empty.
    ///
    /// Once a table's calls are a timeout behind, every other trip takes its newest. So service is
    /// prompt again as soon as a spike ends, and the old calls still move.
    pub(super) fn take(&mut self, now: Instant, timeout: Duration) -> (Vec<Op>, Option<usize>) {
        let (mut trip, mut cost) = (Vec::new(), 0);
        let limit = if self.kind == Kind::Page { 0 } else { self.limit };
        self.in_flight += 1;
        self.favours_newest ^= true;
        while let Some(calls) = self.turns.front().and_then(|path| self.calls.get_mut(path)) {
            let is_behind = calls.front().is_some_and(|oldest| now - oldest.since > timeout);
            let next = if is_behind && self.favours_newest { calls.len() - 1 } else { 0 };
            cost += COST_PER_CALL + calls[next].request.bytes();
            if cost > limit && !trip.is_empty() {
                return (trip, Some(limit));
            }
            trip.extend(calls.remove(next));
            if calls.is_empty() {
                self.turns.pop_front().map(|path| self.calls.remove(&path));
            } else {
                self.turns.rotate_left(1);
            }
        }
        (trip, None)
    }

    /// Trips queue behind each other on the network, so a quick one only argues for a step up
    /// from the limit that it had, and only while calls wait for a runner.
    pub(super) fn finished(&mut self, took: Duration, timeout: Duration, filled: Option<usize>) {
        self.in_flight -= 1;
        if took > timeout / 2 {
            self.limit = LEAST_LIMIT.max(self.limit / 2);
        } else if took < timeout / 4 && filled == Some(self.limit) && !self.is_empty() {
            self.limit = MOST_LIMIT.min(self.limit + self.limit / 4);
        }
    }

    pub(super) fn remove(&mut self, due: &impl Fn(&Op) -> bool) -> Vec<Op> {
        let removed = self.calls.values_mut().flat_map(|calls| Op::remove(calls, due)).collect();
        self.calls.retain(|_, calls| !calls.is_empty());
        self.turns.retain(|path| self.calls.contains_key(path));
        removed
    }
}
