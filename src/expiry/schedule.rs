//! Each shard's next due time: all that writers and the expirer share.
//!
//! A shard's time changes only under that shard's write lock. Whoever moves it earlier rings
//! afterwards. A ring is kept until the expirer next waits, and the expirer reads every time
//! after each wait, so no wake-up is lost.

use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::Notify;

use crate::clock::{NEVER, Tick};
use crate::sync::AtomicU64;

pub(crate) struct Schedule {
    shards: Box<[AtomicU64]>,
    /// No later than the earliest of `shards`, so that a writer can rule them all out at once.
    earliest: AtomicU64,
    bell: Notify,
}

impl Schedule {
    pub(super) fn new(shards: usize) -> Self {
        Self {
            shards: (0..shards).map(|_| AtomicU64::new(NEVER)).collect(),
            earliest: AtomicU64::new(NEVER),
            bell: Notify::new(),
        }
    }

    /// Says whether the time moved earlier, in which case the caller must ring.
    #[inline]
    pub(crate) fn set(&self, shard: usize, due: Tick) -> bool {
        let before = self.shards[shard].load(SeqCst);
        if due != before {
            self.shards[shard].store(due, SeqCst);
        }
        if due < before {
            self.earliest.fetch_min(due, SeqCst);
        }
        due < before
    }

    pub(crate) fn ring(&self) {
        self.bell.notify_one();
    }

    pub(crate) async fn rung(&self) {
        self.bell.notified().await;
    }

    pub(crate) fn times(&self) -> impl Iterator<Item = Tick> {
        self.shards.iter().map(|due| due.load(SeqCst))
    }

    #[inline]
    pub(crate) fn earliest(&self) -> Tick {
        self.earliest.load(SeqCst)
    }

    pub(crate) fn find_due_shard(&self, now: Tick) -> Option<usize> {
        // Reset first: a time set during the scan then lowers it again by itself.
        self.earliest.store(NEVER, SeqCst);
        let (due, shard) = self.times().zip(0..).min()?;
        self.earliest.fetch_min(due, SeqCst);
        (due <= now).then_some(shard)
    }
}
