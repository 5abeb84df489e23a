//! Tags: what an entry's are, which keys carry one, and which were invalidated while a load ran.
//! `docs/fleet-design.md` explains the race with loads.

mod index;
mod log;
mod sparse;

use std::sync::Arc;

pub(crate) use index::TagIndex;
pub(crate) use log::{Bookmark, Invalidating, ShortMark, TagLog};

pub(crate) const MAX_TAGS: usize = 64;
pub(crate) const MAX_TAG_BYTES: usize = 1 << 10;

/// An entry's tags, sorted and distinct. `None` if they are past the limits.
pub(crate) type Tags = Option<Vec<String>>;

/// What the index takes for a new value. User code makes it, before a write's first change.
pub(crate) type Label<K> = Option<(K, Tags)>;

pub(crate) type TagsBy<K, V> = Box<dyn Fn(&K, &V) -> Tags + Send + Sync>;

/// What a table with `tags_by` has.
pub(crate) struct Tagging<K, V> {
    pub(crate) tags_of: TagsBy<K, V>,
    pub(crate) log: Arc<TagLog>,
}

impl<K, V> Tagging<K, V> {
    /// Whether one of the entry's tags has been invalidated since the bookmark began.
    pub(crate) fn is_outdated(&self, bookmark: &Bookmark, key: &K, value: &V) -> bool {
        bookmark.has_seen_any()
            && bookmark.has_seen(&(self.tags_of)(key, value).unwrap_or_default())
    }
}

/// It stops at the first tag that is past a limit.
pub(crate) fn collect(tags: impl IntoIterator<Item: Into<String>>) -> Tags {
    let mut distinct = Vec::<String>::new();
    for tag in tags.into_iter().map(Into::into) {
        if let Err(place) = distinct.binary_search(&tag) {
            if distinct.len() == MAX_TAGS || tag.len() > MAX_TAG_BYTES {
                return None;
            }
            distinct.insert(place, tag);
        }
    }
    Some(distinct)
}
