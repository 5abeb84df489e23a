//! Makes calls of a job's claims, and sends them to the table's queue or straight to a task.

use std::sync::{Arc, Weak};
use std::time::Duration;

use smallvec::SmallVec;

use super::call::{Call, Relay};
use super::queue::{LoadQueue, Merging};
use super::{Job, UserLoader};
use crate::engine::{Engine, Settings, WaitingLoads};
use crate::stalls::Stalls;
use crate::{Key, Value};

/// Where merging stops unless `max_batch` is set. Some databases take no longer `IN` list.
const MERGED_KEYS: usize = 1_000;

const DEFAULT_BATCH_WINDOW: Duration = Duration::from_millis(1);

type TypedQueue<K, V> = LoadQueue<Box<Call<K, V>>>;

/// The way into a table's load queue.
///
/// The engine owns the queue, but lies below `Call` and cannot name it. So a table keeps this
/// beside its engine.
pub(crate) struct Dispatcher<K, V> {
    queue: Option<Weak<dyn CallQueue<K, V>>>,
}

/// A queue of calls, without the bounds that `Call` would force on the public handles.
trait CallQueue<K, V>: Send + Sync {
    fn enter_call(self: Arc<Self>, engine: &Engine<K, V>, call: Box<Call<K, V>>, may_merge: bool)
    where
        K: Key,
        V: Value;
}

impl<K: Key, V: Value> CallQueue<K, V> for TypedQueue<K, V> {
    fn enter_call(self: Arc<Self>, engine: &Engine<K, V>, call: Box<Call<K, V>>, may_merge: bool) {
        let job = call.job.clone();
        let spawn = |timer| engine.tasks.spawn(&job.runtime, timer);
        self.enter(call, job.nesting, may_merge, spawn);
    }
}

/// An engine, with a queue if its loads ever wait, and the way into that queue.
pub(crate) fn engine_and_dispatcher<K: Key, V: Value>(
    settings: Settings<K, V>,
) -> (Arc<Engine<K, V>>, Dispatcher<K, V>) {
    let stalls = Stalls::new(settings.loading.timeout);
    let queue = queue_for(&settings, &stalls);
    let dispatcher = Dispatcher { queue: queue.as_ref().map(|queue| Arc::downgrade(queue) as _) };
    let waiting_loads = queue.map(|queue| queue as Arc<dyn WaitingLoads>);
    (Engine::new(settings, stalls, waiting_loads), dispatcher)
}

fn queue_for<K: Key, V: Value>(
    settings: &Settings<K, V>,
    stalls: &Arc<Stalls>,
) -> Option<Arc<TypedQueue<K, V>>> {
    let window = settings.batch_window.unwrap_or(DEFAULT_BATCH_WINDOW);
    let max_keys = settings.loading.max_batch.unwrap_or(MERGED_KEYS);
    let merges = settings.has_batch_loader && !window.is_zero();
    if !merges && settings.max_concurrent_loads.is_none() {
        return None;
    }
    let turns = settings.max_concurrent_loads.unwrap_or(usize::MAX);
    let merging = merges.then_some(Merging { window, max_keys });
    Some(LoadQueue::new(turns, merging, stalls.clone()))
}

impl<K: Key, V: Value> Dispatcher<K, V> {
    /// Has `loader` answer the claims at `positions`, in as many calls as it needs. The answers
    /// land, unless there is a `relay` to take them.
    #[cfg(feature = "shared")]
    pub(crate) fn dispatch(
        &self,
        job: &Arc<Job<K, V>>,
        positions: &[usize],
        loader: &UserLoader<K, V>,
        relay: Option<&Relay<V>>,
    ) {
        if let Some(engine) = job.engine().upgrade() {
            self.make_calls(&engine, job, positions.iter().copied(), loader, relay);
        }
    }

    /// Has `loader` answer all the job's claims.
    pub(super) fn dispatch_all(
        &self,
        engine: &Engine<K, V>,
        job: &Arc<Job<K, V>>,
        loader: &UserLoader<K, V>,
    ) {
        self.make_calls(engine, job, 0..job.claims.len(), loader, None);
    }

    fn make_calls(
        &self,
        engine: &Engine<K, V>,
        job: &Arc<Job<K, V>>,
        positions: impl Iterator<Item = usize> + Clone,
        loader: &UserLoader<K, V>,
        relay: Option<&Relay<V>>,
    ) {
        let queue = self.queue.as_ref().filter(|_| job.is_queued).and_then(Weak::upgrade);
        let send = |positions, may_merge| {
            let call = Call {
                job: job.clone(),
                positions,
                loader: loader.clone(),
                relay: relay.cloned(),
                watchdog: engine.tasks.watchdog(
                    &job.runtime,
                    &engine.clock,
                    engine.stalls.patience,
                ),
                is_held_back: false,
            };
            match &queue {
                Some(queue) => queue.clone().enter_call(engine, Box::new(call), may_merge),
                None => call.spawn(Vec::new(), None),
            }
        };
        let may_merge = |at: &usize| loader.takes_batches() && !job.claims[*at].goes_alone;
        for position in positions.clone().filter(|at| !may_merge(at)) {
            send([position].into(), false);
        }
        let max_batch = engine.loading.max_batch.unwrap_or(usize::MAX);
        let mut rest = positions.filter(may_merge).peekable();
        while rest.peek().is_some() {
            send(SmallVec::from_iter(rest.by_ref().take(max_batch)), true);
        }
    }
}

impl<K, V> Clone for Dispatcher<K, V> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone() }
    }
}
