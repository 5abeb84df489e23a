//! Invalidating a tag, and telling whether a value was overtaken by that.

use std::iter::from_fn;
use std::ops::Deref;

use super::Engine;
use crate::catch_panic::catch_panic;
use crate::pace::finishing;
use crate::tags::{Bookmark, Invalidating, ShortMark};
use crate::{Key, Value};

/// Keys that are deleted under one lock.
const KEYS_PER_STEP: usize = 256;

impl<K: Key, V: Value> Engine<K, V> {
    pub(crate) fn tag_mark(&self) -> ShortMark {
        ShortMark::of(self.tagging.as_ref().map_or(0, |tagging| tagging.log.latest_begun()))
    }

    pub(crate) fn bookmark_tags(&self) -> Option<Bookmark> {
        self.tagging.as_ref().map(|tagging| tagging.log.bookmark())
    }

    /// Whether one of the entry's tags has been invalidated since the bookmark began. A caller that
    /// is to store the entry asks under its shard's lock.
    pub(crate) fn is_outdated(&self, bookmark: Option<&Bookmark>, key: &K, value: &V) -> bool {
        let bookmarked = self.tagging.as_ref().zip(bookmark);
        bookmarked.is_some_and(|(tagging, bookmark)| tagging.is_outdated(bookmark, key, value))
    }

    pub(crate) fn begin_invalidation(&self, tag: &str) -> Option<Invalidating> {
        self.tagging.as_ref().map(|tagging| tagging.log.begin(tag))
    }

    /// Gives steps as `clear` does. Dropping them finishes them. `visit` sees each live entry.
    pub(crate) fn invalidate_tag<E: Deref<Target = Self>>(
        engine: E,
        tag: impl AsRef<str>,
        visit: impl FnMut(&K, &V),
    ) -> impl Iterator<Item = usize> {
        let under_way = engine.begin_invalidation(tag.as_ref());
        let mut steps = Self::tag_removal(engine, tag, visit);
        finishing(from_fn(move || under_way.as_ref().and_then(|_| steps.next())))
    }

    /// The steps of an invalidation that the caller has begun.
    pub(super) fn tag_removal<E: Deref<Target = Self>>(
        engine: E,
        tag: impl AsRef<str>,
        mut visit: impl FnMut(&K, &V),
    ) -> impl Iterator<Item = usize> {
        let mut shards = engine.shard_numbers();
        let (mut shard, mut hashes) = (0, Vec::new());
        let burst = engine.burst();
        from_fn(move || {
            let is_new = hashes.is_empty();
            shard = if is_new { shards.next()? } else { shard };
            let mut writer = engine.write_shard(shard).in_burst(burst);
            if is_new {
                hashes = writer.hashes_with(tag.as_ref());
            }
            let some = hashes.drain(hashes.len().saturating_sub(KEYS_PER_STEP)..);
            let handled = some.len();
            writer.warm(some.as_slice());
            for hash in some {
                catch_panic(&engine.name, || writer.delete_tagged(hash, tag.as_ref(), &mut visit));
                writer.forget_misses(hash);
            }
            Some(handled)
        })
    }

    /// For a call on this very table, which would otherwise do nothing without a word.
    pub(crate) fn invalidate_own_tag(&self, tag: &str) -> impl Iterator<Item = usize> {
        if self.tagging.is_none() {
            tracing::warn!(table = &*self.name, "invalidate_tag does nothing without `tags_by`");
        }
        let telling = self.will_tell_of_tag(tag);
        let mut steps = Self::invalidate_tag(self, tag, |_, _| {});
        finishing(from_fn(move || {
            let _telling = &telling;
            steps.next()
        }))
    }
}
