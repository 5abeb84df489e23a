//! The entries that are updated while a `retain` is at their shard. It must look at those again.

use super::Writer;
use crate::hash::KeyHash;
use crate::{Key, Value};

impl<K: Key, V: Value> Writer<'_, K, V> {
    pub(in crate::engine) fn note_updates(&mut self, is_on: bool) {
        self.side().updated = is_on.then(Box::default);
    }

    /// For a write whose value is made from an entry that is flagged as seen.
    #[cold]
    pub(in crate::engine) fn note_update(&mut self, hash: KeyHash) {
        if let Some(updated) = &mut self.side().updated {
            updated.insert(hash);
        }
    }

    pub(in crate::engine) fn was_updated(&mut self, hash: KeyHash) -> bool {
        self.side().updated.as_ref().is_some_and(|updated| updated.contains(&hash))
    }
}
