//! The loads that led to the running code, and the flights that they wait for. From these come
//! the answers to three questions: is a load nested, is it a cycle, and would it wait for ever?

use std::any::Any;
use std::cell::RefCell;
use std::collections::HashSet;
use std::mem::{ManuallyDrop, swap};
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use scopeguard::guard;
use smallvec::SmallVec;
use tokio::task;

use crate::engine::Flight;
use crate::{Key, Value};

/// A chain, and the task that it belongs to: a sync init may run other tasks on its thread.
type Current = (Chain, Option<task::Id>);

// It holds a chain only during a poll. With no destructor, it works while its thread ends.
thread_local!(static CURRENT: RefCell<ManuallyDrop<Current>> = const {
    RefCell::new(ManuallyDrop::new((Chain(None), None)))
});

type TableId = usize;

#[derive(Clone, Default)]
pub(crate) struct Chain(Option<Arc<Step>>);

/// One load. `Of` is its `Keys`, of whatever type.
pub(super) struct Step<Of: ?Sized = dyn Any + Send + Sync> {
    table: TableId,
    /// It is a batch of keys that several callers need.
    is_merged: bool,
    /// It is merged, or a merged batch waits for it.
    holds_up_a_batch: AtomicBool,
    /// The loads that it started may outlive it.
    has_ended: AtomicBool,
    /// The flights that it has joined, itself or through a nested load.
    waits: Mutex<Vec<Weak<Wait>>>,
    parent: Chain,
    keys: Of,
}

pub(super) struct Keys<K> {
    list: SmallVec<[K; 1]>,
    /// Made when a nested load first asks.
    set: OnceLock<HashSet<K>>,
}

impl<K: Key> Step<Keys<K>> {
    /// A load of `keys`, whose callers wait at `flights`.
    pub(super) fn new<'a, V: Value>(
        parent: Chain,
        table: TableId,
        keys: SmallVec<[K; 1]>,
        flights: impl IntoIterator<Item = &'a Flight<V>>,
        is_merged: bool,
    ) -> Arc<Self> {
        let (has_ended, waits, set) = Default::default();
        let is_merged = is_merged || keys.len() > 1 && parent.running().any(|step| step.is_merged);
        let (keys, holds_up_a_batch) = (Keys { list: keys, set }, is_merged.into());
        let step =
            Arc::new(Self { table, is_merged, holds_up_a_batch, has_ended, waits, parent, keys });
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

    /// Makes this the end of the current chain whenever `load` is polled.
    pub(super) fn run<F: Future>(
        self: Arc<Self>,
        mut load: Pin<&mut F>,
    ) -> impl Future<Output = F::Output> {
        let exchange = |own: &mut Current| CURRENT.with_borrow_mut(|now| swap(&mut **now, own));
        let mut own = guard((Chain(Some(self)), None), |(chain, _)| {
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

/// A chain waits for a flight, of any table, for as long as this lives. The function marks that
/// flight and its step as holding up a batch, and gives the step.
pub(super) struct Wait(Box<dyn Fn() -> Option<Arc<Step>> + Send + Sync>);

impl Chain {
    pub(super) fn current() -> Self {
        CURRENT.with_borrow(|current| {
            let (Self(last), owner) = &**current;
            Self(last.as_ref().filter(|_| *owner == task::try_id()).cloned())
        })
    }

    fn running(&self) -> impl Iterator<Item = &Step> {
        let steps = std::iter::successors(self.0.as_deref(), |step| step.parent.0.as_deref());
        steps.filter(|step| !step.has_ended.load(Acquire))
    }

    pub(super) fn is_in_a_load(&self) -> bool {
        self.running().next().is_some()
    }

    pub(crate) fn holds_up_a_batch(&self) -> bool {
        self.running().any(|step| step.holds_up_a_batch.load(Acquire))
    }

    pub(super) fn includes(&self, table: TableId) -> bool {
        self.running().any(|step| step.table == table)
    }

    /// A merged batch does not count: it may need the key on behalf of another of its callers.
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

    /// Notes that this chain waits for `flight`. It gives `None` if that flight waits for this
    /// chain by way of a merged batch, since then it is the merging that made the circle.
    ///
    /// Only a chain that holds up a batch can close such a circle, so only it searches, and it
    /// marks all that it reaches. Each chain notes its wait first, so of two at once one sees both.
    pub(super) fn wait_for<K: Key, V: Value>(&self, flight: Arc<Flight<V>>) -> Option<Arc<Wait>> {
        let reach = move || {
            flight.holds_up_a_batch.store(true, Release);
            let step = flight.step.lock().as_ref()?.upgrade()?.downcast::<Step<Keys<K>>>().ok()?;
            step.holds_up_a_batch.store(true, Release);
            Some(step as _)
        };
        let wait = Arc::new(Wait(Box::new(reach)));
        self.running().for_each(|step| step.waits.lock().push(Arc::downgrade(&wait)));
        if !self.holds_up_a_batch() {
            return Some(wait);
        }
        let (mut open, mut seen) = (vec![(wait.clone(), false)], HashSet::new());
        while let Some((next, passed_merged)) = open.pop() {
            let Some(step) = next.0() else { continue };
            let passed_merged = passed_merged || step.is_merged;
            if passed_merged && self.running().any(|own| std::ptr::addr_eq(own, &*step)) {
                return None;
            }
            if seen.insert((Arc::as_ptr(&step).addr(), passed_merged)) {
                let mut waits = step.waits.lock();
                waits.retain(|wait| wait.strong_count() > 0);
                open.extend(waits.iter().filter_map(|wait| Some((wait.upgrade()?, passed_merged))));
            }
        }
        Some(wait)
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
        let step = Step::new::<()>(parent.clone(), TABLE, [key].into(), [], false);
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
