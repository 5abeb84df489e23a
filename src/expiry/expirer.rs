//! The task that reclaims a table's due entries, and its start and restart.
//!
//! Each shard says when it is next due, and whoever moves that earlier rings the bell afterwards.
//! A ring is kept until the task next waits, and the task reads every shard's time before each
//! wait, so no wake-up is lost.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use tokio::runtime::{self, Handle};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::alarms::Alarms;
use crate::clock::{Clock, Tick, has_timers};
use crate::sync::{AtomicBool, Mutex};
use crate::tasks::Tasks;

/// Timers handled under one hold of a shard's lock, and so the longest that a reader waits.
const BATCH: usize = 256;
/// Timers handled between yields.
const SLICE: usize = 1_024;

/// The table, as its expirer sees it.
pub(crate) trait Reap: Send + Sync + 'static {
    /// When each shard must next be looked at. Other timed work takes a number as a shard does.
    fn due_times(&self) -> impl ExactSizeIterator<Item = Tick> + Clone;
    /// Handles up to `limit` of a shard's due timers. It gives `limit` if there may be more.
    fn reap(&self, shard: usize, limit: usize) -> usize;
}

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Stopped,
    Running,
    /// It cannot run on this runtime, which has no timers or has ended.
    Barred(runtime::Id),
}

pub(crate) struct Expirer {
    table: Arc<str>,
    clock: Clock,
    workers: usize,
    bell: Notify,
    /// There have been deadlines, and no task is running.
    missing: AtomicBool,
    status: Mutex<Status>,
}

impl Expirer {
    pub(crate) fn new(table: Arc<str>, clock: Clock, workers: usize) -> Arc<Self> {
        let (bell, missing) = Default::default();
        Arc::new(Self { table, clock, workers, bell, missing, status: Mutex::new(Status::Stopped) })
    }

    #[inline]
    pub(crate) fn is_missing(&self) -> bool {
        self.missing.load(SeqCst)
    }

    pub(crate) fn is_running(&self) -> bool {
        *self.status.lock() == Status::Running
    }

    /// Has the task read the shards' times again, and starts it if none is running.
    #[inline(never)]
    pub(crate) fn wake(self: &Arc<Self>, table: &Weak<impl Reap>, tasks: &Tasks) {
        self.bell.notify_one();
        let mut status = self.status.lock();
        if *status == Status::Running {
            return;
        }
        let runtime = tasks.runtime().filter(|runtime| *status != Status::Barred(runtime.id()));
        self.missing.store(runtime.is_none(), SeqCst);
        let Some(runtime) = runtime else { return };
        *status = Status::Running;
        // A runtime that has shut down drops the task inside `spawn`, and that takes this lock.
        drop(status);

        Clock::notice_runtime();
        // A table that was given its runtime has nowhere else to go.
        let then = tasks.pinned.as_ref().map_or(Status::Stopped, |only| Status::Barred(only.id()));
        tasks.spawn(&runtime, Run { expirer: self.clone(), then }.work(table.clone()));
    }
}

/// One run of the task. However it ends, the table learns of it.
struct Run {
    expirer: Arc<Expirer>,
    then: Status,
}

impl Run {
    /// The table is held only between awaits, so that the task never keeps it alive.
    async fn work(mut self, table: Weak<impl Reap>) {
        let (runtime, name) = (Handle::current(), &*self.expirer.table);
        if !has_timers() {
            self.then = Status::Barred(runtime.id());
            return tracing::error!(
                table = name,
                "the expirer needs a runtime with timers enabled"
            );
        }
        let most_helpers = self.expirer.workers.min(runtime.metrics().num_workers()) - 1;
        let (backlog, mut helpers) = (Backlog::default(), JoinSet::new());
        let mut alarms = Alarms::Dormant(None);
        while let Some(held) = table.upgrade() {
            alarms.follow(held.due_times(), &self.expirer.clock);
            drop(held);
            let first = tokio::select! {
                biased;
                shard = alarms.next() => shard,
                () = self.expirer.bell.notified() => None,
            };
            let Some(first) = first else { continue };
            backlog.lock().extend(std::iter::successors(Some(first), |_| alarms.try_next()));
            while reap_slice(&table, &backlog) {
                while helpers.try_join_next().is_some() {}
                if helpers.len() < most_helpers && backlog.lock().len() > 1 {
                    tracing::debug!(table = name, "sharing an expiry backlog with a helper");
                    helpers.spawn(help(table.clone(), backlog.clone()));
                }
                tokio::task::yield_now().await;
            }
        }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let mut status = self.expirer.status.lock();
        *status = self.then;
        self.expirer.missing.store(true, SeqCst);
    }
}

/// The shards that are due, and that no worker has taken.
type Backlog = Arc<Mutex<VecDeque<usize>>>;

async fn help(table: Weak<impl Reap>, backlog: Backlog) {
    while reap_slice(&table, &backlog) {
        tokio::task::yield_now().await;
    }
}

/// Says whether there may be more to do.
fn reap_slice(table: &Weak<impl Reap>, backlog: &Backlog) -> bool {
    let (Some(table), mut handled) = (table.upgrade(), 0) else { return false };
    while handled < SLICE {
        let Some(shard) = backlog.lock().pop_front() else { return false };
        let mut timers = BATCH;
        while timers == BATCH && handled < SLICE {
            timers = table.reap(shard, BATCH);
            handled += timers.max(1);
        }
        if timers == BATCH {
            // To the front, while its memory is still in the processor's cache.
            backlog.lock().push_front(shard);
        }
    }
    true
}
