//! Whether a table's entries may be served, when they can be invalidated from outside the process.
//!
//! Such invalidations come by *feeds*, each of which keeps proving that it has missed none. When a
//! proof ends or comes back, or an invalidation is about the whole table, a *wipe* begins. From
//! that moment no entry that the table held is served: see `wipe`.
#![cfg_attr(not(feature = "shared"), allow(dead_code, reason = "no table has a feed"))]

use std::sync::atomic::Ordering::SeqCst;

use crate::clock::{NEVER, Tick};
use crate::sync::{AtomicBool, AtomicU32, AtomicU64, Mutex, MutexGuard};

/// The atomics repeat what calls need of the state, so that they take no lock.
pub(crate) struct Trust {
    /// `lapses_at`, or 0 during a wipe. It is all that most calls read.
    good_until: AtomicU64,
    /// Calls check this themselves, so that a feed's stalled task cannot leave entries trusted.
    lapses_at: AtomicU64,
    wipes_begun: AtomicU32,
    is_proved: AtomicBool,
    state: Mutex<TrustState>,
}

#[derive(Default)]
pub(crate) struct TrustState {
    feeds: Vec<FeedState>,
    wipes_begun: u32,
    last_wipe_began: Tick,
    /// The wipe that is under way. One that begins meanwhile takes its place.
    wipe: Option<Wipe>,
    /// Someone is taking the wipe through the shards.
    has_runner: bool,
    /// It goes round, so that wipes in quick succession still reach every shard.
    next_shard: usize,
}

struct FeedState {
    proved_until: Option<Tick>,
    /// The time between wipes while it has no proof.
    unproved_life: Tick,
}

#[derive(Clone, Copy)]
pub(super) struct Wipe {
    pub(super) number: u32,
    /// Entries count as expired since then, and so may still answer under `stale_if_error`. With
    /// `None` they are deleted.
    pub(super) stale_since: Option<Tick>,
    shards_done: usize,
}

/// What an edit of the state leaves to do once no lock is held.
#[must_use]
pub(crate) struct FollowUp {
    pub(super) must_run_wipe: bool,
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
        if !is_regained {
            return None;
        }
        // What was stored with no proof may have missed an invalidation.
        self.begin_wipe(now, None);
        Some(FeedNews::Live)
    }

    pub(crate) fn disprove(&mut self, feed: usize, now: Tick) -> Option<FeedNews> {
        let since = now.min(self.lapses_at());
        self.feeds[feed].proved_until.take()?;
        self.begin_wipe(now, Some(since));
        Some(FeedNews::Lost)
    }

    /// Begins the wipe that the passing of time has made due, if it has.
    pub(super) fn note_lapse(&mut self, now: Tick) -> Option<FeedNews> {
        if now < self.lapses_at() {
            return None;
        }
        // An idle table may come to this long after the lapse.
        self.begin_wipe(now, Some(self.lapses_at()));
        let lapse = |feed: &mut FeedState| feed.proved_until.take_if(|until| *until <= now);
        (self.feeds.iter_mut().filter_map(lapse).count() > 0).then_some(FeedNews::Lost)
    }

    /// A wipe that is under way starts over, and keeps only the stale values that both would.
    pub(crate) fn begin_wipe(&mut self, now: Tick, stale_since: Option<Tick>) {
        let stale_since = self.wipe.map_or(stale_since, |last| last.stale_since.min(stale_since));
        self.wipes_begun = self.wipes_begun.wrapping_add(1);
        self.last_wipe_began = now;
        self.wipe = Some(Wipe { number: self.wipes_begun, stale_since, shards_done: 0 });
    }

    fn lapses_at(&self) -> Tick {
        let end = |feed: &FeedState| match (feed.proved_until, feed.unproved_life) {
            (Some(until), _) => until,
            (None, NEVER) => NEVER,
            (None, life) => self.last_wipe_began + life,
        };
        self.feeds.iter().map(end).filter(|end| *end != NEVER).min().unwrap_or(Tick::MAX)
    }
}

/// No shard can be wiped, and so none can be used during a wipe, while this is held.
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
        let must_run_wipe = self.state.wipe.is_some() && !self.state.has_runner;
        self.state.has_runner |= must_run_wipe;
        self.publish();
        FollowUp { must_run_wipe, news }
    }

    /// The runner's next shard. The wipe ends with the call after its last one.
    pub(super) fn next_shard(&mut self, shards: usize) -> Option<usize> {
        let state = &mut *self.state;
        if let Some(wipe) = state.wipe.as_mut().filter(|wipe| wipe.shards_done < shards) {
            wipe.shards_done += 1;
            state.next_shard = (state.next_shard + 1) % shards;
            return Some(state.next_shard);
        }
        (state.wipe, state.has_runner) = (None, false);
        self.publish();
        None
    }

    /// Leaves the wipe to the calls, and to the next runner, which starts it over.
    pub(super) fn stop_running(&mut self) {
        self.state.has_runner = false;
        self.state.wipe.iter_mut().for_each(|wipe| wipe.shards_done = 0);
    }

    pub(super) fn wipe(&self) -> Option<Wipe> {
        self.state.wipe
    }

    /// In this order: whoever sees a later `lapses_at` also sees the wipe that allowed it.
    fn publish(&self) {
        let (trust, state) = (self.trust, &*self.state);
        let lapses_at = state.lapses_at();
        trust.is_proved.store(state.feeds.iter().all(|feed| feed.proved_until.is_some()), SeqCst);
        trust.good_until.store(if state.wipe.is_some() { 0 } else { lapses_at }, SeqCst);
        trust.wipes_begun.store(state.wipes_begun, SeqCst);
        trust.lapses_at.store(lapses_at, SeqCst);
    }
}

impl Trust {
    /// With no feed, it holds for ever.
    pub(super) fn new() -> Self {
        Self {
            good_until: AtomicU64::new(Tick::MAX),
            lapses_at: AtomicU64::new(Tick::MAX),
            wipes_begun: AtomicU32::new(0),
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

    /// Whether a shard may be used that has had the wipe with this number.
    pub(super) fn holds_after(&self, wipe: u32, now: Tick) -> bool {
        now < self.lapses_at.load(SeqCst) && wipe == self.wipes_begun()
    }

    pub(crate) fn is_proved(&self) -> bool {
        self.is_proved.load(SeqCst)
    }

    /// A value that was fetched before this number changed must not be stored. Whoever compares it
    /// under the shard's lock either sees the change, or stores in time for the wipe.
    pub(crate) fn wipes_begun(&self) -> u32 {
        self.wipes_begun.load(SeqCst)
    }
}
