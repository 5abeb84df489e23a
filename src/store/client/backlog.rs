//! A bounded list of announcements, in the order of their making.
//!
//! The order matters when one value is made from another: a node that dropped the derived value
//! first could make it again from the old one. So an announcement that is made again keeps its
//! first place and takes the last one too, and only the places in between merge.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use crate::engine::LinkScope;
use crate::store::announcement::{Announcement, LinkId};

/// An announcement weighs 1, and 1 more for each so many bytes of its key or tag.
const BYTES_PER_WEIGHT: usize = 128;
/// Past this many, further tables are told apart only by name. So tables that are built and
/// dropped again and again add nothing.
const MOST_TABLES: usize = 10_000;

pub(super) fn bytes_of(scope: &LinkScope) -> usize {
    match scope {
        LinkScope::Key(key) => key.len(),
        LinkScope::Tag(tag) => tag.len(),
        LinkScope::WholeTable => 0,
    }
}

fn weight_of(scope: &LinkScope) -> usize {
    1 + bytes_of(scope) / BYTES_PER_WEIGHT
}

/// The announcements for one list of tables, which is nearly always a single one.
#[derive(Default)]
struct Places {
    /// The first and last place of each. They are the same for one that was made once.
    of: HashMap<LinkScope, (u64, u64)>,
    weight: usize,
}

pub(super) struct LinkBacklog {
    /// Past this weight, a table's announcements become one for the whole table.
    most: usize,
    order: BTreeMap<u64, (Announcement, Instant)>,
    places: HashMap<Arc<[LinkId]>, Places>,
    last_place: u64,
}

impl LinkBacklog {
    pub(super) fn of_up_to(most: usize) -> Self {
        Self { most, order: BTreeMap::new(), places: HashMap::default(), last_place: 0 }
    }

    pub(super) fn last_place(&self) -> u64 {
        self.last_place
    }

    /// The first place that is taken, and since when.
    pub(super) fn first(&self) -> Option<(u64, Instant)> {
        self.order.first_key_value().map(|(place, (_, made))| (*place, *made))
    }

    pub(super) fn tables(&self) -> impl Iterator<Item = &LinkId> {
        self.places.keys().flat_map(|tables| tables.iter())
    }

    pub(super) fn add(&mut self, mut announcement: Announcement, now: Instant) {
        if self.places.len() >= MOST_TABLES && !self.places.contains_key(&announcement.tables) {
            // No table has this origin, so the sender too will drop the entry.
            let unsigned = |table: &LinkId| LinkId { name: table.name.clone(), origin: 0 };
            announcement.tables = announcement.tables.iter().map(unsigned).collect();
        }
        self.last_place += 1;
        let (place, scope) = (self.last_place, &announcement.scope);
        let places = self.places.entry(announcement.tables.clone()).or_default();
        if let Some((first, last)) = places.of.get_mut(scope) {
            if last != first {
                self.order.remove(last);
            }
            *last = place;
        } else {
            places.of.insert(scope.clone(), (place, place));
            places.weight += weight_of(scope);
        }
        let overfull = (places.weight > self.most).then(|| announcement.tables.clone());
        self.order.insert(place, (announcement, now));
        if let Some(tables) = overfull {
            self.widen(tables);
        }
    }

    pub(super) fn pop(&mut self) -> Option<Announcement> {
        let (place, (announcement, _)) = self.order.pop_first()?;
        let Announcement { tables, scope } = &announcement;
        let places = self.places.get_mut(tables)?;
        match places.of.get_mut(scope) {
            Some((first, last)) if *last != place => *first = *last,
            _ => {
                places.of.remove(scope);
                places.weight -= weight_of(scope);
            }
        }
        if places.of.is_empty() {
            self.places.remove(tables);
        }
        Some(announcement)
    }

    /// Widens the announcements of every table that has one from before `patience` ago.
    pub(super) fn widen_late(&mut self, patience: Duration, now: Instant) {
        let late = self.order.values().take_while(|(_, made)| now - *made > patience);
        let narrow = late.filter(|(it, _)| it.scope != LinkScope::WholeTable);
        for tables in HashSet::from_iter(narrow.map(|(it, _)| it.tables.clone())) {
            self.widen(tables);
        }
    }

    /// Replaces these tables' announcements with one for the whole of them.
    fn widen(&mut self, tables: Arc<[LinkId]>) {
        let taken = self.places.remove(&tables).unwrap_or_default().of.into_values();
        let taken = taken.flat_map(|(first, last)| [first, last]);
        let removed = taken.filter_map(|place| Some((place, self.order.remove(&place)?.1)));
        let ends = removed
            .map(|it| (it, it))
            .reduce(|(first, last), (it, _)| (first.min(it), last.max(it)));
        let Some((first, last)) = ends else { return };

        let whole = Announcement { tables: tables.clone(), scope: LinkScope::WholeTable };
        for (place, made) in [first, last] {
            self.order.insert(place, (whole.clone(), made));
        }
        let of = HashMap::from_iter([(whole.scope, (first.0, last.0))]);
        self.places.insert(tables, Places { of, weight: weight_of(&LinkScope::WholeTable) });
    }
}
