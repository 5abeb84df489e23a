//! Tells whether another runtime is still being driven.
//!
//! A current-thread runtime runs its tasks only inside `block_on`. Between two such calls its
//! loads stand still, and so do their timeouts. Tokio cannot be asked, so a *probe* is spawned
//! there: a task that does nothing, and that a driven runtime soon ends.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{Handle, Id};
use tokio::time::Instant;

const LONGEST_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Stalls {
    /// How long work may stand still before it counts as stalled. It leaves most of
    /// `load_timeout` for another try.
    pub(crate) patience: Duration,
    /// When each probe that has not ended was spawned.
    probes: Mutex<HashMap<Id, Instant>>,
}

impl Stalls {
    pub(crate) fn new(load_timeout: Duration) -> Arc<Self> {
        let patience = (load_timeout / 8).clamp(Duration::from_millis(1), LONGEST_PATIENCE);
        Arc::new(Self { patience, probes: Mutex::default() })
    }

    /// Whether an earlier probe is overdue.
    pub(crate) fn is_known_to_stall(&self, runtime: &Handle) -> bool {
        let probes = self.probes.lock();
        probes.get(&runtime.id()).is_some_and(|spawned| spawned.elapsed() >= self.patience)
    }

    /// The first call spawns a probe, so it takes a second, `patience` later, to say yes.
    pub(crate) fn has_stalled(self: &Arc<Self>, runtime: &Handle) -> bool {
        let (id, mut probes) = (runtime.id(), self.probes.lock());
        if let Some(spawned) = probes.get(&id) {
            return spawned.elapsed() >= self.patience;
        }
        probes.insert(id, Instant::now());
        // A runtime that has ended drops the probe inside `spawn`, and that takes this lock.
        drop(probes);
        let probe =
            scopeguard::guard(self.clone(), move |stalls| _ = stalls.probes.lock().remove(&id));
        runtime.spawn(async move { drop(probe) });
        false
    }
}
