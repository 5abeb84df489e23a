//! Makes calls of a job's claims, and sends them to the table's queue or straight to a task.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::call::{Call, Relay};
use super::queue::{LoadQueue, Merging, Queued};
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
    pub(crate) fn dispatch(
        &self,
        job: &Arc<Job<K, V>>,
        positions: &[usize],
        loader: &UserLoader<K, V>,
        relay: Option<&Relay<V>>,
    ) {
        let Some(engine) = job.engine.upgrade() else { return };
        let queue = self.queue.as_ref().filter(|_| job.is_queued);
        let max_batch = engine.loading.max_batch.unwrap_or(usize::MAX);
        let each = if loader.takes_batches() { max_batch } else { 1 };
        let (alone, rest): (Vec<usize>, Vec<_>) =
            positions.iter().partition(|at| job.claims[**at].goes_alone);
        for positions in alone.chunks(1).chain(rest.chunks(each)) {
            let may_merge = loader.takes_batches() && !job.claims[positions[0]].goes_alone;
            let call = Box::new(Call {
                job: job.clone(),
                positions: positions.to_vec(),
                loader: loader.clone(),
                relay: relay.cloned(),
                is_held_back: false,
            });
            match queue.and_then(Weak::upgrade) {
                Some(queue) => queue.enter_call(&engine, call, may_merge),
                None => call.start(Vec::new(), None),
            }
        }
    }

    /// Has `loader` answer all the job's claims.
    pub(super) fn dispatch_all(&self, job: &Arc<Job<K, V>>, loader: &UserLoader<K, V>) {
        self.dispatch(job, &Vec::from_iter(0..job.claims.len()), loader, None);
    }
}

impl<K, V> Clone for Dispatcher<K, V> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone() }
    }
}
