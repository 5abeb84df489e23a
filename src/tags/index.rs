//! The tags of one shard's keys, both ways round.
//!
//! An entry's part of it takes the same bytes however many other entries share its tags, so a
//! budget in bytes can charge each entry for its own.

use std::collections::BTreeSet;
use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::raw::RawTable;
use smallvec::SmallVec;

use super::sparse::is_sparse;
use crate::hash::KeyHash;
use crate::hash_tables::{fit, spare_bytes};

/// It is in no UTF-8 text.
const SEPARATOR: u8 = 0xFF;
/// What one carrier takes in a B-tree, whose nodes are about two thirds full.
const CARRIER_BYTES: usize = 2 * size_of::<(u32, KeyHash)>();

struct Tagged<K> {
    key: K,
    hash: KeyHash,
    /// At least one, with separators between them.
    tags: Box<[u8]>,
}

impl<K> Tagged<K> {
    fn tags(&self) -> impl Iterator<Item = &[u8]> {
        self.tags.split(|byte| *byte == SEPARATOR)
    }
}

pub(crate) struct TagIndex<K> {
    keys: RawTable<Tagged<K>>,
    carriers: Carriers,
    /// The hash of each key with a remembered miss. It has no value to tag, so any tag removes it.
    misses: RawTable<KeyHash>,
}

/// The hash of each tag, with the hash of each key that has it. Both may collide, so it narrows a
/// search and never ends it.
#[derive(Default)]
struct Carriers {
    pairs: BTreeSet<(u32, KeyHash)>,
    hasher: RandomState,
}

impl Carriers {
    fn hash(&self, tag: &[u8]) -> u32 {
        self.hasher.hash_one(tag) as u32
    }

    fn add<K>(&mut self, tagged: &Tagged<K>) {
        for tag in tagged.tags() {
            self.pairs.insert((self.hash(tag), tagged.hash));
        }
    }

    fn remove<K>(&mut self, tagged: &Tagged<K>) {
        for tag in tagged.tags() {
            self.pairs.remove(&(self.hash(tag), tagged.hash));
        }
    }

    fn of(&self, tag: &str) -> impl Iterator<Item = KeyHash> {
        let wanted = self.hash(tag.as_bytes());
        let from_first = self.pairs.range((wanted, KeyHash::fold(0))..);
        from_first.take_while(move |(tag, _)| *tag == wanted).map(|(_, hash)| *hash)
    }
}

impl<K> Default for TagIndex<K> {
    fn default() -> Self {
        Self { keys: RawTable::new(), carriers: Carriers::default(), misses: RawTable::new() }
    }
}

impl<K> TagIndex<K> {
    /// What a key with these tags takes here, apart from the heap of its copy.
    pub(crate) fn bytes_for(tags: &[String]) -> usize {
        size_of::<Tagged<K>>() + tags.iter().map(|tag| tag.len() + 1 + CARRIER_BYTES).sum::<usize>()
    }

    /// The key is not in the index, and has at least one tag.
    pub(crate) fn insert(&mut self, hash: KeyHash, key: K, tags: &[String]) {
        let parts = SmallVec::<[&[u8]; 4]>::from_iter(tags.iter().map(String::as_bytes));
        let tagged = Tagged { key, hash, tags: parts.join(&SEPARATOR).into() };
        self.carriers.add(&tagged);
        self.keys.insert(hash.wide(), tagged, |it| it.hash.wide());
    }

    /// Whether the key is in the index with just these tags.
    pub(crate) fn lists(
        &self,
        hash: KeyHash,
        is_key: impl Fn(&K) -> bool,
        tags: &[String],
    ) -> bool {
        let found = self.keys.get(hash.wide(), |it| it.hash == hash && is_key(&it.key));
        found.is_some_and(|it| it.tags().eq(tags.iter().map(String::as_bytes)))
    }

    /// Gives the index's own copy of the key.
    pub(crate) fn remove(&mut self, hash: KeyHash, is_key: impl Fn(&K) -> bool) -> Option<K> {
        let tagged =
            self.keys.remove_entry(hash.wide(), |it| it.hash == hash && is_key(&it.key))?;
        self.carriers.remove(&tagged);
        // Another key with this hash may have shared a pair with it.
        self.keys.get(hash.wide(), |other| {
            if other.hash == hash {
                self.carriers.add(other);
            }
            false
        });
        if is_sparse(self.keys.len(), self.keys.capacity()) {
            self.keys.shrink_to(0, |it| it.hash.wide());
        }
        Some(tagged.key)
    }

    pub(crate) fn insert_miss(&mut self, hash: KeyHash) {
        self.misses.insert(hash.wide(), hash, |hash| hash.wide());
    }

    pub(crate) fn remove_miss(&mut self, hash: KeyHash) {
        self.misses.remove_entry(hash.wide(), |it| *it == hash);
        if is_sparse(self.misses.len(), self.misses.capacity()) {
            self.misses.shrink_to(0, |hash| hash.wide());
        }
    }

    /// The hashes of all that invalidating the tag removes, and perhaps of more.
    pub(crate) fn hashes_with(&self, tag: &str) -> Vec<KeyHash> {
        self.carriers.of(tag).chain(self.misses.clone()).collect()
    }

    pub(crate) fn has(&self, hash: KeyHash) -> bool {
        self.keys.get(hash.wide(), |it| it.hash == hash).is_some()
    }

    /// A key that has both the hash and the tag.
    pub(crate) fn key_with(&self, hash: KeyHash, tag: &str) -> Option<&K> {
        let has_both = |it: &Tagged<K>| it.hash == hash && it.tags().any(|it| it == tag.as_bytes());
        self.keys.get(hash.wide(), has_both).map(|it| &it.key)
    }

    /// Sizes it to its contents, and gives the bytes that `bytes_for` leaves out.
    pub(crate) fn fit(&mut self) -> usize {
        fit(&mut self.keys, |it| it.hash);
        fit(&mut self.misses, |hash| *hash);
        spare_bytes(&self.keys) + self.misses.allocation_info().1.size()
    }

    #[cfg(test)]
    pub(crate) fn misses(&self) -> usize {
        self.misses.len()
    }

    /// Each key with its tags, once the two directions are seen to agree.
    #[cfg(test)]
    pub(crate) fn audit(&self) -> Vec<(&K, Vec<String>)> {
        let (mut listed, mut pairs) = (Vec::new(), BTreeSet::new());
        for hash in BTreeSet::from_iter(self.carriers.pairs.iter().map(|(_, hash)| *hash)) {
            let mut seen = Vec::new();
            while let Some(tagged) = self
                .keys
                .get(hash.wide(), |it| it.hash == hash && !seen.contains(&std::ptr::from_ref(it)))
            {
                seen.push(std::ptr::from_ref(tagged));
                pairs.extend(tagged.tags().map(|tag| (self.carriers.hash(tag), hash)));
                let tags = tagged.tags().map(|tag| String::from_utf8(tag.to_vec()).unwrap());
                listed.push((&tagged.key, tags.collect()));
            }
        }
        assert_eq!((listed.len(), &pairs), (self.keys.len(), &self.carriers.pairs));
        listed
    }
}
