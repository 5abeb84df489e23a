//! The repeats that have begun and not ended.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::store::contract::{Invalidation, Space, Target};

/// By their tables' names. No set is empty.
#[derive(Default)]
pub(crate) struct UnderWay(HashMap<Arc<str>, BTreeSet<Target>>);

impl UnderWay {
    pub(crate) fn insert(&mut self, Invalidation { space, target }: &Invalidation) {
        self.0.entry(space.table.clone()).or_default().insert(target.clone());
    }

    pub(crate) fn remove(&mut self, Invalidation { space, target }: &Invalidation) {
        let Some(targets) = self.0.get_mut(&space.table) else { return };
        targets.remove(target);
        if targets.is_empty() {
            self.0.remove(&space.table);
        }
    }

    pub(super) fn count(&self, space: &Space) -> usize {
        self.0.get(&space.table).map_or(0, BTreeSet::len)
    }

    pub(super) fn contains(&self, space: &Space, target: &Target) -> bool {
        self.0.get(&space.table).is_some_and(|targets| targets.contains(target))
    }
}
