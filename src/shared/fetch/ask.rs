//! Asks the store until each key has a value, or goes to the fallback.

use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use super::{Fallback, Fetch, NOT_KEPT};
use crate::clock::{self, Tick};
use crate::load::{Freshness, Purpose, Reader, Relay, UserLoader};
use crate::shared::codec::Serde;
use crate::shared::pacing::{Group, KEYS_PER_CALL};
use crate::shared::store::{
    Access, Action, Answer, LEASE, Read, Request, Response, Stored, StoredExpiry, Token,
};
use crate::stats::Counter;
use crate::{Error, ErrorKind, Key, Value};

/// The wait for another node's load doubles from the first of these to the second.
const POLL_PAUSES: [Duration; 2] = [Duration::from_millis(4), Duration::from_millis(100)];

/// A key to ask about.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub(super) position: usize,
    /// The stamp of a stored value that will not do.
    pub(super) over: Option<Token>,
    /// The stored value's size, if it was too large to come with the last answer.
    pub(super) size: Option<usize>,
}

/// What becomes of a key once the store has answered.
enum Next {
    Landed,
    AskAgain(Wanted),
    FallBack,
}

impl<K: Key + Serde, V: Value + Serde> Fetch<K, V> {
    pub(super) async fn ask(
        &self,
        mut wanted: Vec<Wanted>,
        mut missing: Vec<usize>,
        relay: Relay<V>,
    ) {
        let mut pause = POLL_PAUSES[0];
        loop {
            let (mut again, mut group) = (Vec::new(), Group::default());
            for key in wanted {
                let request = self.request(key);
                if let Some(full) = group.push(request.bytes(), (key, request)) {
                    self.ask_once(full, &mut missing, &mut again).await;
                }
            }
            self.ask_once(group.take(), &mut missing, &mut again).await;
            self.fall_back(std::mem::take(&mut missing), &relay).await;
            again.retain(|key| !self.job.claims[key.position].flight.outcome.initialized());
            if again.is_empty() {
                return;
            }
            if again.iter().all(|key| key.size.is_none()) {
                tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
                pause = POLL_PAUSES[1].min(pause * 2);
            }
            wanted = again;
        }
    }

    async fn fall_back(&self, missing: Vec<usize>, relay: &Relay<V>) {
        match &self.fallback {
            _ if missing.is_empty() => {}
            Some(Fallback::Loader(loader)) => {
                let each = if loader.takes_batches() { usize::MAX } else { KEYS_PER_CALL };
                for some in missing.chunks(each) {
                    self.node.dispatcher.dispatch(&self.job, some, loader, Some(relay));
                    tokio::task::yield_now().await;
                }
            }
            Some(Fallback::Promised(promise)) => {
                let Some(promise) = promise.lock().take() else { return };
                if let Some(load) = promise.redeem().await {
                    return self.node.dispatcher.dispatch(
                        &self.job,
                        &missing,
                        &UserLoader::once(Some(load)),
                        Some(relay),
                    );
                }
                self.leases.release(&self.keys).await;
                self.job.claims.iter().for_each(|claim| claim.give_up());
            }
            Some(Fallback::Init { ask, .. }) => {
                ask.lock().take().map(|ask| ask.send(relay.clone()));
            }
            None => {}
        }
    }

    /// Says whether to wait for another's lease. If not, the key is loaded without one.
    fn waits_for_lease(&self, position: usize) -> bool {
        let (job, waited) = (&self.job, self.job.timeout() - self.job.time_left());
        if let (Some(Fallback::Init { ask, .. }), Purpose::Refresh) = (&self.fallback, job.purpose)
        {
            // The caller has an old value, and need not wait with this task.
            ask.lock().take();
        }
        // The lease's holder may be a batch that waits for the one here.
        let claim = &job.claims[position];
        let is_awaited =
            claim.flight.holds_up_a_batch.load(Acquire) || job.chain.holds_up_a_batch();
        let may_be_stuck = is_awaited && waited >= LEASE.min(job.timeout() / 2);
        let is_out_of_time = self.is_for_init() && waited == job.timeout();
        !(claim.goes_alone || may_be_stuck || is_out_of_time)
    }

    fn request(&self, Wanted { position, over, size }: Wanted) -> Request {
        let lease = self.fallback.as_ref().map(|_| Access::Lease(self.leases.token));
        let expected_bytes = size.unwrap_or_else(|| self.node.typical_size.get());
        let read = Read { access: lease.unwrap_or(Access::Read), over, expected_bytes };
        Request::quiet(&self.node.space, self.keys[position].clone(), Action::Read(read))
    }

    async fn ask_once(
        &self,
        group: Vec<(Wanted, Request)>,
        missing: &mut Vec<usize>,
        again: &mut Vec<Wanted>,
    ) {
        let (asked, (wanted, requests)): (_, (Vec<_>, _)) =
            (self.node.clock.now(), group.into_iter().unzip());
        for (key, answer) in wanted.into_iter().zip(self.node.call(requests).await) {
            match self.follow(Wanted { size: None, ..key }, answer, asked) {
                Next::Landed => {}
                Next::AskAgain(key) => again.push(key),
                Next::FallBack => missing.push(key.position),
            }
        }
    }

    fn follow(&self, key: Wanted, answer: Answer, asked: Tick) -> Next {
        let (node, position, can_load) = (&*self.node, key.position, self.fallback.is_some());
        match answer {
            Ok(Response::Value(stored)) if self.accept(position, &stored, asked) => {
                return Next::Landed;
            }
            Ok(Response::Value(Stored { stamp, .. }) | Response::Doubted(stamp)) if can_load => {
                return Next::AskAgain(Wanted { over: Some(stamp), ..key });
            }
            Ok(Response::Again(size)) => {
                return Next::AskAgain(Wanted { size: Some(size), ..key });
            }
            Ok(Response::Busy) if self.waits_for_lease(position) => return Next::AskAgain(key),
            Ok(Response::Granted(mark)) => self.leases.add(self.keys[position].clone(), mark),
            Ok(_) => {}
            Err(error) => return self.go_without_store(position, error),
        }
        node.count(Counter::StoreMisses, 1);
        if can_load {
            return Next::FallBack;
        }
        self.land(position, Ok(None), node.copy_deadline(asked, StoredExpiry::ENDLESS));
        Next::Landed
    }

    /// A loader stands in for a store that is down. Under overload it would pass the spike on.
    fn go_without_store(&self, position: usize, error: Error) -> Next {
        self.report(&error);
        if self.is_for_init() || self.fallback.is_some() && error.kind() != ErrorKind::Overloaded {
            return Next::FallBack;
        }
        self.land(position, Err(error), NOT_KEPT);
        Next::Landed
    }

    /// Answers with a stored value, or says that it will not do.
    fn accept(&self, position: usize, stored: &Stored, asked: Tick) -> bool {
        let (node, claim, age) = (&self.node, &self.job.claims[position], clock::span(stored.age));
        let Some(engine) = node.engine.upgrade() else { return true };
        let is_old = age >= engine.loading.refresh_after;
        if is_old && self.job.purpose == Purpose::Refresh {
            return false;
        }
        node.typical_size.note(stored.bytes.len());
        let Some(value) = node.decode(&stored.bytes) else { return false };
        engine.counters.add(Counter::StoreHits, 1);
        let until = node.copy_deadline(asked, StoredExpiry { ttl: stored.left, idle: stored.idle });
        claim.land(Ok(Some(value)), Some(Freshness { age, until }));
        if is_old && node.loader.is_some() {
            Reader::new(&engine, node).refresh([claim.key.clone()], true);
        }
        true
    }
}
