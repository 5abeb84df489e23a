//! The invalidations that running loads must know of.
//!
//! An invalidation is *under way* while it removes entries, and is logged when it ends. So a load
//! that overlaps any part of it sees it, one way or the other.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use foldhash::fast::RandomState;

use super::sparse::is_sparse;
use crate::sync::{AtomicU64, AtomicUsize, Mutex};

/// A bookmark that has seen more invalidations than this takes every tag for invalidated.
const MAX_LOGGED: usize = 30_000;

/// How many invalidations a table has had.
pub(crate) type Mark = u64;

/// A mark's low half, which fits in the padding of what each waiting key has.
#[derive(Clone, Copy)]
pub(crate) struct ShortMark(u32);

impl ShortMark {
    pub(crate) fn of(mark: Mark) -> Self {
        Self(mark as u32)
    }

    pub(crate) fn is_before(self, other: Self) -> bool {
        other.0.wrapping_sub(self.0) as i32 > 0
    }
}

#[derive(Default)]
pub(crate) struct TagLog {
    /// It changes only under the lock.
    latest: AtomicU64,
    /// The length of `LogState::under_way`, for a look without the lock.
    under_way: AtomicUsize,
    state: Mutex<LogState>,
}

#[derive(Default)]
struct LogState {
    /// Each tag with the number of its invalidations that have not ended.
    under_way: BTreeMap<Arc<str>, usize>,
    /// How many bookmarks began at each mark.
    bookmarks: BTreeMap<Mark, usize>,
    /// The tags of the latest invalidations, oldest first.
    order: VecDeque<Arc<str>>,
    /// The last mark of each tag in `order`.
    marks: HashMap<Arc<str>, Mark, RandomState>,
}

impl LogState {
    /// Forgets what no bookmark can ask about.
    fn trim(&mut self, latest: Mark) {
        let oldest = self.bookmarks.first_key_value().map_or(latest, |(mark, _)| *mark);
        let kept = MAX_LOGGED.min((latest - oldest) as usize);
        while self.order.len() > kept
            && let Some(tag) = self.order.pop_front()
        {
            if self.marks.get(&tag) == Some(&(latest - self.order.len() as Mark)) {
                self.marks.remove(&tag);
            }
        }
        if is_sparse(self.order.len(), self.order.capacity()) {
            self.order.shrink_to_fit();
            self.marks.shrink_to_fit();
        }
    }
}

impl TagLog {
    pub(crate) fn latest(&self) -> Mark {
        self.latest.load(SeqCst)
    }

    /// The mark by which all that has begun will be logged, at the least.
    pub(crate) fn latest_begun(&self) -> Mark {
        // In this order: an invalidation is logged before it stops counting as under way.
        let is_any_under_way = self.under_way.load(SeqCst) != 0;
        self.latest() + Mark::from(is_any_under_way)
    }

    pub(crate) fn begin(self: &Arc<Self>, tag: &str) -> Invalidating {
        let tag = Arc::<str>::from(tag);
        let mut state = self.state.lock();
        *state.under_way.entry(tag.clone()).or_default() += 1;
        self.under_way.store(state.under_way.len(), SeqCst);
        Invalidating { log: self.clone(), tag }
    }

    /// One of `tags` whose invalidation is under way.
    #[inline]
    pub(crate) fn find_under_way(&self, tags: &[String]) -> Option<String> {
        if self.under_way.load(SeqCst) == 0 {
            return None;
        }
        let state = self.state.lock();
        tags.iter().find(|tag| state.under_way.contains_key(tag.as_str())).cloned()
    }

    pub(crate) fn bookmark(self: &Arc<Self>) -> Bookmark {
        let mut state = self.state.lock();
        let began = self.latest();
        *state.bookmarks.entry(began).or_default() += 1;
        Bookmark { log: self.clone(), began }
    }
}

/// An invalidation that is under way. Dropping it ends it.
pub(crate) struct Invalidating {
    log: Arc<TagLog>,
    tag: Arc<str>,
}

impl Drop for Invalidating {
    fn drop(&mut self) {
        let Self { log, tag } = self;
        let mut state = log.state.lock();
        let latest = log.latest.fetch_add(1, SeqCst) + 1;
        if !state.bookmarks.is_empty() {
            state.marks.insert(tag.clone(), latest);
            state.order.push_back(tag.clone());
            state.trim(latest);
        }
        match state.under_way.get_mut(tag) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = state.under_way.remove(tag),
        }
        log.under_way.store(state.under_way.len(), SeqCst);
    }
}

/// While it lives, the log remembers the invalidations since it began.
pub(crate) struct Bookmark {
    log: Arc<TagLog>,
    pub(crate) began: Mark,
}

impl Bookmark {
    pub(crate) fn has_seen_any(&self) -> bool {
        self.log.latest_begun() != self.began
    }

    pub(crate) fn has_seen(&self, tags: &[String]) -> bool {
        let state = self.log.state.lock();
        let has_gap = self.log.latest() - self.began > state.order.len() as Mark;
        let is_logged = |tag| state.marks.get(tag) > Some(&self.began);
        let has_seen = |tag| has_gap || is_logged(tag) || state.under_way.contains_key(tag);
        tags.iter().map(String::as_str).any(has_seen)
    }
}

impl Drop for Bookmark {
    fn drop(&mut self) {
        let mut state = self.log.state.lock();
        match state.bookmarks.get_mut(&self.began) {
            Some(count @ 2..) => *count -= 1,
            _ => {
                state.bookmarks.remove(&self.began);
                state.trim(self.log.latest());
            }
        }
    }
}
