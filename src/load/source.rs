//! Where misses are answered from.

use std::sync::Arc;
use std::task::Context;

use super::{Job, UserLoader, make_load};
use crate::clock::Tick;
use crate::engine::Guarantee;
use crate::{BoxError, Key, Value};

/// One is made for each read, so it costs nothing until it starts a job.
pub(crate) trait Source<K: Key, V: Value> {
    fn guarantee(&self) -> Guarantee;

    /// Sees to it that every claim of the job lands.
    fn start(&mut self, job: Arc<Job<K, V>>);

    /// Whether its loader takes many keys in one call, so that they must start together.
    fn is_batched(&self) -> bool {
        false
    }

    /// Whether the table's entries may be served.
    #[inline]
    fn trusts_entries(&self, _now: Tick) -> bool {
        true
    }

    /// Removes whatever it does not trust, before the table is asked again under its lock.
    fn drop_untrusted(&self) {}

    /// Polled while the caller waits, for the part of a load that only the caller can do.
    fn assist(&mut self, _: &mut Context<'_>) {}
}

impl<K: Key, V: Value> Source<K, V> for &UserLoader<K, V> {
    fn guarantee(&self) -> Guarantee {
        Guarantee::Loads
    }

    fn start(&mut self, job: Arc<Job<K, V>>) {
        job.load(&Vec::from_iter(0..job.claims.len()), self, None);
    }

    fn is_batched(&self) -> bool {
        self.keys_per_call() > 1
    }
}

/// A caller's closure, which makes the future of one load.
pub(crate) struct Closure<M> {
    pub(crate) make: Option<M>,
    pub(crate) guarantee: Guarantee,
}

impl<K: Key, V: Value, M, F> Source<K, V> for Closure<M>
where
    M: FnOnce() -> F,
    F: Future<Output = Result<Option<V>, BoxError>> + Send + 'static,
{
    fn guarantee(&self) -> Guarantee {
        self.guarantee
    }

    fn start(&mut self, job: Arc<Job<K, V>>) {
        (&UserLoader::once(self.make.take().map(make_load))).start(job);
    }
}
