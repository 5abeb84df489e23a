//! One trigger as a node knows it: the tables that follow it, and the proof that they do.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::dependent::Dependent;
use super::names::Trigger;
use super::shape::Shape;
use crate::Error;
use crate::remote::{Follower, Proof};

pub(super) struct Watch {
    pub(super) trigger: Arc<Trigger>,
    /// `None` until the catalog has been read.
    verdict: Mutex<Option<Result<Shape, Error>>>,
    dependents: Mutex<Dependents>,
}

struct Dependents {
    all: Vec<Weak<dyn Dependent>>,
    proof: Proof,
}

impl Dependents {
    fn living(&self) -> Vec<Arc<dyn Dependent>> {
        self.all.iter().filter_map(Weak::upgrade).collect()
    }
}

impl Watch {
    pub(super) fn new(trigger: Arc<Trigger>) -> Self {
        let dependents = Mutex::new(Dependents { all: Vec::new(), proof: Proof::Lost });
        Self { trigger, verdict: Mutex::new(None), dependents }
    }

    /// It listens before it is trusted. No call has reached its table yet, so each value that the
    /// table will load is newer than the snapshot of any poll that has not listed it.
    pub(super) fn add(&self, dependent: &Arc<dyn Dependent>) {
        let mut dependents = self.dependents.lock();
        dependents.all.retain(|known| known.strong_count() > 0);
        dependents.all.push(Arc::downgrade(dependent));
        Follower::set_proof([dependent.follower()], dependents.proof);
    }

    pub(super) fn dependents(&self) -> Vec<Arc<dyn Dependent>> {
        self.dependents.lock().living()
    }

    pub(super) fn is_checked(&self) -> bool {
        self.verdict.lock().is_some()
    }

    pub(super) fn shape(&self) -> Option<Shape> {
        self.verdict.lock().clone()?.ok()
    }

    /// Why its table's changes may not all be logged.
    pub(super) fn flaw(&self) -> Option<Error> {
        self.verdict.lock().clone()?.err()
    }

    /// Says whether the table has a shape now, and had another or none before.
    pub(super) fn note(&self, verdict: Result<Shape, Error>) -> bool {
        let last = self.verdict.lock().replace(verdict.clone());
        match (last, verdict) {
            (last, Ok(shape)) => last.and_then(Result::ok) != Some(shape),
            (Some(Ok(_)), Err(cause)) => {
                tracing::warn!(%cause, "a table's changes are no longer logged");
                false
            }
            (_, Err(_)) => false,
        }
    }

    /// Proves those with no flaw until then, and takes the others' proof away.
    pub(super) fn prove(watches: &[Arc<Self>], until: Instant) {
        let (sound, flawed): (Vec<_>, Vec<_>) =
            watches.iter().cloned().partition(|watch| watch.shape().is_some());
        Self::set_proof(&flawed, Proof::Lost);
        Self::set_proof(&sound, Proof::Until(Some(until)));
    }

    /// Only the poller calls this, so tables hear proofs in order.
    pub(super) fn set_proof(watches: &[Arc<Self>], proof: Proof) {
        let mut all = Vec::new();
        for watch in watches {
            let mut dependents = watch.dependents.lock();
            dependents.proof = proof;
            all.extend(dependents.living());
        }
        Follower::set_proof(all.iter().map(|dependent| dependent.follower()), proof);
    }
}
