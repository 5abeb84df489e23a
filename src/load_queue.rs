//! Where loads wait for their turn under `max_concurrent_loads`.
//!
//! A waiting load has no task and no timer. Those ahead of it began earlier and have the same
//! timeout, so its turn comes by its own deadline at the latest.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use crate::sync::{AtomicU64, Mutex};

/// In place of a place in the queue: the load must not wait.
const URGENT: u64 = u64::MAX;

pub(crate) trait Queued: Send {
    /// For each of its keys, where that key's callers look for its place in the queue.
    fn places(&self) -> Vec<&AtomicU64>;
    /// Withdraws the keys that nobody waits for, and says whether that was all of them.
    fn is_deserted(&self) -> bool;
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
}

/// The right to run one load. Dropping it passes it on.
pub(crate) struct Turn(Weak<LoadQueue>);

impl LoadQueue {
    pub(crate) fn new(turns: usize) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Line { free_turns: turns, ..Line::default() })))
    }

    pub(crate) fn enter(self: &Arc<Self>, load: Box<dyn Queued>) {
        let mut line = self.0.lock();
        let mut turn = None;
        if line.free_turns > 0 && line.waiting.is_empty() {
            line.free_turns -= 1;
            turn = Some(Turn(Arc::downgrade(self)));
        } else {
            line.last_place += 1;
            let place = line.last_place;
            if load.places().iter().all(|known| known.swap(place, SeqCst) != URGENT) {
                line.waiting.insert(place, load);
                return;
            }
        }
        drop(line);
        load.start(turn);
    }

    /// Starts a load with no turn, now or when it enters, since one that has a turn waits for it.
    pub(crate) fn hurry(&self, place: &AtomicU64) {
        let load = self.0.lock().waiting.remove(&place.swap(URGENT, SeqCst));
        load.into_iter().for_each(|load| load.start(None));
    }

    pub(crate) fn drop_if_deserted(&self, place: &AtomicU64) {
        let (mut line, place) = (self.0.lock(), place.load(SeqCst));
        let is_deserted = line.waiting.get(&place).is_some_and(|load| load.is_deserted());
        let load = is_deserted.then(|| line.waiting.remove(&place));
        drop((line, load));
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
