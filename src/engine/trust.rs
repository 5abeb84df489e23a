//! Whether a table's entries may be served, when they can be invalidated from outside the process.
//!
//! Such invalidations come by *feeds*, each of which keeps proving that it has missed none. When a
//! proof ends or comes back, or an invalidation is about the whole table, a *purge* begins. From
//! that moment no entry that the table held is served: see `purge`.
#![cfg_attr(not(feature = "shared"), allow(dead_code, reason = "no table has a feed"))]

use std::sync::atomic::Ordering::SeqCst;

use crate::clock::{NEVER, Tick};
use crate::sync::{AtomicBool, AtomicU32, AtomicU64, Mutex, MutexGuard};

/// The atomics repeat what calls need of the state, so that they take no lock.
pub(crate) struct Trust {
    /// `lapses_at`, or 0 during a purge. It is all that most calls read.
    good_until: AtomicU64,
    /// Calls check this themselves, so that a feed's stalled task cannot leave entries trusted.
    lapses_at: AtomicU64,
    purges_begun: AtomicU32,
    is_proved: AtomicBool,
    state: Mutex<TrustState>,
}

#[derive(Default)]
pub(crate) struct TrustState {
    feeds: Vec<FeedState>,
    purges_begun: u32,
    last_purge_began: Tick,
    /// The purge that is under way. One that begins meanwhile takes its place.
    purge: Option<Purge>,
    /// Someone is taking the purge through the shards.
    has_runner: bool,
    /// It goes round, so that purges in quick succession still reach every shard.
    next_shard: usize,
}

struct FeedState {
    proved_until: Option<Tick>,
    /// The time between purges while it has no proof.
    unproved_life: Tick,
}

#[derive(Clone, Copy)]
pub(super) struct Purge {
    pub(super) number: u32,
    /// Entries count as expired since then, and so may still answer under `stale_if_error`. With
    /// `None` they are deleted.
    pub(super) stale_since: Option<Tick>,
    shards_done: usize,
}

/// What an edit of the state leaves to do once no lock is held.
#[derive(Clone, Copy, Default)]
#[must_use]
pub(crate) struct FollowUp {
    pub(super) must_run_purge: bool,
    pub(super) news: Option<FeedNews>,
}

#[derive(Clone, Copy)]
pub(crate) enum FeedNews {
    Lost,
    Live,
}

impl TrustState {
    /// Gives the feed's number. It has no proof yet.
    pub(crate) fn add_feed(&mut self, unproved_life: Tick) -> usize {
        self.feeds.push(FeedState { proved_until: None, unproved_life });
        self.feeds.len() - 1
    }

    pub(crate) fn prove(&mut self, feed: usize, until: Tick, now: Tick) -> Option<FeedNews> {
        let is_regained = until > now && self.feeds[feed].proved_until.replace(until).is_none();
        // What was stored with no proof may have missed an invalidation.
        is_regained.then(|| self.begin_purge(now, None)).map(|()| FeedNews::Live)
    }

    pub(crate) fn disprove(&mut self, feed: usize, now: Tick) -> Option<FeedNews> {
        let since = now.min(self.lapses_at());
        self.feeds[feed].proved_until.take()?;
        self.begin_purge(now, Some(since));
        Some(FeedNews::Lost)
    }

    /// Begins the purge that the passing of time has made due, if it has.
    pub(super) fn note_lapse(&mut self, now: Tick) -> Option<FeedNews> {
        if now < self.lapses_at() {
            return None;
        }
        // An idle table may come to this long after the lapse.
        self.begin_purge(now, Some(self.lapses_at()));
        let lapse = |feed: &mut FeedState| feed.proved_until.take_if(|until| *until <= now);
        (self.feeds.iter_mut().filter_map(lapse).count() > 0).then_some(FeedNews::Lost)
    }

    /// A purge that is under way starts over, and keeps only the stale values that both would.
    pub(crate) fn begin_purge(&mut self, now: Tick, stale_since: Option<Tick>) {
        let stale_since = self.purge.map_or(stale_since, |last| last.stale_since.min(stale_since));
        self.purges_begun = self.purges_begun.wrapping_add(1);
        self.last_purge_began = now;
        self.purge = Some(Purge { number: self.purges_begun, stale_since, shards_done: 0 });
    }

    fn lapses_at(&self) -> Tick {
        let end = |feed: &FeedState| match (feed.proved_until, feed.unproved_life) {
            (Some(until), _) => until,
            (None, NEVER) => NEVER,
            (None, life) => self.last_purge_began + life,
        };
        self.feeds.iter().map(end).filter(|end| *end != NEVER).min().unwrap_or(Tick::MAX)
    }
}

/// No shard can be purged, and so none can be used during a purge, while this is held.
pub(crate) struct TrustGuard<'a> {
    trust: &'a Trust,
    state: MutexGuard<'a, TrustState>,
}

impl TrustGuard<'_> {
    /// Every call sees the edit as soon as this returns.
    pub(crate) fn edit(
        &mut self,
        edit: impl FnOnce(&mut TrustState) -> Option<FeedNews>,
    ) -> FollowUp {
        let news = edit(&mut self.state);
        let must_run_purge = self.state.purge.is_some() && !self.state.has_runner;
        self.state.has_runner |= must_run_purge;
        self.publish();
        FollowUp { must_run_purge, news }
    }

    /// The runner's next shard. The purge ends with the call after its last one.
    pub(super) fn next_shard(&mut self, shards: usize) -> Option<usize> {
        let state = &mut *self.state;
        if let Some(purge) = state.purge.as_mut().filter(|purge| purge.shards_done < shards) {
            purge.shards_done += 1;
            state.next_shard = (state.next_shard + 1) % shards;
            return Some(state.next_shard);
        }
        (state.purge, state.has_runner) = (None, false);
        self.publish();
        None
    }

    /// Leaves the purge to the calls, and to the next runner, which starts it over.
    pub(super) fn stop_running(&mut self) {
        self.state.has_runner = false;
        self.state.purge.iter_mut().for_each(|purge| purge.shards_done = 0);
    }

    pub(super) fn purge(&self) -> Option<Purge> {
        self.state.purge
    }

    /// In this order: whoever sees a later `lapses_at` also sees the purge that allowed it.
    fn publish(&self) {
        let (trust, state) = (self.trust, &*self.state);
        let lapses_at = state.lapses_at();
        trust.is_proved.store(state.feeds.iter().all(|feed| feed.proved_until.is_some()), SeqCst);
        trust.good_until.store(if state.purge.is_some() { 0 } else { lapses_at }, SeqCst);
        trust.purges_begun.store(state.purges_begun, SeqCst);
        trust.lapses_at.store(lapses_at, SeqCst);
    }
}

impl Trust {
    /// With no feed, it holds for ever.
    pub(super) fn new() -> Self {
        Self {
            good_until: AtomicU64::new(Tick::MAX),
            lapses_at: AtomicU64::new(Tick::MAX),
            purges_begun: AtomicU32::new(0),
            is_proved: AtomicBool::new(true),
            state: Mutex::default(),
        }
    }

    pub(crate) fn lock(&self) -> TrustGuard<'_> {
        TrustGuard { trust: self, state: self.state.lock() }
    }

    /// Whether every shard may be used as it is.
    #[inline(always)]
    pub(super) fn holds(&self, now: Tick) -> bool {
        now < self.good_until.load(SeqCst)
    }

    /// Whether a shard may be used that has had the purge with this number.
    pub(super) fn holds_after(&self, purge: u32, now: Tick) -> bool {
        now < self.lapses_at.load(SeqCst) && purge == self.purges_begun()
    }

    pub(crate) fn is_proved(&self) -> bool {
        self.is_proved.load(SeqCst)
    }

    /// A value that was fetched before this number changed must not be stored. Whoever compares it
    /// under the shard's lock either sees the change, or stores in time for the purge.
    pub(crate) fn purges_begun(&self) -> u32 {
        self.purges_begun.load(SeqCst)
    }
}
