//! Where loads wait for their turn under `max_concurrent_loads`.
//!
//! A waiting load has no task and no timer. All have the same timeout, so one timekeeper on each
//! runtime that has queued loads is enough: it sleeps until the first of them runs out of time.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use scopeguard::{ScopeGuard, guard};
use tokio::runtime;

use crate::pace::cooperate;
use crate::sync::{AtomicU64, Mutex};

/// In place of a place in the queue: the load must not wait.
const URGENT: u64 = u64::MAX;

pub(crate) trait Queued: Send {
    /// For each of its keys, where that key's callers look for its place in the queue.
    fn places(&self) -> Vec<&AtomicU64>;
    /// Withdraws the keys that nobody waits for, and says whether that was all of them.
    fn is_deserted(&mut self) -> bool;
    /// Where it is to run, and how long it has until it times out.
    fn schedule(&self) -> (runtime::Id, Duration);
    fn start(self: Box<Self>, turn: Option<Turn>);
}

pub(crate) struct LoadQueue(Mutex<Line>);

#[derive(Default)]
struct Line {
    free_turns: usize,
    last_place: u64,
    waiting: BTreeMap<u64, Box<dyn Queued>>,
    /// A start that fails gives its turn back at once, and must not start the next from inside.
    is_starting: bool,
    has_timekeeper: HashSet<runtime::Id>,
}

/// The right to run one load. Dropping it passes it on.
pub(crate) struct Turn(Weak<LoadQueue>);

impl LoadQueue {
    pub(crate) fn new(turns: usize) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Line { free_turns: turns, ..Line::default() })))
    }

    /// Starts the load or queues it. It says whether the load's runtime now needs a `timekeeper`.
    pub(crate) fn enter(self: &Arc<Self>, mut load: Box<dyn Queued>) -> bool {
        let mut line = self.0.lock();
        let mut turn = None;
        if line.free_turns > 0 && line.waiting.is_empty() {
            line.free_turns -= 1;
            turn = Some(Turn(Arc::downgrade(self)));
        } else {
            line.last_place += 1;
            let (place, (runtime, _)) = (line.last_place, load.schedule());
            let may_wait = load.places().iter().all(|known| known.swap(place, SeqCst) != URGENT);
            // Its callers may have left before it had a place for them to find.
            if may_wait && !load.is_deserted() {
                line.waiting.insert(place, load);
                return line.has_timekeeper.insert(runtime);
            }
        }
        drop(line);
        load.start(turn);
        false
    }

    /// Starts a load with no turn, now or when it enters, since one that has a turn waits for it.
    pub(crate) fn hurry(&self, place: &AtomicU64) {
        let load = self.0.lock().waiting.remove(&place.swap(URGENT, SeqCst));
        load.into_iter().for_each(|load| load.start(None));
    }

    pub(crate) fn drop_if_deserted(&self, place: &AtomicU64) {
        let (mut line, place) = (self.0.lock(), place.load(SeqCst));
        let is_deserted = line.waiting.get_mut(&place).is_some_and(|load| load.is_deserted());
        let load = is_deserted.then(|| line.waiting.remove(&place));
        drop((line, load));
    }

    /// A task that starts the loads that are out of time, so that they fail. If its runtime ends
    /// first, the loads that were to run there are dropped.
    pub(crate) fn timekeeper(self: Arc<Self>, runtime: runtime::Id) -> impl Future<Output = ()> {
        let queue = guard(self, move |queue| drop(queue.take_loads_of(runtime)));
        async move {
            while let Some((place, left)) = queue.first_or_resign(runtime) {
                match left {
                    Duration::ZERO => queue.hurry(&AtomicU64::new(place)),
                    _ => tokio::time::sleep(left).await,
                }
                cooperate().await;
            }
            ScopeGuard::into_inner(queue);
        }
    }

    /// The place and the time left of the first load. With none, the timekeeper is done.
    fn first_or_resign(&self, runtime: runtime::Id) -> Option<(u64, Duration)> {
        let mut line = self.0.lock();
        if line.waiting.is_empty() {
            line.has_timekeeper.remove(&runtime);
        }
        line.waiting.first_key_value().map(|(place, load)| (*place, load.schedule().1))
    }

    fn take_loads_of(&self, runtime: runtime::Id) -> BTreeMap<u64, Box<dyn Queued>> {
        let mut line = self.0.lock();
        line.has_timekeeper.remove(&runtime);
        let waiting = std::mem::take(&mut line.waiting).into_iter();
        let (taken, left) = waiting.partition(|(_, load)| load.schedule().0 == runtime);
        line.waiting = left;
        taken
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let Some(queue) = self.0.upgrade() else { return };
        let mut line = queue.0.lock();
        line.free_turns += 1;
        if std::mem::replace(&mut line.is_starting, true) {
            return;
        }
        while line.free_turns > 0
            && let Some((_, load)) = line.waiting.pop_first()
        {
            line.free_turns -= 1;
            drop(line);
            load.start(Some(Self(self.0.clone())));
            line = queue.0.lock();
        }
        line.is_starting = false;
    }
}
