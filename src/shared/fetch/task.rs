//! The task that answers one job's claims.

use std::pin::pin;
use std::sync::Arc;

use futures::channel::mpsc::unbounded;
use futures::future::join;
use tokio::time::timeout;

use super::fallback::Fallback;
use crate::clock::Tick;
use crate::engine::{Distrust, Guarantee, Terms};
use crate::load::{Answer, Freshness, Job, Source, TaskSource};
use crate::shared::leases::Leases;
use crate::shared::node::Node;
use crate::stats::Counter;
use crate::store::codec::{self, Serde};
use crate::store::contract::{EncodedKey, Token};
use crate::{Error, ErrorKind, Key, Value};

/// A deadline that has passed.
pub(super) const NOT_KEPT: Tick = 0;

/// The store, with the table's loader behind it if there is one.
impl<K: Key + Serde, V: Value> Source for &Arc<Node<K, V>> {
    fn terms(&self) -> Terms {
        Terms::of_task(if self.loader.is_some() { Guarantee::Loads } else { Guarantee::Looks })
    }

    #[inline]
    fn trusts_entries(&self, now: Tick) -> bool {
        self.follower.trusts_entries(now)
    }

    fn distrust(&self) -> Option<Distrust> {
        self.follower.distrust()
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

/// A key to ask about.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub(super) position: usize,
    /// The stamp of a stored value that will not do.
    pub(super) over: Option<Token>,
    /// The stored value's size, if it was too large to come with the last answer.
    pub(super) size: Option<usize>,
}

/// Keys go by their position in `job.claims` and `keys`.
pub(in crate::shared) struct Fetch<K: Key, V: Value> {
    pub(super) node: Arc<Node<K, V>>,
    pub(super) fallback: Option<Fallback<K, V>>,
    pub(super) job: Arc<Job<K, V>>,
    pub(super) keys: Vec<EncodedKey>,
    pub(super) leases: Leases,
}

impl<K: Key + Serde, V: Value + Serde> Fetch<K, V> {
    pub(in crate::shared) fn start(
        node: &Arc<Node<K, V>>,
        job: Arc<Job<K, V>>,
        fallback: Option<Fallback<K, V>>,
    ) {
        let leases = Leases::for_load(&node.leases);
        let mut fetch =
            Self { node: node.clone(), fallback, job: job.clone(), keys: Vec::new(), leases };
        if !fetch.is_for_init()
            && let Err(error) = node.admit()
        {
            for position in 0..job.claims.len() {
                fetch.land(position, Err(error.clone()), NOT_KEPT);
            }
            return;
        }
        let mut wanted = Vec::new();
        let mut missing = Vec::new();
        for (position, claim) in job.claims.iter().enumerate() {
            let key = fetch.encoded(codec::encode_key(&claim.key));
            match &key {
                Ok(Some(key)) => {
                    // It may see a later value than that of a write under way, which must not
                    // replace it.
                    node.end_write(key);
                    wanted.push(Wanted { position, over: None, size: None });
                }
                Ok(None) => missing.push(position),
                Err(error) => fetch.land(position, Err(error.clone()), NOT_KEPT),
            }
            fetch.keys.push(key.unwrap_or_default().unwrap_or_default().into());
        }
        job.spawn(fetch.run(wanted, missing));
    }

    /// No fault of the store or the codec fails an init.
    pub(super) fn is_for_init(&self) -> bool {
        self.job.claims[0].flight.terms.is_init()
    }

    /// Logs a fault that an init's caller does not see.
    pub(super) fn log_hidden(&self, fault: &Error) {
        if self.is_for_init() {
            // The text of other faults may quote a key or a value.
            let kind = fault.kind();
            let cause = (kind == ErrorKind::TooLarge).then(|| fault.to_string());
            tracing::warn!(
                table = &*self.node.name,
                ?kind,
                cause,
                "an init's value could not be shared"
            );
        }
    }

    /// `None` if an init goes on without the encoding.
    pub(super) fn encoded(&self, bytes: Result<Vec<u8>, Error>) -> Result<Option<Vec<u8>>, Error> {
        match bytes {
            Err(fault) if self.is_for_init() => {
                self.log_hidden(&fault);
                self.node.count(Counter::StoreErrors, 1);
                Ok(None)
            }
            bytes => bytes.map(Some),
        }
    }

    async fn run(self, wanted: Vec<Wanted>, missing: Vec<usize>) {
        let job = &self.job;
        let (relay, answers) = unbounded();
        let asking = self.ask(wanted, missing, relay);
        let filling = self.fill(answers);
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

    pub(super) fn land(&self, position: usize, answer: Answer<V>, until: Tick) {
        self.job.claims[position].land(answer, Some(Freshness { age: 0, until }));
    }
}
