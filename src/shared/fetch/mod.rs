//! Answers local misses: from the store, or else from a loader or an init, under a lease.

mod ask;
mod fill;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;

use futures::channel::mpsc::unbounded;
use futures::future::join;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::codec::{self, Serde};
use super::handover::Promise;
use super::node::Node;
use super::store::{EncodedKey, Leases};
use crate::clock::Tick;
use crate::engine::{Distrust, Guarantee, Terms};
use crate::load::{Answer, Freshness, Job, Relay, Source, TaskSource, UserLoader};
use crate::stats::Counter;
use crate::sync::Mutex;
use crate::{Error, ErrorKind, Key, Value};
use ask::Wanted;

/// A deadline that has passed.
const NOT_KEPT: Tick = 0;

/// The store, with the table's loader behind it if there is one.
impl<K: Key + Serde, V: Value> Source for &Arc<Node<K, V>> {
    fn terms(&self) -> Terms {
        Terms::of_task(if self.loader.is_some() { Guarantee::Loads } else { Guarantee::Looks })
    }

    #[inline]
    fn trusts_entries(&self, now: Tick) -> bool {
        self.trust.holds(now)
    }

    fn distrust(&self) -> Option<Distrust> {
        self.check_trust()
    }
}

impl<K: Key + Serde, V: Value + Serde> TaskSource<K, V> for &Arc<Node<K, V>> {
    fn start(&mut self, job: Arc<Job<K, V>>) {
        Fetch::start(self, job, self.loader.clone().map(Fallback::Loader));
    }

    /// One job makes its round trips in turn, where many would swamp the store.
    fn is_batched(&self) -> bool {
        true
    }
}

/// What answers the keys that the store lacks.
pub(super) enum Fallback<K, V> {
    Loader(UserLoader<K, V>),
    /// The load of one `get_or_load`, which its caller has still to make.
    Promised(Mutex<Option<Promise<V>>>),
    /// The caller runs it once it is sent a relay. No fault of the store or the codec fails it.
    Init {
        ask: Mutex<Option<oneshot::Sender<Relay<V>>>>,
        _alive: oneshot::Sender<Infallible>,
    },
}

/// Keys go by their position in `job.claims` and `keys`.
pub(super) struct Fetch<K: Key, V: Value> {
    node: Arc<Node<K, V>>,
    fallback: Option<Fallback<K, V>>,
    job: Arc<Job<K, V>>,
    keys: Vec<EncodedKey>,
    leases: Leases,
}

impl<K: Key + Serde, V: Value + Serde> Fetch<K, V> {
    pub(super) fn start(
        node: &Arc<Node<K, V>>,
        job: Arc<Job<K, V>>,
        fallback: Option<Fallback<K, V>>,
    ) {
        if !matches!(fallback, Some(Fallback::Init { .. }))
            && let Err(error) = node.admit()
        {
            let unkept = Some(Freshness { age: 0, until: NOT_KEPT });
            return job.claims.iter().for_each(|claim| claim.land(Err(error.clone()), unkept));
        }
        let leases = Leases::new(&node.store, &node.space);
        let mut fetch =
            Self { node: node.clone(), fallback, job: job.clone(), keys: Vec::new(), leases };
        let (mut wanted, mut missing) = (Vec::new(), Vec::new());
        for (position, claim) in job.claims.iter().enumerate() {
            let key = fetch.encoded(codec::encode_key(&claim.key));
            match &key {
                Ok(Some(key)) => {
                    // It may see a later value than a pending write's, which must not replace it.
                    node.pending.lock().remove(&key[..]);
                    wanted.push(Wanted { position, over: None, size: None });
                }
                Ok(None) => missing.push(position),
                Err(error) => fetch.land(position, Err(error.clone()), NOT_KEPT),
            }
            fetch.keys.push(key.unwrap_or_default().unwrap_or_default().into());
        }
        job.spawn(fetch.run(wanted, missing));
    }

    fn is_for_init(&self) -> bool {
        matches!(self.fallback, Some(Fallback::Init { .. }))
    }

    /// Logs a fault that an init's caller does not see.
    fn report(&self, fault: &Error) {
        if self.is_for_init() {
            // The text of other faults may quote a key or a value.
            let (table, kind) = (&*self.node.name, fault.kind());
            let cause = (kind == ErrorKind::TooLarge).then(|| fault.to_string());
            tracing::warn!(table, ?kind, cause, "an init's value could not be shared");
        }
    }

    /// `None` if an init goes on without the encoding.
    fn encoded(&self, bytes: Result<Vec<u8>, Error>) -> Result<Option<Vec<u8>>, Error> {
        match bytes {
            Err(fault) if self.is_for_init() => {
                self.report(&fault);
                self.node.count(Counter::StoreErrors, 1);
                Ok(None)
            }
            bytes => bytes.map(Some),
        }
    }

    async fn run(self, wanted: Vec<Wanted>, missing: Vec<usize>) {
        let (job, (relay, answers)) = (&self.job, unbounded());
        let (asking, filling) = (self.ask(wanted, missing, relay), self.fill(answers));
        if self.is_for_init() {
            // An init cannot be cut short. It only loses its lease, and may still answer.
            asking.await;
            let mut filling = pin!(filling);
            tokio::select! {
                biased;
                () = &mut filling => return,
                _ = timeout(job.timeout(), self.leases.renew_for_ever(self.node.clock)) => {}
            }
            join(self.leases.release(&self.keys), filling).await;
            return;
        }
        // The stages overlap, so that a key which another node is loading holds up no other.
        tokio::select! {
            biased;
            ended = job.limit(join(asking, filling)) => if let Err(error) = ended {
                tracing::warn!(table = &*self.node.name, kind = ?error.kind(), "a read was cut short");
                job.claims.iter().for_each(|claim| claim.fail(error.clone()));
            },
            () = self.leases.renew_for_ever(self.node.clock) => {}
        }
    }

    fn land(&self, position: usize, answer: Answer<V>, until: Tick) {
        self.job.claims[position].land(answer, Some(Freshness { age: 0, until }));
    }
}
