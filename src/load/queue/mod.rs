//! Where loads wait: for a turn under `max_concurrent_loads`, and for others to share a batch.
//!
//! A waiting load has no task and no timer. All have the same timeout, so one timekeeper on each
//! runtime that has queued loads is enough: it sleeps until the first of them runs out of time.
//! A batch is made only as it takes its turn, so it goes on filling until then.

mod timers;
mod wait_list;

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::runtime::{self, Handle};

use crate::engine::WaitingLoads;
use crate::stalls::Stalls;
use crate::sync::{AtomicU64, Mutex, MutexGuard};
pub(crate) use wait_list::Nesting;
use wait_list::{Rank, WaitList, WaitListId};

/// In place of a place in the queue: the load must not wait.
const URGENT: u64 = u64::MAX;
/// The longest that a nested load waits for company, since the running batch may be waiting for it.
const NESTED_WINDOW: Duration = Duration::from_millis(1);

/// What the queue needs of the loads that it holds.
pub(crate) trait Queued: Sized + Send + 'static {
    /// For each of its keys, where that key's callers look for its place in the queue.
    fn places(&self) -> impl Iterator<Item = &AtomicU64>;
    /// Tells it that no turn was free. From then on it may be deserted.
    fn hold_back(&mut self);
    /// Withdraws the keys that nobody waits for, and says whether that was all of them.
    fn is_deserted(&mut self) -> bool;
    /// It is a miss, or a refresh that a miss has joined.
    fn is_awaited(&self) -> bool;
    fn runtime(&self) -> &Handle;
    /// How long it has until it times out.
    fn time_left(&self) -> Duration;
    /// Starts it in one batch with `others`.
    fn start(self, others: Vec<Self>, turn: Option<Turn<Self>>);
}

#[derive(Clone, Copy)]
pub(crate) struct Merging {
    pub(crate) window: Duration,
    pub(crate) max_keys: usize,
}

pub(crate) struct LoadQueue<L> {
    line: Mutex<Line<L>>,
    merging: Option<Merging>,
    stalls: Arc<Stalls>,
    weak: Weak<Self>,
}

struct Line<L> {
    turns: usize,
    last_place: u64,
    /// A few for each runtime. One stays for as long as it has a load, waiting or running.
    lists: Vec<WaitList<L>>,
    /// A start that fails gives its turn back at once, and must not start the next from inside.
    is_starting: bool,
    has_timekeeper: HashSet<runtime::Id>,
}

impl<L> Line<L> {
    fn new(turns: usize) -> Self {
        Self {
            turns,
            last_place: 0,
            lists: Vec::new(),
            is_starting: false,
            has_timekeeper: HashSet::new(),
        }
    }

    fn list(&mut self, id: WaitListId) -> Option<&mut WaitList<L>> {
        self.lists.iter_mut().find(|list| list.id == id)
    }

    /// Gives the index of the list, which is made if there is none.
    fn open_list(&mut self, id: WaitListId, runtime: &Handle) -> usize {
        self.lists.iter().position(|list| list.id == id).unwrap_or_else(|| {
            self.lists.push(WaitList::new(id, runtime.clone()));
            self.lists.len() - 1
        })
    }

    fn list_with(&mut self, place: u64) -> Option<&mut WaitList<L>> {
        self.lists.iter_mut().find_map(|list| list.get_mut(place).is_some().then_some(list))
    }

    fn has_free_turn(&self) -> bool {
        let counted = self.lists.iter().filter(|list| list.needs_turns() && !list.is_stalled);
        counted.map(|list| list.running).sum::<usize>() < self.turns
    }

    /// The index of the list whose load is the next that can start.
    fn next_ready(&self) -> Option<usize> {
        let has_free_turn = self.has_free_turn();
        let lists = self.lists.iter().zip(0..);
        let may_start = lists.filter(|(list, _)| has_free_turn || !list.needs_turns());
        let (_, index) =
            may_start.filter_map(|(list, index)| Some((list.ready()?, index))).min()?;
        Some(index)
    }
}

/// The right to run one load or batch. Dropping it passes it on.
pub(crate) struct Turn<L: Queued>(Weak<LoadQueue<L>>, WaitListId);

impl<L: Queued> LoadQueue<L> {
    pub(crate) fn new(turns: usize, merging: Option<Merging>, stalls: Arc<Stalls>) -> Arc<Self> {
        let line = Mutex::new(Line::new(turns));
        Arc::new_cyclic(|weak| Self { line, merging, stalls, weak: weak.clone() })
    }

    /// Starts the load or queues it. `spawn` runs a timer's task on the load's runtime.
    pub(crate) fn enter(
        self: &Arc<Self>,
        mut load: L,
        nesting: Nesting,
        may_merge: bool,
        spawn: impl Fn(BoxFuture<'static, ()>),
    ) {
        let merging = self.merging.filter(|_| may_merge);
        let runtime = load.runtime().id();
        let id = WaitListId { runtime, max_keys: merging.map(|merging| merging.max_keys), nesting };
        let mut line = self.line.lock();
        let index = line.open_list(id, load.runtime());
        // If it is still stalled, the next probe says so again.
        line.lists[index].is_stalled = false;
        if line.lists[index].needs_turns() && !line.has_free_turn() {
            load.hold_back();
        } else if line.next_ready().is_none() && !line.lists[index].is_gathering() {
            let turn = self.take_turn(&mut line.lists[index]);
            drop(line);
            return load.start(Vec::new(), Some(turn));
        }
        line.last_place += 1;
        let place = line.last_place;
        let keys = load.places().count();
        let may_wait = load.places().all(|known| known.swap(place, SeqCst) != URGENT);
        // Its callers may have left, or come, before it had a place for them to find.
        if !may_wait || load.is_deserted() {
            drop(line);
            return load.start(Vec::new(), None);
        }
        let rank = Rank::new(place, load.is_awaited());
        let window = line.lists[index].push(rank, load, keys).zip(merging);
        let needs_timekeeper = line.has_timekeeper.insert(runtime);
        self.start_ready(line);
        if let Some((is_over, Merging { window, .. })) = window {
            let span =
                if nesting == Nesting::Outermost { window } else { window.min(NESTED_WINDOW) };
            spawn(self.clone().window(id, span, is_over).boxed());
        }
        if needs_timekeeper {
            spawn(self.clone().timekeeper(runtime).boxed());
        }
    }

    fn take_turn(&self, list: &mut WaitList<L>) -> Turn<L> {
        list.running += 1;
        Turn(self.weak.clone(), list.id)
    }

    fn start_ready<'a>(&'a self, mut line: MutexGuard<'a, Line<L>>) {
        if std::mem::replace(&mut line.is_starting, true) {
            return;
        }
        while let Some(index) = line.next_ready()
            && let Some((first, others)) = line.lists[index].take_batch()
        {
            let turn = self.take_turn(&mut line.lists[index]);
            drop(line);
            first.start(others, Some(turn));
            line = self.line.lock();
        }
        line.is_starting = false;
        line.lists.retain(|list| !list.is_idle());
    }

    fn start_without_turn(mut line: MutexGuard<'_, Line<L>>, place: u64) {
        let load = line.list_with(place).and_then(|list| list.remove(place));
        drop(line);
        if let Some(load) = load {
            load.start(Vec::new(), None);
        }
    }
}

impl<L: Queued> WaitingLoads for LoadQueue<L> {
    fn merges(&self) -> bool {
        self.merging.is_some()
    }

    fn hurry(&self, place: &AtomicU64) {
        let mut line = self.line.lock();
        // One that needs no turn is only waiting for a moment, for company.
        if line.list_with(place.load(SeqCst)).is_none_or(|list| list.needs_turns()) {
            Self::start_without_turn(line, place.swap(URGENT, SeqCst));
        }
    }

    fn end_window_of(&self, place: &AtomicU64) {
        let mut line = self.line.lock();
        if let Some(list) = line.list_with(place.load(SeqCst))
            && list.id.nesting == Nesting::Outermost
        {
            list.end_window();
            self.start_ready(line);
        }
    }

    fn note_awaited(&self, place: &AtomicU64) {
        // The caller is counted already, so a load that enters later sees it.
        let place = place.load(SeqCst);
        if place != 0
            && let Some(list) = self.line.lock().list_with(place)
        {
            list.promote(place);
        }
    }

    fn drop_if_deserted(&self, place: &AtomicU64) {
        let mut line = self.line.lock();
        let place = place.load(SeqCst);
        let Some(list) = line.list_with(place) else { return };
        if list.get_mut(place).is_some_and(L::is_deserted) {
            let load = list.remove(place);
            // Dropping a load drops its keys, which is user code.
            drop(line);
            drop(load);
        }
    }
}

impl<L: Queued> Turn<L> {
    /// One more turn for the same batch, if one is free.
    pub(crate) fn another(&self) -> Option<Self> {
        let queue = self.0.upgrade()?;
        let mut line = queue.line.lock();
        let has_free_turn = line.has_free_turn();
        let list = line.list(self.1).filter(|list| has_free_turn || !list.needs_turns())?;
        Some(queue.take_turn(list))
    }
}

impl<L: Queued> Drop for Turn<L> {
    fn drop(&mut self) {
        let Some(queue) = self.0.upgrade() else { return };
        let mut line = queue.line.lock();
        if let Some(list) = line.list(self.1) {
            list.running -= 1;
            list.is_stalled = false;
            list.end_window();
        }
        queue.start_ready(line);
    }
}
