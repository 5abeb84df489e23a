//! Invalidating a tag, and telling whether a value was overtaken by that.

use std::iter::from_fn;
use std::ops::Deref;

use super::Engine;
use crate::contain::contain;
use crate::tags::{ShortMark, Watch};
use crate::{Key, Value};

/// Keys that are deleted under one lock.
const KEYS_PER_STEP: usize = 256;

impl<K: Key, V: Value> Engine<K, V> {
    pub(crate) fn tag_mark(&self) -> ShortMark {
        ShortMark::of(self.tagging.as_ref().map_or(0, |tagging| tagging.log.latest()))
    }

    pub(crate) fn watch_tags(&self) -> Option<Watch> {
        self.tagging.as_ref().map(|tagging| tagging.log.watch())
    }

    /// Whether one of the entry's tags has been invalidated since the watch began. A caller that
    /// is to store the entry asks under its shard's lock.
    pub(crate) fn is_outdated(&self, watch: Option<&Watch>, key: &K, value: &V) -> bool {
        let watched = self.tagging.as_ref().zip(watch);
        watched.is_some_and(|(tagging, watch)| tagging.is_outdated(watch, key, value))
    }

    /// Gives steps as `clear` does. Dropping them finishes them. `visit` sees each live entry.
    pub(crate) fn invalidate_tag<E: Deref<Target = Self>>(
        engine: E,
        tag: impl AsRef<str>,
        mut visit: impl FnMut(&K, &V),
    ) -> impl Iterator<Item = usize> {
        let tagging = engine.tagging.as_ref().inspect(|tagging| tagging.log.record(tag.as_ref()));
        let mut shards = if tagging.is_some() { engine.shard_numbers() } else { 0..0 };
        let (mut shard, mut hashes) = (0, Vec::new());
        let steps = from_fn(move || {
            let is_new = hashes.is_empty();
            shard = if is_new { shards.next()? } else { shard };
            let mut writer = engine.write_in_bulk(shard);
            if is_new {
                hashes = writer.hashes_with(tag.as_ref());
            }
            let some = hashes.drain(hashes.len().saturating_sub(KEYS_PER_STEP)..);
            writer.warm(some.as_slice());
            let mut delete = |hash| writer.delete_tagged(hash, tag.as_ref(), &mut visit);
            Some(some.map(|hash| contain(&engine.name, || delete(hash))).count())
        });
        let mut steps = scopeguard::guard(steps, |rest| rest.for_each(drop));
        from_fn(move || steps.next())
    }

    /// For a call on this very table, which would otherwise do nothing without a word.
    pub(crate) fn invalidate_own_tag(&self, tag: &str) -> impl Iterator<Item = usize> {
        if self.tagging.is_none() {
            tracing::warn!(table = &*self.name, "invalidate_tag does nothing without `tags_by`");
        }
        Self::invalidate_tag(self, tag, |_, _| {})
    }
}
