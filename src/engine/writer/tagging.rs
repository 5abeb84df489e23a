//! A writer's work on the tag index. A key is there while it has an entry or a stale value.

use std::hint::black_box;

use super::Writer;
use crate::catch_panic::catch_panic;
use crate::engine::KeyState;
use crate::engine::effects::Garbage;
use crate::hash::KeyHash;
use crate::tags::{Label, Tagging, Tags};
use crate::{Key, Value};

#[inline]
pub(in crate::engine) fn label<K: Key, V>(
    tagging: Option<&Tagging<K, V>>,
    key: &K,
    value: &V,
) -> Label<K> {
    tagging.map(|tagging| (key.clone(), (tagging.tags_of)(key, value)))
}

/// These comparisons come after a write's first change, where `Eq` must not unwind.
fn is_same<K: Key>(table: &str, one: &K, other: &K) -> bool {
    catch_panic(table, || one == other) == Some(true)
}

impl<K: Key, V: Value> Writer<'_, K, V> {
    /// Gives the key its new tags, and says whether they are within the limits.
    #[inline(never)]
    pub(super) fn tag(&mut self, hash: KeyHash, (key, tags): (K, Tags)) -> bool {
        let table = &self.effects.engine.name;
        let is_key = |other: &K| is_same(table, other, &key);
        let listing = self.side().tags.as_ref().zip(tags.as_ref());
        if listing.is_some_and(|(index, tags)| index.lists(hash, is_key, tags)) {
            self.effects.drop_later(Some(Garbage::Key(key)));
            return true;
        }
        self.untag(hash, &key);
        let fits = tags.is_some();
        match tags.filter(|tags| !tags.is_empty()) {
            Some(tags) => self.side().tags.get_or_insert_default().insert(hash, key, &tags),
            None => self.effects.drop_later(Some(Garbage::Key(key))),
        }
        self.effects.has_excess_tags |= !fits;
        fits
    }

    /// A tag of the new value that is being invalidated. The value may have been made from an entry
    /// that the invalidation has yet to reach, so it counts as written just before, and is deleted.
    #[inline]
    pub(super) fn outdated_tag(&self, tags: &Tags) -> Option<String> {
        self.effects.engine.tagging.as_ref()?.log.find_under_way(tags.as_ref()?)
    }

    /// Notes that a key has gained or lost a remembered miss.
    pub(super) fn index_miss(&mut self, hash: KeyHash, is_remembered: bool) {
        if self.effects.engine.tagging.is_some() {
            let index = self.side().tags.get_or_insert_default();
            if is_remembered { index.insert_miss(hash) } else { index.remove_miss(hash) }
        }
    }

    pub(in crate::engine) fn forget_misses(&mut self, hash: KeyHash) {
        self.edit_states(hash, KeyState::remembers_a_miss, |state| state.absence_until = 0);
    }

    #[inline(never)]
    pub(super) fn untag(&mut self, hash: KeyHash, key: &K) {
        let table = &self.effects.engine.name;
        let is_key = |other: &K| is_same(table, other, key);
        let copy = self.side().tags.as_mut().and_then(|index| index.remove(hash, is_key));
        self.effects.drop_later(copy.map(Garbage::Key));
    }

    /// For an entry that has left.
    #[inline(never)]
    pub(super) fn untag_unless_stale(&mut self, hash: KeyHash, key: &K) {
        let table = &self.effects.engine.name;
        let is_its_stale =
            |state: &KeyState<K, V>| state.stale.is_some() && is_same(table, &state.key, key);
        if self.states().and_then(|states| states.get(hash.wide(), is_its_stale)).is_none() {
            self.untag(hash, key);
        }
    }

    /// Deletes the entries and stale values that have both the hash and the tag, and shows `visit`
    /// each live one. A load that would replace a stale value goes on.
    pub(in crate::engine) fn delete_tagged(
        &mut self,
        hash: KeyHash,
        tag: &str,
        mut visit: impl FnMut(&K, &V),
    ) {
        while let Some(key) = self.side().tags.as_ref().and_then(|it| it.key_with(hash, tag)) {
            let key = key.clone();
            if let Some((key, slot)) = self.live(hash, &key) {
                visit(key, &slot.value);
            }
            if self.live(hash, &key).is_some() {
                self.delete_unseen(hash, &key);
            }
            let is_its_stale = |state: &KeyState<K, V>| state.stale.is_some() && state.key == key;
            self.edit_states(hash, is_its_stale, |state| state.stale_until = 0);
            self.untag(hash, &key);
            self.effects.drop_later(Some(Garbage::Key(key)));
        }
    }

    /// In a large table each search waits for memory. In these short loops the waits overlap.
    pub(in crate::engine) fn warm(&mut self, hashes: &[KeyHash]) {
        for &hash in hashes {
            black_box(
                self.entries.find(hash.wide(), |(_, slot)| slot.get().hash == hash).is_some(),
            );
        }
        for (index, &hash) in self.side().tags.iter().cycle().zip(hashes) {
            black_box(index.has(hash));
        }
    }

    pub(in crate::engine) fn hashes_with(&mut self, tag: &str) -> Vec<KeyHash> {
        self.side().tags.as_ref().map(|index| index.hashes_with(tag)).unwrap_or_default()
    }
}
