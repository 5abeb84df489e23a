//! The policy's FIFO queues, with removal from the middle.
//!
//! An entry has an index for as long as it has a ticket in a queue. Removal marks the index, and
//! the ticket is dropped when it reaches the front or when such tickets grow too many.

use std::collections::VecDeque;

use crate::hash::KeyHash;

pub(super) const INDEX_BITS: u32 = 26;
const INDEX_MASK: u32 = (1 << INDEX_BITS) - 1;
/// The top index is kept to mean that an entry has none.
const MAX_INDEXES: usize = INDEX_MASK as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Area {
    /// The first part of probation, where hits do not count yet.
    Fresh,
    /// The rest of probation.
    Small,
    Main,
    /// Values past their deadline, kept in case a load fails. They go first.
    Spent,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    In(Area),
    /// Chosen as a victim, and still in the table.
    Leaving,
    Gone,
}

/// An entry's place in a queue: its hash, and its index below five bits of state.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    pub(super) hash: KeyHash,
    bits: u32,
}

impl Ticket {
    const CREDIT_SHIFT: u32 = 30;
    /// It was hit while in main.
    pub(super) const USED: u32 = 1 << 27;
    /// It had been evicted lately when it came back.
    pub(super) const RETURNED: u32 = 1 << 28;
    /// It arrived before there was a sketch to count its arrival.
    pub(super) const UNCOUNTED: u32 = 1 << 29;

    pub(super) fn index(self) -> u32 {
        self.bits & INDEX_MASK
    }

    pub(super) fn has(self, flag: u32) -> bool {
        self.bits & flag != 0
    }

    pub(super) fn with(self, flag: u32, on: bool) -> Self {
        Self { bits: if on { self.bits | flag } else { self.bits & !flag }, ..self }
    }

    /// How many more trips through main it survives without a hit.
    pub(super) fn credit(self) -> u8 {
        (self.bits >> Self::CREDIT_SHIFT) as u8
    }

    pub(super) fn with_credit(self, credit: u8) -> Self {
        let rest = self.bits & ((1 << Self::CREDIT_SHIFT) - 1);
        Self { bits: rest | u32::from(credit) << Self::CREDIT_SHIFT, ..self }
    }
}

#[derive(Default)]
pub(super) struct Queues {
    queues: [VecDeque<Ticket>; 4],
    live: [usize; 4],
    /// Each area's weight beyond 1 an entry. Tables that count entries never write to it.
    extra_weight: [u64; 4],
    gone_tickets: usize,
    places: Vec<Place>,
    /// Empty while every weight is 1.
    weights: Vec<u64>,
    free: Vec<u32>,
}

impl Queues {
    pub(super) fn count(&self, area: Area) -> usize {
        self.live[area as usize]
    }

    pub(super) fn len(&self) -> usize {
        self.live.iter().sum()
    }

    pub(super) fn bytes(&self) -> usize {
        self.queues.iter().map(VecDeque::capacity).sum::<usize>() * size_of::<Ticket>()
            + self.places.capacity() * size_of::<Place>()
            + self.weights.capacity() * size_of::<u64>()
            + self.free.capacity() * size_of::<u32>()
    }

    /// The weight that is on probation, and the weight that is in main.
    pub(super) fn area_weights(&self) -> (u64, u64) {
        let [fresh, small, main] =
            [0, 1, 2].map(|area| self.live[area] as u64 + self.extra_weight[area]);
        (fresh + small, main)
    }

    pub(super) fn weight(&self, index: u32) -> u64 {
        self.weights.get(index as usize).copied().unwrap_or(1)
    }

    /// A ticket that the caller must `push`. `None` when every index is taken.
    #[inline]
    pub(super) fn issue(&mut self, hash: KeyHash, weight: u64) -> Option<Ticket> {
        if self.free.is_empty() && self.places.len() < MAX_INDEXES {
            self.free.push(self.places.len() as u32);
            self.places.push(Place::Gone);
        }
        let index = self.free.pop()?;
        if weight != 1 && self.weights.len() <= index as usize {
            if self.weights.len() == self.weights.capacity() {
                self.weights.reserve_exact(self.weights.len() / 4 + 8);
            }
            self.weights.resize(index as usize + 1, 1);
        }
        if let Some(stored) = self.weights.get_mut(index as usize) {
            *stored = weight;
        }
        Some(Ticket { hash, bits: index })
    }

    #[inline]
    pub(super) fn push(&mut self, area: Area, ticket: Ticket) {
        self.places[ticket.index() as usize] = Place::In(area);
        self.live[area as usize] += 1;
        if let Some(weight) = self.weights.get(ticket.index() as usize) {
            self.extra_weight[area as usize] += weight - 1;
        }
        let queue = &mut self.queues[area as usize];
        if queue.len() == queue.capacity() {
            queue.reserve_exact(queue.len() / 4 + 8);
        }
        queue.push_back(ticket);
    }

    #[inline]
    pub(super) fn front(&mut self, area: Area) -> Option<Ticket> {
        let queue = &mut self.queues[area as usize];
        loop {
            let ticket = *queue.front()?;
            if self.gone_tickets == 0 || self.places[ticket.index() as usize] != Place::Gone {
                return Some(ticket);
            }
            queue.pop_front();
            self.gone_tickets -= 1;
            self.free.push(ticket.index());
        }
    }

    /// The entry counts as leaving unless its ticket is pushed again.
    #[inline(always)]
    pub(super) fn pop(&mut self, area: Area) -> Option<Ticket> {
        let ticket = self.front(area)?;
        self.queues[area as usize].pop_front();
        self.leave(area, ticket.index());
        self.places[ticket.index() as usize] = Place::Leaving;
        Some(ticket)
    }

    /// Gives the area that the entry was in, or `None` if it was already leaving.
    #[inline]
    pub(super) fn remove(&mut self, index: u32) -> Option<Area> {
        let place = std::mem::replace(&mut self.places[index as usize], Place::Gone);
        let area = if let Place::In(area) = place {
            self.leave(area, index);
            self.gone_tickets += 1;
            Some(area)
        } else {
            self.free.push(index);
            None
        };
        let len = self.len();
        // The second term pays for the scan of `places` that a compaction makes.
        let slack = (len + 32).max(self.places.len() / 32);
        let is_unused = self.gone_tickets + self.free.len() == self.places.len();
        if self.gone_tickets > slack || is_unused && self.places.len() > 64 {
            self.compact();
        }
        area
    }

    fn leave(&mut self, area: Area, index: u32) {
        self.live[area as usize] -= 1;
        if let Some(weight) = self.weights.get(index as usize) {
            self.extra_weight[area as usize] -= weight - 1;
        }
    }

    #[cold]
    fn compact(&mut self) {
        for queue in &mut self.queues {
            queue.retain(|ticket| self.places[ticket.index() as usize] != Place::Gone);
            queue.shrink_to(queue.len() * 2);
        }
        self.gone_tickets = 0;
        let in_use =
            self.places.iter().rposition(|place| *place != Place::Gone).map_or(0, |last| last + 1);
        self.places.truncate(in_use);
        self.places.shrink_to(in_use * 2);
        self.weights.truncate(in_use);
        self.weights.shrink_to(in_use * 2);
        // The lowest are reused first, so that the top of the range empties.
        let gone = (0..in_use as u32).filter(|index| self.places[*index as usize] == Place::Gone);
        self.free = gone.rev().collect();
    }

    /// The index, hash and weight of every entry, with the counts checked against the queues.
    #[cfg(test)]
    pub(super) fn audit(&self) -> Vec<(u32, KeyHash, u64)> {
        let mut entries = Vec::new();
        for area in [Area::Fresh, Area::Small, Area::Main, Area::Spent] {
            let queue = self.queues[area as usize].iter();
            let live =
                queue.filter(|ticket| self.places[ticket.index() as usize] == Place::In(area));
            let before = entries.len();
            entries.extend(
                live.map(|ticket| (ticket.index(), ticket.hash, self.weight(ticket.index()))),
            );
            assert_eq!(entries.len() - before, self.count(area));
            let weight = entries[before..].iter().map(|entry| entry.2 - 1).sum::<u64>();
            assert_eq!(weight, self.extra_weight[area as usize]);
        }
        let tickets: usize = self.queues.iter().map(VecDeque::len).sum();
        assert_eq!(tickets, entries.len() + self.gone_tickets);
        assert_eq!(tickets + self.free.len(), self.places.len(), "an index leaked");
        entries
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tickets_fields_do_not_overlap() {
        let flags = [Ticket::USED, Ticket::RETURNED, Ticket::UNCOUNTED];
        let blank = Ticket { hash: KeyHash::fold(0), bits: INDEX_MASK };
        for (flag, credit) in flags.into_iter().zip(1..) {
            let ticket = blank.with(flag, true).with(flag, true).with_credit(3).with_credit(credit);
            assert_eq!((ticket.index(), ticket.credit()), (INDEX_MASK, credit));
            assert_eq!(flags.map(|other| ticket.has(other)), flags.map(|other| other == flag));
            assert_eq!(ticket.with(flag, false).with(flag, false).with_credit(0).bits, blank.bits);
        }
    }

    #[test]
    fn removals_from_the_middle_keep_the_order_and_give_memory_back() {
        let (mut queues, mut rng) = (Queues::default(), fastrand::Rng::with_seed(1));
        let mut expected = VecDeque::new();
        for key in 0..20_000 {
            let ticket = queues.issue(KeyHash::fold(key), key % 3 + 1).unwrap();
            queues.push(Area::Main, ticket);
            expected.push_back((ticket.index(), ticket.hash, key % 3 + 1));
            if expected.len() > 200 {
                let (index, ..) = expected.remove(rng.usize(1..expected.len())).unwrap();
                assert_eq!(queues.remove(index), Some(Area::Main));
            }
            assert!(queues.places.len() < 500);
        }
        assert_eq!(expected, queues.audit());
        while let Some(ticket) = queues.pop(Area::Main) {
            assert_eq!(ticket.hash, expected.pop_front().unwrap().1);
            assert_eq!(queues.remove(ticket.index()), None);
        }
        assert_eq!((expected.len(), queues.places.capacity()), (0, 0));
    }
}
