//! The one list of *pending* invalidations: those that failed or were cancelled, and that the node
//! is to repeat. Keys, tags and tables follow the same rules.
//!
//! - A repeat removes every value that can be loaded again, and ends every lease. So nothing that
//!   was loaded from before the invalidation outlasts it, whenever that load ends.
//! - Its `Reach` says which written values it removes too.
//! - Until then, the node does not believe a value that the repeat will remove.
//!
//! Keys are repeated in rounds. Each tag or table is repeated by itself, since a large one may take
//! minutes.
//!
//! A repeat cannot go by a value's age alone:
//!
//! 1. An init reads the old row.
//! 2. The row changes, and its `delete` fails.
//! 3. The init stores the old row, which is now younger than that `delete`.
//!
//! So each stored value says whether it can be loaded again. A repeat removes a written value only
//! if that is older than the failure, and after a failed `set`, not at all. With a loader, every
//! value can be loaded again.
//!
//! A cancelled `set` has no return to wait for. If it has not left yet, it is never sent. Otherwise
//! it may land after another node's `delete`, so its repeat also removes the value with its stamp.
//! There is one exception: a value that replaced a written one stays, since the key would otherwise
//! be left with neither. The server marks the values that did not.

mod under_way;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use tokio::time::Instant;

use crate::store::codec::Envelope;
use crate::store::contract::{Digest, EntryId, Invalidation, Reach, Space, Stored, Target, Token};
pub(crate) use under_way::UnderWay;

/// Past this weight, the repeats that can do so become one for the whole table.
const MOST_MERGEABLE: usize = 100_000;
/// The others remove written values, which a repeat for the whole table would destroy.
const MOST_EXACT: usize = 1_000_000;
/// A repeat weighs 1, and 1 more for each so many bytes of its key or tag.
const BYTES_PER_WEIGHT: usize = 128;
/// Repeats of one kind that are made at once for one table, so that they leave room for calls.
const MOST_UNDER_WAY: usize = 500;

#[derive(Clone, Copy)]
pub(crate) struct Repeat {
    /// From the queue's one sequence, when it was last added. Only what began later does its work.
    pub(crate) number: u64,
    /// Its number when it was first added.
    first_number: u64,
    pub(crate) reach: Reach,
    /// See `Delete::undo`.
    pub(super) undo: Option<Token>,
}

impl Repeat {
    pub(super) fn new(number: u64, reach: Reach, undo: Option<Token>) -> Self {
        Self { number, first_number: number, reach, undo }
    }

    /// One that does the work of this and of a later one.
    fn and(self, other: Self) -> Self {
        Self {
            number: self.number.max(other.number),
            first_number: self.first_number.min(other.first_number),
            reach: self.reach.max(other.reach),
            // The earlier is done: a change is not sent until its key has nothing left to undo.
            undo: other.undo.or(self.undo),
        }
    }

    /// Whether the same reach over the whole table does its work, and removes nothing that could
    /// not be loaded again. Only a table with a loader has repeats that reach `All`.
    fn is_mergeable(self) -> bool {
        self.reach == Reach::All || self.reach == Reach::Reloadable && self.undo.is_none()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TargetKind {
    Key,
    Tag,
    WholeTable,
}

impl TargetKind {
    fn of(target: &Target) -> Self {
        match target {
            Target::Key(_) => Self::Key,
            Target::Tag(..) => Self::Tag,
            Target::WholeTable => Self::WholeTable,
        }
    }
}

fn weight(target: &Target) -> usize {
    match target {
        Target::Key(key) => 1 + key.len() / BYTES_PER_WEIGHT,
        Target::Tag(_, tag) => 1 + tag.len() / BYTES_PER_WEIGHT,
        Target::WholeTable => 0,
    }
}

/// One table's repeats.
#[derive(Default)]
struct TableRepeats {
    space: Arc<Space>,
    /// For each `TargetKind`.
    repeats: [BTreeMap<Target, Repeat>; 3],
    /// For each `TargetKind`, where the last round ended. The next goes on from there, so that
    /// repeats which keep failing hold up no others.
    last_tried: [Option<Target>; 3],
    mergeable_weight: usize,
    exact_weight: usize,
}

impl TableRepeats {
    fn get(&self, target: &Target) -> Option<Repeat> {
        self.repeats[TargetKind::of(target) as usize].get(target).copied()
    }

    /// A stored value has only the digest, and no two tags share one.
    fn get_tag(&self, digest: &Digest) -> Option<Repeat> {
        let mut later =
            self.repeats[TargetKind::Tag as usize].range(Target::Tag(*digest, Arc::default())..);
        let (target, repeat) = later.next()?;
        matches!(target, Target::Tag(found, _) if found == digest).then_some(*repeat)
    }

    fn weight_of(&mut self, repeat: Repeat) -> &mut usize {
        if repeat.is_mergeable() { &mut self.mergeable_weight } else { &mut self.exact_weight }
    }

    /// It searches once, since in overload every refused set comes through here.
    fn insert(&mut self, target: Target, new: Repeat) {
        let weight = weight(&target);
        let mut old = None;
        let slot = self.repeats[TargetKind::of(&target) as usize].entry(target);
        let repeat =
            *slot.and_modify(|repeat| *repeat = old.insert(*repeat).and(new)).or_insert(new);
        if let Some(old) = old {
            *self.weight_of(old) -= weight;
        }
        *self.weight_of(repeat) += weight;
    }

    fn remove(&mut self, target: &Target) -> Option<Repeat> {
        let repeat = self.repeats[TargetKind::of(target) as usize].remove(target)?;
        *self.weight_of(repeat) -= weight(target);
        Some(repeat)
    }

    /// Replaces the mergeable repeats with one for the whole table.
    fn merge(&mut self) {
        let mut whole =
            Repeat { first_number: u64::MAX, ..Repeat::new(0, Reach::Reloadable, None) };
        for repeats in &mut self.repeats {
            repeats.retain(|_, repeat| {
                if repeat.is_mergeable() {
                    whole = whole.and(Repeat { undo: None, ..*repeat });
                }
                !repeat.is_mergeable()
            });
        }
        self.mergeable_weight = 0;
        self.insert(Target::WholeTable, whole);
    }

    fn next_round(
        &mut self,
        kind: TargetKind,
        most: usize,
        may_go: impl Fn(&Target) -> bool,
    ) -> Vec<(Target, Repeat)> {
        let repeats = &self.repeats[kind as usize];
        let last = self.last_tried[kind as usize].take();
        let later = repeats.range((last.as_ref().map_or(Unbounded, Excluded), Unbounded));
        let earlier = last.iter().flat_map(|last| repeats.range(..=last));
        let round = later.chain(earlier).filter(|(target, _)| may_go(target));
        let round = round.take(most).map(|(target, repeat)| (target.clone(), *repeat));
        let round = Vec::from_iter(round);
        self.last_tried[kind as usize] = round.last().map(|(target, _)| target.clone()).or(last);
        round
    }
}

#[derive(Default)]
pub(super) struct Pending {
    /// By their tables' names. None is empty. The empty name is for every table.
    tables: HashMap<Arc<str>, TableRepeats>,
    /// The tables with an invalidation that will never be delivered in full.
    pub(super) undelivered: BTreeSet<Arc<str>>,
}

impl Pending {
    pub(super) fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    pub(super) fn tables(&self) -> impl Iterator<Item = Arc<str>> {
        self.tables.keys().cloned()
    }

    pub(super) fn has_any_from_before(&self, number: u64) -> bool {
        let lists = self.tables.values().flat_map(|list| &list.repeats);
        lists.flat_map(BTreeMap::values).any(|repeat| repeat.first_number < number)
    }

    /// Says what kind of repeat will do its work.
    pub(super) fn add(
        &mut self,
        Invalidation { space, target }: Invalidation,
        repeat: Repeat,
    ) -> TargetKind {
        let list = self.tables.entry(space.table.clone()).or_default();
        list.space = space;
        let table = list.space.table.clone();
        let is_refused = !repeat.is_mergeable()
            && list.exact_weight + weight(&target) > MOST_EXACT
            && list.get(&target).is_none_or(Repeat::is_mergeable);
        if is_refused {
            if self.undelivered.insert(table.clone()) {
                tracing::error!(
                    table = &*table,
                    "over {MOST_EXACT} invalidations are pending; later ones spare written values"
                );
            }
            list.insert(
                Target::WholeTable,
                Repeat { reach: Reach::Reloadable, undo: None, ..repeat },
            );
            return TargetKind::WholeTable;
        }
        let kind = TargetKind::of(&target);
        list.insert(target, repeat);
        if list.mergeable_weight <= MOST_MERGEABLE {
            return kind;
        }
        tracing::warn!(
            table = &*table,
            "over {MOST_MERGEABLE} invalidations are pending; every loaded value will go"
        );
        list.merge();
        TargetKind::WholeTable
    }

    /// Something that `began` at that number has done the work of this invalidation.
    pub(super) fn remove(&mut self, invalidation: &Invalidation, began: u64) -> Option<Repeat> {
        let Invalidation { space, target } = invalidation;
        let list = self.tables.get_mut(&space.table)?;
        list.get(target).filter(|repeat| repeat.number <= began)?;
        let repeat = list.remove(target);
        if list.repeats.iter().all(BTreeMap::is_empty) {
            self.tables.remove(&space.table);
        }
        repeat
    }

    /// As many of each table's repeats as have room beside those under way.
    pub(super) fn next_round(
        &mut self,
        kind: TargetKind,
        under_way: &UnderWay,
        may_go: impl Fn(&Arc<Space>, &Target) -> bool,
    ) -> Vec<(Invalidation, Repeat)> {
        let mut round = Vec::new();
        for list in self.tables.values_mut() {
            let space = list.space.clone();
            let room = MOST_UNDER_WAY - under_way.count(&space);
            let is_free =
                |target: &_| !under_way.contains(&space, target) && may_go(&space, target);
            for (target, repeat) in list.next_round(kind, room, is_free) {
                round.push((Invalidation { space: space.clone(), target }, repeat));
            }
        }
        round
    }

    /// One repeat that does for this entry all that is pending for its key, its table and these
    /// tags.
    pub(super) fn reaching(&self, entry: &EntryId, digests: &[Digest]) -> Option<Repeat> {
        let lists = [&*entry.space.table, ""].into_iter().filter_map(|name| self.tables.get(name));
        let repeats = lists.flat_map(|list| {
            let untagged = [Target::Key(entry.key.clone()), Target::WholeTable];
            let tagged = digests.iter().map(|digest| list.get_tag(digest));
            untagged.map(|target| list.get(&target)).into_iter().chain(tagged)
        });
        repeats.flatten().reduce(Repeat::and)
    }

    /// Whether a repeat will remove what a read that was `sent` then has found.
    pub(super) fn will_remove(&self, entry: &EntryId, stored: &Stored, sent: Instant) -> bool {
        let Envelope { digests, is_reloadable } = Envelope::of(&stored.bytes);
        let repeat = self.reaching(entry, digests);
        repeat.is_some_and(|repeat| repeat.reach.removes(is_reloadable, stored.age, sent))
    }
}

#[cfg(test)]
mod tests;
