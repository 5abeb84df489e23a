//! The tags of one shard's keys, both ways round.

use std::collections::HashMap;
use std::sync::Arc;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use smallvec::SmallVec;

use super::sparse::is_sparse;
use crate::hash::KeyHash;

struct Tagged<K> {
    key: K,
    hash: KeyHash,
    tags: SmallVec<[Arc<str>; 1]>,
}

pub(crate) struct TagIndex<K> {
    keys: HashTable<Tagged<K>>,
    /// A hash is there once for each key that has both it and the tag.
    carriers: HashMap<Arc<str>, HashTable<KeyHash>, RandomState>,
    /// The hash of each key with a remembered miss. It has no value to tag, so any tag removes it.
    misses: HashTable<KeyHash>,
}

impl<K> Default for TagIndex<K> {
    fn default() -> Self {
        Self { keys: HashTable::new(), carriers: HashMap::default(), misses: HashTable::new() }
    }
}

impl<K> TagIndex<K> {
    /// The key is not in the index.
    pub(crate) fn insert(&mut self, hash: KeyHash, key: K, tags: Vec<String>) {
        let carry = |tag: String| {
            let known = self.carriers.get_key_value(&*tag).map(|(known, _)| known.clone());
            let tag = known.unwrap_or_else(|| tag.into());
            let carriers = self.carriers.entry(tag.clone()).or_default();
            carriers.insert_unique(hash.wide(), hash, |hash| hash.wide());
            tag
        };
        let tags = tags.into_iter().map(carry).collect();
        self.keys.insert_unique(hash.wide(), Tagged { key, hash, tags }, |it| it.hash.wide());
    }

    /// Gives the index's own copy of the key.
    pub(crate) fn remove(&mut self, hash: KeyHash, is_key: impl Fn(&K) -> bool) -> Option<K> {
        let found = self.keys.find_entry(hash.wide(), |it| it.hash == hash && is_key(&it.key));
        let (Tagged { key, tags, .. }, _) = found.ok()?.remove();
        for tag in tags {
            let Some(carriers) = self.carriers.get_mut(&tag) else { continue };
            _ = carriers.find_entry(hash.wide(), |it| *it == hash).map(|it| it.remove());
            if carriers.is_empty() {
                self.carriers.remove(&tag);
            } else if is_sparse(carriers.len(), carriers.capacity()) {
                carriers.shrink_to_fit(|hash| hash.wide());
            }
        }
        if is_sparse(self.keys.len(), self.keys.capacity()) {
            self.keys.shrink_to_fit(|it| it.hash.wide());
        }
        if is_sparse(self.carriers.len(), self.carriers.capacity()) {
            self.carriers.shrink_to_fit();
        }
        Some(key)
    }

    pub(crate) fn insert_miss(&mut self, hash: KeyHash) {
        self.misses.insert_unique(hash.wide(), hash, |hash| hash.wide());
    }

    pub(crate) fn remove_miss(&mut self, hash: KeyHash) {
        if let Ok(found) = self.misses.find_entry(hash.wide(), |it| *it == hash) {
            found.remove();
        }
        if is_sparse(self.misses.len(), self.misses.capacity()) {
            self.misses.shrink_to_fit(|hash| hash.wide());
        }
    }

    /// The hashes of all that invalidating the tag removes.
    pub(crate) fn hashes_with(&self, tag: &str) -> Vec<KeyHash> {
        self.carriers.get(tag).into_iter().flatten().chain(&self.misses).copied().collect()
    }

    pub(crate) fn has(&self, hash: KeyHash) -> bool {
        self.keys.find(hash.wide(), |it| it.hash == hash).is_some()
    }

    /// A key that has both the hash and the tag.
    pub(crate) fn key_with(&self, hash: KeyHash, tag: &str) -> Option<&K> {
        let has_both = |it: &Tagged<K>| it.hash == hash && it.tags.iter().any(|it| **it == *tag);
        self.keys.find(hash.wide(), has_both).map(|it| &it.key)
    }

    #[cfg(test)]
    pub(crate) fn misses(&self) -> usize {
        self.misses.len()
    }

    /// Each key with its tags, once the two directions are seen to agree.
    #[cfg(test)]
    pub(crate) fn audit(&self) -> impl Iterator<Item = (&K, Vec<String>)> {
        let carried: usize = self.carriers.values().map(HashTable::len).sum();
        assert_eq!(carried, self.keys.iter().map(|it| it.tags.len()).sum::<usize>());
        self.keys.iter().map(|Tagged { key, hash, tags }| {
            assert!(tags.iter().all(|tag| self.hashes_with(tag).contains(hash)));
            (key, tags.iter().map(|tag| tag.to_string()).collect())
        })
    }
}
