//! The shards that are due, shared between the expirer and its short-lived helpers.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use super::Reap;
use crate::expiry::Schedule;
use crate::sync::{AtomicBool, AtomicUsize, Mutex};

/// Records handled under one hold of a shard's lock, and so the longest that a reader waits.
const BATCH: usize = 256;
/// Records handled between yields.
const SLICE: usize = 1_024;

pub(super) struct Backlog {
    waiting: Mutex<VecDeque<usize>>,
    /// Per shard: it is waiting, or a worker has it.
    held: Box<[AtomicBool]>,
    /// Only the expirer takes from this.
    free_helpers: AtomicUsize,
}

impl Backlog {
    pub(super) fn new(schedule: &Schedule, helpers: usize) -> Self {
        Self {
            waiting: Mutex::default(),
            held: schedule.times().map(|_| AtomicBool::new(false)).collect(),
            free_helpers: AtomicUsize::new(helpers),
        }
    }

    pub(super) fn holds(&self, shard: usize) -> bool {
        self.held[shard].load(SeqCst)
    }

    pub(super) fn push(&self, shard: usize) {
        if !self.held[shard].swap(true, SeqCst) {
            self.waiting.lock().push_back(shard);
        }
    }

    /// Works for one slice, and says whether there may be more to do.
    pub(super) fn work(&self, table: &impl Reap) -> bool {
        let mut handled = 0;
        while handled < SLICE {
            let Some(shard) = self.waiting.lock().pop_front() else { return false };
            loop {
                let records = table.reap(shard, BATCH);
                handled += records.max(1);
                if records < BATCH {
                    self.held[shard].store(false, SeqCst);
                    break;
                }
                if handled >= SLICE {
                    // To the front, while its memory is still in the processor's cache.
                    self.waiting.lock().push_front(shard);
                    break;
                }
            }
        }
        true
    }

    /// Starts one more helper, if there is a shard for it and the cap allows.
    pub(super) fn recruit(self: &Arc<Self>, table: &Arc<impl Reap>) {
        if self.free_helpers.load(SeqCst) == 0 || self.waiting.lock().len() < 2 {
            return;
        }
        let Some(runtime) = table.tasks().runtime() else { return };
        tracing::debug!(table = table.name(), "sharing an expiry backlog with a helper");
        self.free_helpers.fetch_sub(1, SeqCst);
        table.tasks().spawn(&runtime, self.clone().help(Arc::downgrade(table)));
    }

    async fn help(self: Arc<Self>, table: Weak<impl Reap>) {
        let work = |table: Arc<_>| {
            let more = self.work(&*table);
            // The shards that it finished need their alarms set again.
            Reap::expirer(&*table).schedule.ring();
            more
        };
        while table.upgrade().is_some_and(work) {
            tokio::task::yield_now().await;
        }
        self.free_helpers.fetch_add(1, SeqCst);
    }
}
