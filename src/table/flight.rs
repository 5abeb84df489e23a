//! Where the callers of one load wait for its outcome.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::{Notify, SetOnce};

use crate::sync::{AtomicBool, AtomicUsize};
use crate::{Entry, Error};

pub(crate) enum Outcome<V> {
    Found(Entry<V>),
    NotFound,
    Failed { error: Error, stale: Option<Entry<V>> },
}

impl<V: Clone> Outcome<V> {
    /// The result, with no stale value in place of an error.
    pub(crate) fn fresh(&self) -> Result<Option<Entry<V>>, Error> {
        match self {
            Self::Found(entry) => Ok(Some(entry.clone())),
            Self::NotFound => Ok(None),
            Self::Failed { error, .. } => Err(error.clone()),
        }
    }
}

/// What a flight can give its callers, least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Promise {
    /// It is a write to a store. It has no task of its own, so nobody may wait for it.
    #[cfg(feature = "shared")]
    Nothing,
    /// What a store holds.
    Look,
    /// What the source holds.
    Answer,
    /// A value or an error, and never `None`.
    Value,
}

pub(crate) struct Flight<V> {
    pub(crate) promise: Promise,
    outcome: SetOnce<Outcome<V>>,
    /// It rises only under the shard's lock, so a zero that is read there stays zero.
    waiters: AtomicUsize,
    /// A load that holds a permit waits for this one, so this one must not wait for a permit.
    urgent: AtomicBool,
    changed: Notify,
}

impl<V> Flight<V> {
    pub(crate) fn new(promise: Promise) -> Arc<Self> {
        let (outcome, waiters, urgent, changed) = Default::default();
        Arc::new(Self { promise, outcome, waiters, urgent, changed })
    }

    /// Only the first outcome counts.
    pub(crate) fn land(&self, outcome: Outcome<V>) {
        _ = self.outcome.set(outcome);
    }

    pub(crate) fn has_landed(&self) -> bool {
        self.outcome.initialized()
    }

    pub(crate) fn is_deserted(&self) -> bool {
        self.waiters.load(SeqCst) == 0
    }

    pub(crate) fn is_urgent(&self) -> bool {
        self.urgent.load(SeqCst)
    }

    /// Returns once it may have become deserted or urgent.
    pub(crate) async fn changed(&self) {
        self.changed.notified().await;
    }
}

/// One caller's interest in a flight.
pub(crate) struct Waiter<V>(Arc<Flight<V>>);

impl<V> Waiter<V> {
    pub(crate) fn new(flight: Arc<Flight<V>>) -> Self {
        flight.waiters.fetch_add(1, SeqCst);
        Self(flight)
    }

    pub(crate) fn hurry(&self) {
        self.0.urgent.store(true, SeqCst);
        self.0.changed.notify_one();
    }

    pub(crate) async fn outcome(&self) -> &Outcome<V> {
        self.0.outcome.wait().await
    }
}

impl<V> Drop for Waiter<V> {
    fn drop(&mut self) {
        if self.0.waiters.fetch_sub(1, SeqCst) == 1 && !self.0.has_landed() {
            self.0.changed.notify_one();
        }
    }
}
