//! Where misses are answered from.

use std::sync::Arc;
use std::task::Context;

use super::{Dispatcher, Job, UserLoader, make_load};
use crate::engine::{Engine, Guarantee, Terms};
use crate::{BoxError, Key, Value};

/// One is made for each read, so it costs nothing until it has a claim to answer.
pub(crate) trait Source {
    fn terms(&self) -> Terms;
}

/// A source whose loads run in the table's tasks.
pub(crate) trait TaskSource<K: Key, V: Value>: Source {
    /// Sees to it that every claim of the job lands.
    fn start(&mut self, engine: &Engine<K, V>, job: Arc<Job<K, V>>);

    /// Whether its loader takes many keys in one call, so that they must start together.
    fn is_batched(&self) -> bool {
        false
    }

    /// Whether it can answer a second job. A caller's closure makes only one load.
    fn can_start_again(&self) -> bool {
        true
    }

    /// Polled while the caller waits, for the part of a load that only the caller can do.
    fn assist(&mut self, _: &mut Context<'_>) {}
}

/// A table's own loader. A read borrows both parts through one pointer, to keep its future small.
pub(crate) struct TableLoader<K, V> {
    pub(crate) loader: UserLoader<K, V>,
    pub(crate) dispatcher: Dispatcher<K, V>,
}

impl<K, V> Source for &TableLoader<K, V> {
    fn terms(&self) -> Terms {
        Terms::of_task(Guarantee::Loads)
    }
}

impl<K: Key, V: Value> TaskSource<K, V> for &TableLoader<K, V> {
    fn start(&mut self, engine: &Engine<K, V>, job: Arc<Job<K, V>>) {
        self.dispatcher.dispatch_all(engine, &job, &self.loader);
    }

    fn is_batched(&self) -> bool {
        self.loader.takes_batches()
    }
}

/// A caller's closure, which makes the future of one load.
pub(crate) struct Closure<'a, K, V, M> {
    pub(crate) make: Option<M>,
    pub(crate) guarantee: Guarantee,
    pub(crate) dispatcher: &'a Dispatcher<K, V>,
}

impl<K, V, M> Source for Closure<'_, K, V, M> {
    fn terms(&self) -> Terms {
        Terms::of_task(self.guarantee)
    }
}

impl<K: Key, V: Value, M, F> TaskSource<K, V> for Closure<'_, K, V, M>
where
    M: FnOnce() -> F,
    F: Future<Output = Result<Option<V>, BoxError>> + Send + 'static,
{
    fn start(&mut self, engine: &Engine<K, V>, job: Arc<Job<K, V>>) {
        let loader = UserLoader::once(self.make.take().map(make_load));
        self.dispatcher.dispatch_all(engine, &job, &loader);
    }

    fn can_start_again(&self) -> bool {
        self.make.is_some()
    }
}
