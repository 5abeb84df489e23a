//! Asks the store until each key has a value, or goes to the fallback.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use tokio::time::timeout;

use super::fallback::{CallerLink, Fallback};
use super::task::{Fetch, NOT_KEPT, Wanted};
use crate::backoff::Backoff;
use crate::clock::{self, Tick};
use crate::load::{Freshness, Purpose, Reader, Relay};
use crate::shared::pacing::{CallGroup, KEYS_PER_CALL};
use crate::shared::values::{Decoded, Usable};
use crate::stats::Counter;
use crate::store::codec::Serde;
use crate::store::contract::{Doubted, LEASE, Lookup, Read, ReadMode, Stored, StoredExpiry};
use crate::{Error, ErrorKind, Key, Value};

/// The waits for another node's load.
const FIRST_POLL_PAUSE: Duration = Duration::from_millis(4);
const LONGEST_POLL_PAUSE: Duration = Duration::from_millis(100);
/// A caller that takes longer to make its load may never be polled again, and loses its claim.
const CALLERS_TIME: Duration = Duration::from_millis(100);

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
        let mut backoff = Backoff::starting_at(FIRST_POLL_PAUSE);
        loop {
            let mut again = Vec::new();
            let mut group = CallGroup::default();
            for key in wanted {
                let read = self.read_of(key);
                group.push(read.entry.key.len() + read.expected_bytes, (key, read));
                if group.is_full() {
                    self.ask_once(group.take(), &mut missing, &mut again).await;
                }
            }
            self.ask_once(group.take(), &mut missing, &mut again).await;
            self.catch_up(&missing).await;
            self.fall_back(std::mem::take(&mut missing), &relay).await;
            again.retain(|key| !self.job.claims[key.position].flight.outcome.initialized());
            if again.is_empty() {
                return;
            }
            // A value that was only too large for the last answer is there already.
            if again.iter().all(|key| key.size.is_none()) {
                backoff.pause(LONGEST_POLL_PAUSE).await;
            }
            wanted = again;
        }
    }

    /// A load may read this node's copies, so those must be as new as its lease.
    async fn catch_up(&self, missing: &[usize]) {
        if self.node.space.is_tagged {
            let leased_at = |position: &usize| self.leases.leased_at(&self.keys[*position]);
            let positions = Vec::from_iter(missing.iter().filter_map(leased_at));
            self.node.store.catch_up_with_tags(&positions).await;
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
            Some(Fallback::Caller(caller)) => self.hand_off(caller, relay).await,
            None => {}
        }
    }

    async fn hand_off(&self, caller: &CallerLink<V>, relay: &Relay<V>) {
        let Some(mut on_taken) = caller.hand_off(relay) else { return };
        // Those who wait for an init keep its time themselves.
        if self.is_for_init() {
            return;
        }
        let was_in_time = matches!(timeout(CALLERS_TIME, &mut on_taken).await, Ok(Ok(())));
        // From here on, either the caller has taken the load or it never can.
        on_taken.close();
        if !was_in_time && on_taken.try_recv().is_err() {
            relay.close_channel();
            self.leases.release(&self.keys).await;
            self.job.claims.iter().for_each(|claim| claim.give_up());
        }
    }

    /// Says whether to wait for another's lease. If not, the key is loaded without one.
    fn waits_for_lease(&self, position: usize) -> bool {
        let job = &self.job;
        let waited = job.timeout() - job.time_left();
        if let Some(Fallback::Caller(caller)) = &self.fallback
            && self.is_for_init()
            && job.purpose == Purpose::Refresh
        {
            // The caller has an old value, and need not wait with this task.
            caller.dismiss();
        }
        // The lease's holder may be a batch that waits for the one here.
        let claim = &job.claims[position];
        let is_awaited =
            claim.flight.holds_up_a_batch.load(Acquire) || job.chain.holds_up_a_batch();
        let may_be_stuck = is_awaited && waited >= LEASE.min(job.timeout() / 2);
        let is_out_of_time = self.is_for_init() && waited == job.timeout();
        !(claim.goes_alone || may_be_stuck || is_out_of_time)
    }

    fn read_of(&self, Wanted { position, over, size }: Wanted) -> Read {
        let can_load = self.fallback.is_some();
        Read {
            entry: self.node.entry_at(self.keys[position].clone()),
            mode: if can_load { ReadMode::Lease(self.leases.token) } else { ReadMode::Get },
            over,
            expected_bytes: size.unwrap_or_else(|| self.node.typical_size.get()),
        }
    }

    async fn ask_once(
        &self,
        group: Vec<(Wanted, Read)>,
        missing: &mut Vec<usize>,
        again: &mut Vec<Wanted>,
    ) {
        let asked = self.node.clock.now();
        let (wanted, reads): (Vec<_>, _) = group.into_iter().unzip();
        for (key, answer) in wanted.into_iter().zip(self.node.call(reads).await) {
            match self.next_for(Wanted { size: None, ..key }, answer, asked) {
                Next::Landed => {}
                Next::AskAgain(key) => again.push(key),
                Next::FallBack => missing.push(key.position),
            }
        }
    }

    fn next_for(&self, key: Wanted, answer: Result<Lookup, Error>, asked: Tick) -> Next {
        let node = &*self.node;
        let position = key.position;
        let can_load = self.fallback.is_some();
        match answer {
            Ok(Lookup::Value(stored)) if self.accept(position, &stored, asked) => {
                return Next::Landed;
            }
            Ok(Lookup::Value(Stored { stamp, .. }) | Lookup::Doubted(Doubted { stamp, .. }))
                if can_load =>
            {
                return Next::AskAgain(Wanted { over: Some(stamp), ..key });
            }
            Ok(Lookup::Again(size)) => {
                return Next::AskAgain(Wanted { size: Some(size), ..key });
            }
            Ok(Lookup::Busy) if self.waits_for_lease(position) => return Next::AskAgain(key),
            Ok(Lookup::Leased(at)) => self.leases.add(self.keys[position].clone(), at),
            Ok(Lookup::Missing | Lookup::Busy | Lookup::Value(_) | Lookup::Doubted(_)) => {}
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
        if self.is_for_init() {
            self.log_unshared(&error);
        }
        if self.is_for_init() || self.fallback.is_some() && error.kind() != ErrorKind::Overloaded {
            return Next::FallBack;
        }
        self.land(position, Err(error), NOT_KEPT);
        Next::Landed
    }

    /// Answers with a stored value, or says that it will not do.
    fn accept(&self, position: usize, stored: &Stored, asked: Tick) -> bool {
        let node = &self.node;
        let claim = &self.job.claims[position];
        let age = clock::span(stored.age);
        let Some(engine) = node.engine.upgrade() else { return true };
        let is_old = age >= engine.loading.refresh_after;
        if is_old && self.job.purpose == Purpose::Refresh {
            return false;
        }
        node.typical_size.note(stored.bytes.len());
        let Decoded::Usable(Usable { value, foreign_tags }) = node.decode(&claim.key, stored)
        else {
            return false;
        };
        engine.counters.add(Counter::StoreHits, 1);
        let left = StoredExpiry { ttl: stored.left, idle: stored.idle };
        let until =
            if foreign_tags.is_empty() { node.copy_deadline(asked, left) } else { NOT_KEPT };
        let has_only_a_closure = self.fallback.is_some() && node.loader.is_none();
        // Callers read these after the outcome, which orders them.
        claim.flight.is_from_store.store(self.job.purpose == Purpose::Miss, Relaxed);
        claim.flight.wants_refresh.store(is_old && has_only_a_closure, Relaxed);
        claim.land(Ok(Some(value)), Some(Freshness { age, until }));
        if is_old && node.loader.is_some() {
            Reader::new(&engine, node).refresh([claim.key.clone()], true);
        }
        true
    }
}
