//! The loads that led to the running code, and the flights that they wait for. From these come
//! the answers to three questions: is a load nested, is it a cycle, and would it wait for ever?

use std::any::Any;
use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};
use std::mem::{ManuallyDrop, swap};
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use scopeguard::guard;
use smallvec::SmallVec;
use tokio::task;

use crate::engine::{Flight, KeyLock};
use crate::{Key, Value};

/// A chain, and the task that it belongs to: a sync init may run other tasks on its thread.
type Current = (Chain, Option<task::Id>);

// It holds a chain only during a poll. With no destructor, it works while its thread ends.
thread_local!(static CURRENT: RefCell<ManuallyDrop<Current>> = const {
    RefCell::new(ManuallyDrop::new((Chain(None), None)))
});

fn with_current<R>(work: impl FnOnce(&mut Current) -> R) -> R {
    #[cfg(test)]
    if crate::sync::explore::is_exploring() {
        // Shuttle's threads share one real thread, and so its thread-locals.
        shuttle::thread_local!(static EXPLORED: RefCell<Current> = RefCell::default());
        return EXPLORED.with(|current| work(&mut current.borrow_mut()));
    }
    CURRENT.with_borrow_mut(|current| work(current))
}

type TableId = usize;

#[derive(Clone, Default)]
pub(crate) struct Chain(Option<Arc<Step>>);

/// In place of a table, for a step that loads nothing.
const NO_TABLE: TableId = 0;

/// A search that follows this many waits gives up, and leaves a circle to `load_timeout`.
/// Otherwise each link of a long chain would search all the others.
const SEARCHED_WAITS: usize = 256;

/// One load or `compute`. For a load, `Of` is its `Keys`, of whatever type.
pub(super) struct Step<Of: ?Sized = dyn Any + Send + Sync> {
    table: TableId,
    /// It loads several keys, so what it waits for may be needed by only one of them.
    is_merged: bool,
    /// It is merged, or a merged batch waits for it.
    holds_up_a_batch: AtomicBool,
    /// The loads that it started may outlive it.
    has_ended: AtomicBool,
    /// The flights that it has joined, itself or through a nested load.
    waits: Mutex<Vec<Weak<Wait>>>,
    parent: Chain,
    /// A merged batch has no one parent. These are the tables that its callers' chains load for.
    callers_tables: Box<[TableId]>,
    keys: Of,
}

/// On whose behalf a load runs.
pub(super) struct Callers {
    parent: Chain,
    tables: Box<[TableId]>,
}

impl Callers {
    pub(super) fn one(parent: Chain) -> Self {
        Self { parent, tables: Box::default() }
    }

    /// Callers that share one chain are its step's parent. Others are linked to it by their waits.
    pub(super) fn merged<'a>(first: &'a Chain, others: impl Iterator<Item = &'a Chain>) -> Self {
        let mut tables = BTreeSet::new();
        let mut have_one_chain = true;
        for other in others.filter(|other| other.address() != first.address()) {
            have_one_chain = false;
            tables.extend(other.tables());
        }
        if !have_one_chain {
            tables.extend(first.tables());
        }
        let parent = if have_one_chain { first.clone() } else { Chain::default() };
        Self { parent, tables: tables.into_iter().collect() }
    }
}

pub(super) struct Keys<K> {
    list: SmallVec<[K; 1]>,
    /// Made when a nested load first asks.
    set: OnceLock<HashSet<K>>,
}

impl<K: Key> Step<Keys<K>> {
    /// A load of `keys`, whose callers wait at `flights`.
    pub(super) fn new<'a, V: Value>(
        callers: Callers,
        table: TableId,
        keys: SmallVec<[K; 1]>,
        flights: impl IntoIterator<Item = &'a Flight<V>>,
    ) -> Arc<Self> {
        let is_merged = keys.len() > 1;
        let step = Step::of(callers, table, is_merged, Keys { list: keys, set: OnceLock::new() });
        for flight in flights {
            *flight.step.lock() = Some(Arc::downgrade(&step) as _);
            // Afterwards, so that either this sees a search's mark, or that search sees the step.
            if flight.holds_up_a_batch.load(Acquire) {
                step.holds_up_a_batch.store(true, Release);
            }
        }
        step
    }

    pub(super) fn keys(&self) -> &[K] {
        &self.keys.list
    }
}

impl Step<()> {
    pub(super) fn of_compute(parent: Chain) -> Arc<Self> {
        Self::of(Callers::one(parent), NO_TABLE, false, ())
    }
}

impl<Of: Any + Send + Sync> Step<Of> {
    fn of(callers: Callers, table: TableId, is_merged: bool, keys: Of) -> Arc<Self> {
        Arc::new(Self {
            table,
            is_merged,
            holds_up_a_batch: is_merged.into(),
            has_ended: false.into(),
            waits: Mutex::default(),
            parent: callers.parent,
            callers_tables: callers.tables,
            keys,
        })
    }

    /// Makes this the end of the current chain whenever `load` is polled.
    pub(super) fn run<'a, F: Future>(
        self: &Arc<Self>,
        mut load: Pin<&'a mut F>,
    ) -> impl Future<Output = F::Output> + Unpin + use<'a, F, Of> {
        let exchange = |own: &mut Current| with_current(|current| swap(current, own));
        let mut own = guard((Chain(Some(self.clone())), None), |(chain, _)| {
            chain.0.as_ref().inspect(|step| step.has_ended.store(true, Release));
        });
        std::future::poll_fn(move |cx| {
            own.1 = task::try_id();
            exchange(&mut own);
            let _leave = guard(&mut *own, exchange);
            load.as_mut().poll(cx)
        })
    }
}

/// A chain waits for a flight or a key's lock, of any table, for as long as this lives. The
/// function gives the step that it waits for. If asked to, it first marks a flight as holding up a
/// batch.
pub(super) struct Wait(Box<dyn Fn(bool) -> Option<Arc<Step>> + Send + Sync>);

/// A wait that would never end, since it leads back to the chain that waits.
pub(super) enum Circle {
    /// The user's own loads need each other.
    Direct,
    /// It is the merging that made the circle.
    ThroughABatch,
}

impl Chain {
    pub(super) fn current() -> Self {
        with_current(|(Self(last), owner)| {
            Self(last.as_ref().filter(|_| *owner == task::try_id()).cloned())
        })
    }

    fn running(&self) -> impl Iterator<Item = &Step> {
        let steps = std::iter::successors(self.0.as_deref(), |step| step.parent.0.as_deref());
        steps.filter(|step| !step.has_ended.load(Acquire))
    }

    fn address(&self) -> Option<usize> {
        self.0.as_ref().map(|last| Arc::as_ptr(last).addr())
    }

    fn tables(&self) -> impl Iterator<Item = TableId> {
        self.running().flat_map(|step| step.callers_tables.iter().copied().chain([step.table]))
    }

    /// Whether its last step is waiting for more than `count` loads at once.
    pub(super) fn waits_for_over(&self, count: usize) -> bool {
        let Some(last) = self.running().next() else { return false };
        let mut waits = last.waits.lock();
        let is_live = |wait: &Weak<Wait>| wait.strong_count() > 0;
        let is_over = waits.iter().rev().filter(|wait| is_live(wait)).nth(count).is_some();
        if !is_over {
            // So that the next call need not go through the ended ones again.
            waits.retain(is_live);
        }
        is_over
    }

    pub(super) fn is_in_a_load(&self) -> bool {
        self.running().next().is_some()
    }

    pub(crate) fn holds_up_a_batch(&self) -> bool {
        self.running().any(|step| step.holds_up_a_batch.load(Acquire))
    }

    pub(super) fn includes(&self, table: TableId) -> bool {
        self.tables().any(|own| own == table)
    }

    /// A merged batch does not count: it may need the key on behalf of another of its keys.
    pub(super) fn is_loading<K: Key>(&self, table: TableId, key: &K) -> bool {
        self.has(table, key, false)
    }

    pub(super) fn has_merged<K: Key>(&self, table: TableId, key: &K) -> bool {
        self.has(table, key, true)
    }

    fn has<K: Key>(&self, table: TableId, key: &K, merged: bool) -> bool {
        let steps = self.running().filter(|step| step.table == table && step.is_merged == merged);
        let mut loads = steps.filter_map(|step| step.keys.downcast_ref::<Keys<K>>());
        loads.any(|keys| match &keys.list[..] {
            [only] => only == key,
            many => keys.set.get_or_init(|| many.iter().cloned().collect()).contains(key),
        })
    }

    pub(super) fn wait_for_flight<K: Key, V: Value>(
        &self,
        flight: Arc<Flight<V>>,
    ) -> Result<Arc<Wait>, Circle> {
        self.wait_for(Wait(Box::new(move |marks| {
            if marks {
                flight.holds_up_a_batch.store(true, Release);
                flight.is_joined.store(true, SeqCst);
            }
            let step = flight.step.lock().as_ref()?.upgrade()?;
            Some(step.downcast::<Step<Keys<K>>>().ok()? as _)
        })))
    }

    pub(super) fn wait_for_lock(&self, lock: &Arc<KeyLock>) -> Result<Arc<Wait>, Circle> {
        // Weakly, since a key's lock leaves its table with its last strong reference.
        let lock = Arc::downgrade(lock);
        self.wait_for(Wait(Box::new(move |_| {
            let step = lock.upgrade()?.holder.lock().step.as_ref()?.upgrade()?;
            Some(step.downcast::<Step<()>>().ok()? as _)
        })))
    }

    /// Notes the wait, and then looks for a circle. So of two chains at once, one sees both waits.
    fn wait_for(&self, wait: Wait) -> Result<Arc<Wait>, Circle> {
        let wait = Arc::new(wait);
        for step in self.running() {
            let mut waits = step.waits.lock();
            if waits.len() == waits.capacity() {
                waits.retain(|wait| wait.strong_count() > 0);
                let live = waits.len();
                waits.reserve(live);
            }
            waits.push(Arc::downgrade(&wait));
        }
        match self.is_in_a_load().then(|| self.find_circle(&wait)).flatten() {
            Some(circle) => Err(circle),
            None => Ok(wait),
        }
    }

    /// A circle through a merged batch is our doing, and must always be found. Only a chain that
    /// holds up a batch can close one, so it searches to the end, and marks all that it reaches.
    fn find_circle(&self, wait: &Arc<Wait>) -> Option<Circle> {
        let marks = self.holds_up_a_batch();
        let mut waits_left = if marks { usize::MAX } else { SEARCHED_WAITS };
        let (mut open, mut seen) = (vec![(wait.clone(), false)], HashSet::new());
        let mut circle = None;
        while let Some((next, passed_merged)) = open.pop() {
            let Some(step) = next.0(marks).filter(|step| !step.has_ended.load(Acquire)) else {
                continue;
            };
            if marks {
                step.holds_up_a_batch.store(true, Release);
            }
            let passed_merged = passed_merged || step.is_merged;
            if self.running().any(|own| std::ptr::addr_eq(own, &*step)) {
                if passed_merged {
                    return Some(Circle::ThroughABatch);
                }
                circle = Some(Circle::Direct);
            } else if seen.insert((Arc::as_ptr(&step).addr(), passed_merged)) {
                let waits = step.waits.lock();
                let newest = &waits[waits.len().saturating_sub(waits_left)..];
                waits_left -= newest.len();
                open.extend(
                    newest.iter().filter_map(|wait| Some((wait.upgrade()?, passed_merged))),
                );
            }
        }
        circle
    }
}

impl Drop for Chain {
    /// A loop, since recursion down a long chain would overflow the stack.
    fn drop(&mut self) {
        while let Some(last) = self.0.take().filter(|step| Arc::strong_count(step) == 1) {
            self.0.clone_from(&last.parent.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const TABLE: TableId = 1;

    /// Runs a load of `key`, and keeps its chain as a nested load that outlived it would.
    fn finished_load(parent: &Chain, key: u64) -> Chain {
        let load = std::pin::pin!(async {
            assert!(Chain::current().is_loading(TABLE, &key));
            Chain::current()
        });
        let step = Step::new::<()>(Callers::one(parent.clone()), TABLE, [key].into(), []);
        step.run(load).now_or_never().unwrap()
    }

    #[test]
    fn a_load_that_has_ended_is_no_part_of_a_cycle() {
        let chain = finished_load(&Chain::default(), 7);
        assert!(!chain.is_loading(TABLE, &7u64));
        assert!(!chain.includes(TABLE));
    }

    #[test]
    fn a_chain_far_deeper_than_the_stack_is_freed() {
        let first = finished_load(&Chain::default(), 0);
        let root = Arc::downgrade(first.0.as_ref().unwrap());
        drop((1..100_000).fold(first, |chain, key| finished_load(&chain, key)));
        assert_eq!(root.strong_count(), 0);
    }
}
