//! The keys that a shard knows: those with an entry, a key state or both.

use super::Writer;
use crate::engine::shard::each_with_hash;
use crate::hash::KeyHash;
use crate::hash_tables::hashes_of;
use crate::{Key, Value};

impl<K: Key, V: Value> Writer<'_, K, V> {
    pub(in crate::engine) fn all_keys(&mut self) -> Vec<(KeyHash, K)> {
        let mut hashes = hashes_of(&mut self.entries, |(_, slot)| slot.get().hash);
        if let Some(states) = self.states() {
            hashes.extend(hashes_of(states, |state| state.hash));
        }
        hashes.sort_unstable();
        hashes.dedup();
        let mut keys = Vec::with_capacity(hashes.len());
        for hash in hashes {
            self.keys_with(hash, &mut keys);
        }
        keys
    }

    /// Adds each key that has this hash to `keys`, once.
    pub(in crate::engine) fn keys_with(&mut self, hash: KeyHash, keys: &mut Vec<(KeyHash, K)>) {
        let first = keys.len();
        each_with_hash(&self.entries, hash, |key, _| keys.push((hash, key.clone())));
        if let Some(states) = self.states() {
            states.get(hash.wide(), |state| {
                if state.hash == hash && keys[first..].iter().all(|(_, key)| *key != state.key) {
                    keys.push((hash, state.key.clone()));
                }
                false
            });
        }
    }
}
