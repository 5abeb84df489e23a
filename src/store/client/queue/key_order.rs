//! Keeps each key's changes in order.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use foldhash::fast::RandomState;

use super::op::Op;
use crate::store::contract::EntryId;

/// The room that stays after a spike.
const KEPT_CAPACITY: usize = 4_096;

/// Each entry that has a change lined up or in flight, with those that wait for it.
#[derive(Default)]
pub(super) struct KeyOrder(HashMap<EntryId, VecDeque<Op>, RandomState>);

impl KeyOrder {
    pub(super) fn is_changing(&self, entry: &EntryId) -> bool {
        self.0.contains_key(entry)
    }

    /// Gives the op back if it is to go now. A change waits here for its key's earlier ones.
    pub(super) fn enter(&mut self, op: Op) -> Option<Op> {
        let Some(entry) = op.changed_entry() else { return Some(op) };
        match self.0.entry(entry.clone()) {
            Entry::Occupied(waiting) => {
                let waiting = waiting.into_mut();
                let unmerged = match waiting.back_mut() {
                    Some(last) => last.merge(op),
                    None => Some(op),
                };
                waiting.extend(unmerged);
                None
            }
            Entry::Vacant(waiting) => {
                waiting.insert(VecDeque::new());
                Some(op)
            }
        }
    }

    /// For a change that was to go now, and lets another go first.
    pub(super) fn put_back(&mut self, entry: &EntryId, op: Op) {
        self.0.entry(entry.clone()).or_default().push_front(op);
    }

    /// The key's change has ended. Gives the one that is to go now.
    pub(super) fn next(&mut self, entry: &EntryId) -> Option<Op> {
        let (entry, mut waiting) = self.0.remove_entry(entry)?;
        let next = waiting.pop_front();
        if next.is_some() {
            self.0.insert(entry, waiting);
        } else if self.0.is_empty() {
            self.0.shrink_to(KEPT_CAPACITY);
        }
        next
    }

    /// Takes out the waiting changes that are `due`.
    pub(super) fn remove(&mut self, due: &impl Fn(&Op) -> bool) -> Vec<Op> {
        self.0.values_mut().flat_map(|waiting| Op::remove(waiting, due)).collect()
    }

    /// The names of the tables that have changes under way, with repeats.
    pub(super) fn tables(&self) -> impl Iterator<Item = Arc<str>> {
        self.0.keys().map(|entry| entry.space.table.clone())
    }
}
