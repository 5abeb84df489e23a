//! When a node looks for members whose entries the server has evicted, and in which sets.
//!
//! Redis tells nobody of an eviction. So a node looks at a few members for each one that it lists,
//! and at more while it finds many dead. With three looks for each, a third of an index is dead.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::store::contract::Cursor;

/// The looks for each new member while many are dead, and the members for each look otherwise.
const LOOKS_PER_MEMBER: usize = 3;
const MEMBERS_PER_LOOK: usize = 32;
/// The looks of one round.
const FEWEST_LOOKS: usize = 32;
const MOST_LOOKS: usize = 8_192;
/// The rounds that still look at many, after the last that found many dead.
const EAGER_ROUNDS: usize = 32;
/// And those after a slow round that found a few.
const CHECKING_ROUNDS: usize = 3;
/// A round looks into this many sets that were just written, and as many others.
pub(super) const MOST_SETS: usize = 16;
const MOST_CURSORS: usize = 1_024;

#[derive(Default)]
pub(super) struct Pruner {
    /// The members that have been listed since the last round.
    listed: AtomicUsize,
    eager_rounds: AtomicUsize,
    /// One round runs at a time.
    pub(super) search: tokio::sync::Mutex<Search>,
}

#[derive(Default)]
pub(super) struct Search {
    /// How far the scan for sets has come. It finds those that nobody writes any more.
    pub(super) cursor: Cursor,
    /// The sets from that scan that are still to be looked into.
    pub(super) found: Vec<Vec<u8>>,
    /// How far the looks into large sets have come.
    set_cursors: HashMap<Vec<u8>, u64>,
}

impl Search {
    pub(super) fn cursor_of(&mut self, set: &[u8]) -> u64 {
        self.set_cursors.remove(set).unwrap_or(0)
    }

    pub(super) fn note_cursor(&mut self, set: Vec<u8>, cursor: u64) {
        if self.set_cursors.len() == MOST_CURSORS {
            self.set_cursors.clear();
        }
        self.set_cursors.insert(set, cursor);
    }
}

impl Pruner {
    /// Counts new members, and says whether a round is due.
    pub(super) fn note_members(&self, count: usize) -> bool {
        count > 0 && self.looks_for(self.listed.fetch_add(count, Relaxed) + count) >= FEWEST_LOOKS
    }

    /// How many looks this round has. `None` if another has just taken them.
    pub(super) fn begin_round(&self) -> Option<usize> {
        let looks = self.looks_for(self.listed.load(Relaxed));
        if looks < FEWEST_LOOKS {
            return None;
        }
        self.listed.store(0, Relaxed);
        Some(looks.min(MOST_LOOKS))
    }

    pub(super) fn end_round(&self, found_any_dead: bool, found_many_dead: bool) {
        let left = match self.eager_rounds.load(Relaxed) {
            _ if found_many_dead => EAGER_ROUNDS,
            // The server may have just filled up, and the next slow round would come too late.
            0 if found_any_dead => CHECKING_ROUNDS,
            left => left.saturating_sub(1),
        };
        self.eager_rounds.store(left, Relaxed);
    }

    fn looks_for(&self, members: usize) -> usize {
        match self.eager_rounds.load(Relaxed) {
            0 => members / MEMBERS_PER_LOOK,
            _ => members * LOOKS_PER_MEMBER,
        }
    }
}
