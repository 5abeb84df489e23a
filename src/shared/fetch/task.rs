//! The task that answers one job's claims.

use std::sync::Arc;

use super::fallback::Fallback;
use crate::clock::Tick;
use crate::engine::{Engine, Guarantee, Runner, Terms};
use crate::load::{Answer, Freshness, Job, Pass, Source, TaskSource};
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
}

impl<K: Key + Serde, V: Value + Serde> TaskSource<K, V> for &Arc<Node<K, V>> {
    fn start(&mut self, _: &Engine<K, V>, job: Arc<Job<K, V>>) {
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
    /// False for an init whose key cannot be encoded. No notice could remove a copy of its value.
    pub(super) has_stored_keys: bool,
    pub(super) leases: Leases,
}

impl<K: Key + Serde, V: Value + Serde> Fetch<K, V> {
    pub(in crate::shared) fn start(
        node: &Arc<Node<K, V>>,
        job: Arc<Job<K, V>>,
        fallback: Option<Fallback<K, V>>,
    ) {
        let leases = Leases::for_load(&node.leases);
        let mut fetch = Self {
            node: node.clone(),
            fallback,
            job: job.clone(),
            keys: Vec::new(),
            has_stored_keys: true,
            leases,
        };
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
            let key = codec::encode_key(&claim.key);
            match &key {
                Ok(key) => {
                    // It may see a later value than that of a write under way, which must not
                    // replace it.
                    node.end_write(key);
                    wanted.push(Wanted { position, over: None, size: None });
                }
                Err(error) if fetch.is_for_init() => {
                    fetch.note_unstorable(error);
                    fetch.has_stored_keys = false;
                    missing.push(position);
                }
                Err(error) => fetch.land(position, Err(error.clone()), NOT_KEPT),
            }
            fetch.keys.push(key.unwrap_or_default().into());
        }
        job.spawn(fetch.run(wanted, missing));
    }

    /// No fault of the store or the codec fails an init.
    pub(super) fn is_for_init(&self) -> bool {
        self.job.claims[0].flight.terms.is_init()
    }

    pub(super) fn is_for_claim(&self) -> bool {
        self.job.claims[0].flight.terms.fails_like(Terms::of_init::<Pass>(Runner::Caller))
    }

    /// Logs a fault that the caller does not see.
    pub(super) fn log_unshared(&self, fault: &Error) {
        // The text of other faults may quote a key or a value.
        let kind = fault.kind();
        let cause = (kind == ErrorKind::TooLarge).then(|| fault.to_string());
        tracing::warn!(
            table = &*self.node.name,
            ?kind,
            cause,
            "a loaded value could not be shared"
        );
    }

    /// For a key or a value that cannot be encoded.
    pub(super) fn note_unstorable(&self, fault: &Error) {
        self.log_unshared(fault);
        self.node.count(Counter::StoreErrors, 1);
    }

    pub(super) fn land(&self, position: usize, answer: Answer<V>, until: Tick) {
        self.job.claims[position].land(answer, Some(Freshness { age: 0, until }));
    }
}
