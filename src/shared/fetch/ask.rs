//! Asks the store until each key has a value, or goes to the fallback.

use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use super::{Fallback, Fetch, NOT_KEPT, Wanted};
use crate::clock::{self, Tick};
use crate::load::{Call, Freshness, Purpose, Reader, Relay};
use crate::shared::codec::{self, Serde};
use crate::shared::store::{Access, Ask, Found, KEYS_PER_CALL, LEASE, Stored, StoredExpiry};
use crate::{Key, Value};

/// The wait for another node's load doubles from the first of these to the second.
const POLL_PAUSES: [Duration; 2] = [Duration::from_millis(4), Duration::from_millis(100)];

impl<K: Key + Serde, V: Value + Serde> Fetch<K, V> {
    pub(super) async fn ask(
        &self,
        mut wanted: Vec<Wanted>,
        mut missing: Vec<usize>,
        relay: Relay<V>,
    ) {
        let mut pause = POLL_PAUSES[0];
        loop {
            let mut again = Vec::new();
            for some in wanted.chunks(KEYS_PER_CALL) {
                self.ask_once(some, &mut missing, &mut again).await;
            }
            self.fall_back(std::mem::take(&mut missing), &relay).await;
            again.retain(|(at, _)| !self.job.claims[*at].flight.outcome.initialized());
            if again.is_empty() {
                return;
            }
            tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            (wanted, pause) = (again, POLL_PAUSES[1].min(pause * 2));
        }
    }

    async fn fall_back(&self, missing: Vec<usize>, relay: &Relay<V>) {
        match &self.fallback {
            Some(Fallback::Loader(loader)) => {
                let each = if loader.takes_batches() { usize::MAX } else { KEYS_PER_CALL };
                for some in missing.chunks(each) {
                    Call::enter(&self.job, some, loader, Some(relay));
                    tokio::task::yield_now().await;
                }
            }
            Some(Fallback::Init { ask, .. }) if !missing.is_empty() => {
                ask.lock().take().map(|ask| ask.send(relay.clone()));
            }
            _ => {}
        }
    }

    /// Says whether to wait for another's lease. If not, the key is loaded without one.
    fn waits_for_lease(&self, position: usize) -> bool {
        let (job, waited) = (&self.job, self.job.timeout - self.job.time_left());
        if let (Some(Fallback::Init { ask, .. }), Purpose::Refresh) = (&self.fallback, job.purpose)
        {
            // The caller has an old value, and need not wait with this task.
            ask.lock().take();
        }
        // The lease's holder may be a batch that waits for the one here.
        let claim = &job.claims[position];
        let is_awaited =
            claim.flight.holds_up_a_batch.load(Acquire) || job.chain.holds_up_a_batch();
        let may_be_stuck = is_awaited && waited >= LEASE.min(job.timeout / 2);
        let is_out_of_time = self.is_for_init() && waited == job.timeout;
        !(claim.goes_alone || may_be_stuck || is_out_of_time)
    }

    async fn ask_once(&self, wanted: &[Wanted], missing: &mut Vec<usize>, again: &mut Vec<Wanted>) {
        let (node, can_load, asked) = (&*self.node, self.fallback.is_some(), self.node.clock.now());
        let asks =
            Vec::from_iter(wanted.iter().map(|&(at, over)| Ask { key: &self.keys[at], over }));
        let access = if can_load { Access::Lease(self.leases.token) } else { Access::Read };
        let found = node.call(node.backend().read(&node.space, &asks, access)).await;
        let found = found.inspect_err(|fault| self.report(fault));
        for (nth, &(position, over)) in wanted.iter().enumerate() {
            match found.as_ref().map(|found| found.get(nth).unwrap_or(&Found::Missing)) {
                Ok(Found::Value(stored)) if self.accept(position, stored, asked) => {}
                Ok(Found::Value(stored)) if can_load => again.push((position, Some(stored.stamp))),
                Ok(Found::Busy) if self.waits_for_lease(position) => again.push((position, over)),
                Ok(Found::Granted) => {
                    self.leases.keys.lock().insert(self.keys[position].clone());
                    missing.push(position);
                }
                _ if can_load => missing.push(position),
                Ok(_) => {
                    self.land(position, Ok(None), node.copy_deadline(asked, StoredExpiry::ENDLESS))
                }
                Err(error) => self.land(position, Err(error.clone()), NOT_KEPT),
            }
        }
    }

    /// Answers with a stored value, or says that it will not do.
    fn accept(&self, position: usize, stored: &Stored, asked: Tick) -> bool {
        let (node, claim, age) = (&self.node, &self.job.claims[position], clock::span(stored.age));
        let Some(engine) = node.engine.upgrade() else { return true };
        let is_old = age >= engine.loading.refresh_after;
        if is_old && self.job.purpose == Purpose::Refresh {
            return false;
        }
        let Some(value) = codec::decode_value(&stored.bytes) else {
            let table = &*node.name;
            tracing::warn!(table, "a stored value does not decode, and counts as a miss");
            return false;
        };
        let until = node.copy_deadline(asked, StoredExpiry { ttl: stored.left, idle: stored.idle });
        claim.land(Ok(Some(value)), Some(Freshness { age, until }));
        if is_old && node.loader.is_some() {
            Reader::new(&engine, node).refresh([claim.key.clone()], true);
        }
        true
    }
}
