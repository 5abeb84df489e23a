//! The reservation of an entry that has become a stale value.

use super::{Budget, Reservation};
use crate::eviction::queues::Area;
use crate::hash::KeyHash;

impl Budget {
    /// Puts an entry first in line to leave, with `extra` weight, for which the caller sheds.
    /// `None` if it has been chosen already.
    pub(crate) fn demote(
        &self,
        reservation: Reservation,
        hash: KeyHash,
        extra: u64,
    ) -> Option<Reservation> {
        let (lane, weight) = if reservation.is_pinned() {
            let weight = self.change_bounds(|bounds| bounds.unpin(reservation));
            self.reserve(weight).then_some((0, weight))?
        } else if let Some((lane, index)) = reservation.parts() {
            let (weight, _) = self.lock(lane).policy.unlink(index);
            (weight != 0).then_some((lane, weight))?
        } else {
            return Some(reservation);
        };
        if extra != 0 {
            self.withhold_spare(extra);
            self.weight.overdraw(extra);
        }
        self.link_as_spent(lane, hash, weight.saturating_add(extra))
    }

    /// Reserves one entry's share if that needs no victim.
    fn reserve(&self, weight: u64) -> bool {
        if !self.weight.reserve(weight) {
            return false;
        }
        let fits = self.entries.iter().all(|quota| quota.reserve(1));
        if !fits {
            self.weight.free(weight);
        }
        fits
    }

    fn link_as_spent(&self, lane: usize, hash: KeyHash, weight: u64) -> Option<Reservation> {
        let queues = &mut self.lock(lane).policy.queues;
        let Some(ticket) = queues.issue(hash, weight) else {
            self.free(weight);
            return None;
        };
        queues.push(Area::Spent, ticket);
        Some(self.new_reservation(lane, ticket.index(), weight))
    }
}
