//! Whether a table's entries may be served, which is while its feed is proved live.
//!
//! When that changes, or an invalidation is about the whole table, a *sweep* removes the entries
//! shard by shard. Until it ends no read hits, and each removes what the table has of its own key.

use std::sync::atomic::Ordering::SeqCst;

use tokio::time::Instant;

use crate::clock::{NEVER, SECOND, Tick};
use crate::engine::Distrust;
use crate::sync::{AtomicBool, AtomicU64, Mutex};

/// The life of an entry that no invalidation can be relied on to remove.
pub(crate) const UNPROVED_LIFE: Tick = SECOND;

#[derive(Clone, Copy)]
pub(crate) enum Proof {
    Lost,
    /// Lost on purpose, which is no cause for a warning.
    Closed,
    /// No invalidation has been missed, and the feed may be relied on until then, or for ever.
    Until(Option<Instant>),
}

/// The atomics repeat what readers need of the state, so that a hit takes no lock.
pub(super) struct Trust {
    /// Readers check this themselves, so that a stalled feed task cannot leave entries trusted.
    good_until: AtomicU64,
    is_proved: AtomicBool,
    sweeps_begun: AtomicU64,
    state: Mutex<TrustState>,
}

#[derive(Default)]
pub(super) struct TrustState {
    /// With none, the entries that a sweep has left are short-lived, and may be served.
    pub(super) proved_until: Option<Tick>,
    sweep: Option<Sweep>,
    sweeps_begun: u64,
}

struct Sweep {
    distrust: Distrust,
    shards_done: usize,
}

impl TrustState {
    pub(super) fn distrust(&self) -> Option<Distrust> {
        self.sweep.as_ref().map(|sweep| sweep.distrust)
    }

    /// A sweep that is under way starts over, and keeps stale values only if both may.
    pub(super) fn begin_sweep(&mut self, since: Tick, keeps_stale: bool) {
        let keeps_stale = keeps_stale && self.distrust().is_none_or(|last| last.keeps_stale);
        self.sweep = Some(Sweep { distrust: Distrust { since, keeps_stale }, shards_done: 0 });
        self.sweeps_begun += 1;
    }

    /// The sweep ends with the call after its last shard.
    pub(super) fn next_shard(&mut self, shards: usize) -> Option<(usize, Distrust)> {
        self.sweep.take_if(|sweep| sweep.shards_done == shards);
        let sweep = self.sweep.as_mut()?;
        sweep.shards_done += 1;
        Some((sweep.shards_done - 1, sweep.distrust))
    }
}

impl Trust {
    pub(super) fn unproved() -> Self {
        Self {
            good_until: AtomicU64::new(Tick::MAX),
            is_proved: AtomicBool::new(false),
            sweeps_begun: AtomicU64::new(0),
            state: Mutex::default(),
        }
    }

    #[inline]
    pub(super) fn holds(&self, now: Tick) -> bool {
        now < self.good_until.load(SeqCst)
    }

    pub(super) fn longest_life(&self) -> Tick {
        if self.is_proved.load(SeqCst) { NEVER } else { UNPROVED_LIFE }
    }

    pub(super) fn sweeps_begun(&self) -> u64 {
        self.sweeps_begun.load(SeqCst)
    }

    /// Readers see the edit before a sweep can take its next shard.
    pub(super) fn edit<T>(&self, edit: impl FnOnce(&mut TrustState) -> T) -> T {
        let mut state = self.state.lock();
        let result = edit(&mut state);
        let good_until = match state.sweep {
            Some(_) => 0,
            None => state.proved_until.unwrap_or(Tick::MAX),
        };
        self.is_proved.store(state.proved_until.is_some(), SeqCst);
        self.good_until.store(good_until, SeqCst);
        self.sweeps_begun.store(state.sweeps_begun, SeqCst);
        result
    }

    pub(super) fn distrust(&self) -> Option<Distrust> {
        self.state.lock().distrust()
    }
}
