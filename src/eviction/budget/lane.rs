//! One lane of a budget: a policy under its own lock, and the decisions that it makes.

use crossbeam_utils::CachePadded;
use smallvec::SmallVec;

use super::reservation::Reservation;
use crate::eviction::cells::Cells;
use crate::eviction::policy::Policy;
use crate::eviction::queues::Ticket;
use crate::eviction::uses::Uses;
use crate::hash::KeyHash;
use crate::sync::{AtomicU32, AtomicUsize, Mutex};

/// What the policy has decided about an entry, for the caller to carry out.
#[derive(Clone, Copy)]
pub(crate) struct Decision {
    pub(crate) hash: KeyHash,
    pub(crate) reservation: Reservation,
    /// It must leave the table. Otherwise its full count was reset, and its hits count again.
    pub(crate) is_victim: bool,
}

impl Decision {
    pub(super) fn new(lane: usize, ticket: Ticket, is_victim: bool) -> Self {
        Self { hash: ticket.hash, reservation: Reservation::new(lane, ticket.index()), is_victim }
    }
}

pub(crate) type Decisions = SmallVec<[Decision; 2]>;

#[derive(Default)]
pub(super) struct Lane {
    pub(super) uses: Uses,
    /// The policy's weights, for an overwrite to read without the lock. One that is too large is 0.
    pub(super) weights: Cells<AtomicU32>,
    pub(super) state: CachePadded<Mutex<LaneState>>,
    /// Its size at its last review, for the other lanes to read.
    pub(super) len: CachePadded<AtomicUsize>,
}

impl Lane {
    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>() + self.uses.bytes() + self.weights.bytes()
    }
}

#[derive(Default)]
pub(super) struct LaneState {
    pub(super) policy: Policy,
    pub(super) arrivals_to_review: u8,
    /// A lane that holds more than its share, and gives this one its victims.
    pub(super) donor: Option<usize>,
    /// Its bytes, as a budget in bytes last heard of them.
    pub(super) reported_spare: usize,
}

impl LaneState {
    #[inline]
    pub(super) fn decide_recounted(&mut self, lane: usize, decisions: &mut Decisions) {
        while let Some(ticket) = self.policy.recounted.pop() {
            decisions.push(Decision::new(lane, ticket, false));
        }
    }
}
