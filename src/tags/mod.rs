//! Tags: what an entry's are, which keys carry one, and which were invalidated while a load ran.
//!
//! Each shard has an index from a tag's hash to the keys that carry it. A key stays there while it
//! has an entry or a stale value. `invalidate_tag` asks each shard's index, so a hit never looks at
//! tags.
//!
//! A running load is in no index, since its tags come from the value that it has yet to return:
//!
//! 1. A load reads customer 7 from the database.
//! 2. Someone changes customer 7, and invalidates `customer:7`. No entry has that tag.
//! 3. The load returns the old value.
//!
//! So a table also has a *log*, which numbers its invalidations. A load takes a *bookmark* in the
//! log when it begins. Under its shard's lock, it stores its value only if none of that value's
//! tags has been logged since, or is *under way*. An invalidation counts as under way first, then
//! visits the shards, and is logged last. Whichever way they race, either the load sees the log or
//! the visit sees the entry.
//!
//! It is logged last because a load that begins during the visits may read an entry that they have
//! yet to reach. For the same reason a write with the tag is deleted at once meanwhile, and a
//! `Cache` puts the tag under way in all its tables before it visits any.
//!
//! A caller that joined the load after step 2 must not get the old value either. So a refused load
//! is marked as outdated, and callers that began after it go round again. A load that found nothing
//! has no tags, and any invalidation outdates it. The index lists remembered misses, so that the
//! visits remove them too.
//!
//! The log keeps only what some bookmark can still ask about. Past 30,000 invalidations, the oldest
//! bookmarks count as outdated.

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
