//! Where loads wait: for a turn under `max_concurrent_loads`, and for others to share a batch.
//!
//! A waiting load has no task and no timer. All have the same timeout, so one timekeeper on each
//! runtime that has queued loads is enough: it sleeps until the first of them runs out of time.
//! A batch is made only as it takes its turn, so it goes on filling until then.

mod lane;

use std::any::Any;
use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use scopeguard::{ScopeGuard, guard};
use tokio::runtime;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::pace::cooperate;
use crate::sync::{AtomicU64, Mutex, MutexGuard};
use lane::LaneId;

/// In place of a place in the queue: the load must not wait.
const URGENT: u64 = u64::MAX;

pub(crate) trait Queued: Any + Send {
    /// For each of its keys, where that key's callers look for its place in the queue.
    fn places(&self) -> Vec<&AtomicU64>;
    /// Tells it that no turn was free. From then on it may be deserted.
    fn hold_back(&mut self);
    /// Withdraws the keys that nobody waits for, and says whether that was all of them.
    fn is_deserted(&mut self) -> bool;
    /// Where it is to run, and how long it has until it times out.
    fn schedule(&self) -> (runtime::Id, Duration);
    /// Starts it in one batch with `others`, which have its type.
    fn start(self: Box<Self>, others: Vec<Box<dyn Queued>>, turn: Option<Turn>);
}

type Lane = lane::Lane<Box<dyn Queued>>;

#[derive(Clone, Copy)]
pub(crate) struct Merging {
    pub(crate) window: Duration,
    pub(crate) max_keys: usize,
}

pub(crate) struct LoadQueue {
    line: Mutex<Line>,
    merging: Option<Merging>,
}

#[derive(Default)]
struct Line {
    free_turns: usize,
    last_place: u64,
    /// At most two for each runtime.
    lanes: Vec<Lane>,
    /// A start that fails gives its turn back at once, and must not start the next from inside.
    is_starting: bool,
    has_timekeeper: HashSet<runtime::Id>,
}

impl Line {
    fn lane(&mut self, id: LaneId) -> &mut Lane {
        let found = self.lanes.iter().position(|lane| lane.id == id);
        let at = found.unwrap_or_else(|| {
            self.lanes.push(Lane::new(id));
            self.lanes.len() - 1
        });
        &mut self.lanes[at]
    }

    fn lane_with(&mut self, place: u64) -> Option<&mut Lane> {
        self.lanes.iter_mut().find_map(|lane| lane.get_mut(place).is_some().then_some(lane))
    }

    /// The lane of the load that has waited longest, among those that need nothing but a turn.
    fn next_ready(&self) -> Option<LaneId> {
        let ready = self.lanes.iter().filter_map(|lane| Some((lane.ready()?, lane.id)));
        ready.min_by_key(|(place, _)| *place).map(|(_, id)| id)
    }
}

/// The right to run one load or batch. Dropping it passes it on.
pub(crate) struct Turn(Weak<LoadQueue>, LaneId);

impl LoadQueue {
    pub(crate) fn new(turns: usize, merging: Option<Merging>) -> Arc<Self> {
        Arc::new(Self { line: Mutex::new(Line { free_turns: turns, ..Line::default() }), merging })
    }

    /// Starts the load or queues it. `spawn` runs a timer's task on the load's runtime.
    pub(crate) fn enter(
        self: &Arc<Self>,
        mut load: Box<dyn Queued>,
        may_merge: bool,
        spawn: impl Fn(BoxFuture<'static, ()>),
    ) {
        let (merging, (runtime, _)) = (self.merging.filter(|_| may_merge), load.schedule());
        let id = LaneId { runtime, max_keys: merging.map(|merging| merging.max_keys) };
        let mut line = self.line.lock();
        if line.free_turns == 0 {
            load.hold_back();
        } else if line.next_ready().is_none() && !line.lane(id).is_gathering() {
            let turn = self.take_turn(&mut line, id);
            drop(line);
            return load.start(Vec::new(), Some(turn));
        }
        line.last_place += 1;
        let (place, places) = (line.last_place, load.places());
        let (keys, may_wait) =
            (places.len(), places.iter().all(|known| known.swap(place, SeqCst) != URGENT));
        // Its callers may have left before it had a place for them to find.
        if !may_wait || load.is_deserted() {
            drop(line);
            return load.start(Vec::new(), None);
        }
        let window = line.lane(id).push(place, load, keys).zip(merging);
        let needs_timekeeper = line.has_timekeeper.insert(runtime);
        self.start_ready(line);
        if let Some((is_over, merging)) = window {
            spawn(self.clone().window(id, merging.window, is_over).boxed());
        }
        if needs_timekeeper {
            spawn(self.clone().timekeeper(runtime).boxed());
        }
    }

    fn take_turn(self: &Arc<Self>, line: &mut Line, id: LaneId) -> Turn {
        line.free_turns -= 1;
        line.lane(id).running += 1;
        Turn(Arc::downgrade(self), id)
    }

    fn start_ready<'a>(self: &'a Arc<Self>, mut line: MutexGuard<'a, Line>) {
        if std::mem::replace(&mut line.is_starting, true) {
            return;
        }
        while line.free_turns > 0
            && let Some(id) = line.next_ready()
            && let Some((first, others)) = line.lane(id).take_batch()
        {
            let turn = self.take_turn(&mut line, id);
            drop(line);
            first.start(others, Some(turn));
            line = self.line.lock();
        }
        line.is_starting = false;
        line.lanes.retain(|lane| lane.running > 0 || lane.first().is_some());
    }

    /// Starts a load with no turn, now or when it enters, since one that has a turn waits for it.
    pub(crate) fn hurry(&self, place: &AtomicU64) {
        let mut line = self.line.lock();
        let place = place.swap(URGENT, SeqCst);
        let load = line.lane_with(place).and_then(|lane| lane.remove(place));
        drop(line);
        load.into_iter().for_each(|load| load.start(Vec::new(), None));
    }

    /// Lets a load go without waiting for more company. It still needs a turn.
    pub(crate) fn end_window_of(self: &Arc<Self>, place: &AtomicU64) {
        let mut line = self.line.lock();
        line.lane_with(place.load(SeqCst)).map(Lane::end_window);
        self.start_ready(line);
    }

    pub(crate) fn drop_if_deserted(&self, place: &AtomicU64) {
        let (mut line, place) = (self.line.lock(), place.load(SeqCst));
        let remove =
            |lane: &mut Lane| lane.get_mut(place)?.is_deserted().then(|| lane.remove(place));
        let load = line.lane_with(place).and_then(remove);
        drop((line, load));
    }

    /// A task that ends a lane's window after `span`, unless it `is_over` by then.
    fn window(
        self: Arc<Self>,
        id: LaneId,
        span: Duration,
        is_over: CancellationToken,
    ) -> impl Future<Output = ()> {
        let opened = Instant::now();
        async move {
            is_over.run_until_cancelled(sleep(span.saturating_sub(opened.elapsed()))).await;
            let mut line = self.line.lock();
            if !is_over.is_cancelled() {
                line.lane(id).end_window();
                self.start_ready(line);
            }
        }
    }

    /// A task that starts the loads that are out of time, so that they fail. If its runtime ends
    /// first, the loads that were to run there are dropped.
    fn timekeeper(self: Arc<Self>, runtime: runtime::Id) -> impl Future<Output = ()> {
        let queue = guard(self, move |queue| drop(queue.take_loads_of(runtime)));
        async move {
            while let Some((left, place)) = queue.first_or_resign(runtime) {
                match left {
                    Duration::ZERO => queue.hurry(&AtomicU64::new(place)),
                    _ => sleep(left).await,
                }
                cooperate().await;
            }
            ScopeGuard::into_inner(queue);
        }
    }

    /// The time left and the place of the runtime's first load. With none, its timekeeper is done.
    fn first_or_resign(&self, runtime: runtime::Id) -> Option<(Duration, u64)> {
        let mut line = self.line.lock();
        let firsts =
            line.lanes.iter().filter(|lane| lane.id.runtime == runtime).flat_map(Lane::first);
        let first = firsts.map(|(place, load)| (load.schedule().1, place)).min();
        if first.is_none() {
            line.has_timekeeper.remove(&runtime);
        }
        first
    }

    fn take_loads_of(&self, runtime: runtime::Id) -> Vec<Box<dyn Queued>> {
        let (mut line, mut loads) = (self.line.lock(), Vec::new());
        line.has_timekeeper.remove(&runtime);
        for lane in line.lanes.iter_mut().filter(|lane| lane.id.runtime == runtime) {
            loads.extend(std::iter::from_fn(|| lane.remove(lane.first()?.0)));
        }
        loads
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let Some(queue) = self.0.upgrade() else { return };
        let mut line = queue.line.lock();
        line.free_turns += 1;
        let lane = line.lane(self.1);
        lane.running -= 1;
        lane.end_window();
        queue.start_ready(line);
    }
}
