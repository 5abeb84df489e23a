//! The invalidations that running loads must know of.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use foldhash::fast::RandomState;

use super::is_sparse;
use crate::sync::{AtomicU64, Mutex};

/// A watch that has seen more invalidations than this takes every tag for invalidated.
const MAX_LOGGED: usize = 30_000;

/// How many invalidations a table has had.
pub(crate) type Mark = u64;

/// A mark's low half, which fits in the padding of what each waiting key has.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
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
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// How many watches began at each mark.
    watches: BTreeMap<Mark, usize>,
    /// The tags of the latest invalidations, oldest first.
    order: VecDeque<Arc<str>>,
    /// The last mark of each tag in `order`.
    marks: HashMap<Arc<str>, Mark, RandomState>,
}

impl State {
    /// Forgets what no watch can ask about.
    fn trim(&mut self, latest: Mark) {
        let oldest = self.watches.first_key_value().map_or(latest, |(mark, _)| *mark);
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

    pub(crate) fn record(&self, tag: &str) {
        let mut state = self.state.lock();
        let latest = self.latest.fetch_add(1, SeqCst) + 1;
        if !state.watches.is_empty() {
            let tag = Arc::<str>::from(tag);
            state.marks.insert(tag.clone(), latest);
            state.order.push_back(tag);
            state.trim(latest);
        }
    }

    pub(crate) fn watch(self: &Arc<Self>) -> Watch {
        let mut state = self.state.lock();
        let began = self.latest();
        *state.watches.entry(began).or_default() += 1;
        Watch { log: self.clone(), began }
    }
}

/// While it lives, the log remembers the invalidations since it began.
pub(crate) struct Watch {
    log: Arc<TagLog>,
    pub(crate) began: Mark,
}

impl Watch {
    pub(crate) fn has_seen_any(&self) -> bool {
        self.log.latest() != self.began
    }

    pub(crate) fn has_seen(&self, tags: &[String]) -> bool {
        let state = self.log.state.lock();
        let has_gap = self.log.latest() - self.began > state.order.len() as Mark;
        tags.iter().any(|tag| has_gap || state.marks.get(&**tag) > Some(&self.began))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut state = self.log.state.lock();
        match state.watches.get_mut(&self.began) {
            Some(count @ 2..) => *count -= 1,
            _ => {
                state.watches.remove(&self.began);
                state.trim(self.log.latest());
            }
        }
    }
}
