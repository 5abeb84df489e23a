//! A caller that missed: it answers, joins a flight or claims one, and then it waits.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::chain::{Chain, Wait};
use super::claim::Claim;
use super::seeker::Seeker;
use crate::clock::NEVER;
use crate::engine::{Distrust, Engine, Failure, Flight, Guarantee, Outcome, Runner, Terms, Writer};
use crate::hash::KeyHash;
use crate::{Error, ErrorKind, Key, Value};

/// One caller's interest in a flight. An answer that is known at once is a flight that has landed.
pub(super) struct Waiter<'a, K: Key, V: Value> {
    pub(super) engine: &'a Engine<K, V>,
    pub(super) hash: KeyHash,
    pub(super) flight: Arc<Flight<V>>,
    /// The caller is not async.
    pub(super) blocks: bool,
    /// It found a stale value, and `stale_if_slow` may let it return that.
    pub(super) has_stale: bool,
    /// It is there if the caller's own init could take the flight over.
    pub(super) heir: Option<Box<Claim<K, V>>>,
    /// It is there if the caller is itself a load.
    nested: Option<Arc<Wait>>,
}

pub(super) type Staked<'a, K, V> = (Waiter<'a, K, V>, Option<Claim<K, V>>);

impl<'a, K: Key, V: Value> Waiter<'a, K, V> {
    fn new(engine: &'a Engine<K, V>, hash: KeyHash, flight: Arc<Flight<V>>) -> Self {
        flight.waiters.fetch_add(1, SeqCst);
        Self { engine, hash, flight, blocks: false, has_stale: false, heir: None, nested: None }
    }

    /// The claim is there if the caller is to start the load.
    pub(super) fn join_or_claim(
        engine: &'a Engine<K, V>,
        key: K,
        seeker: &Seeker,
        distrust: Option<Distrust>,
    ) -> Staked<'a, K, V> {
        let (hash, chain, own) = (engine.hash(&key), Chain::current(), seeker.own);
        let known = |outcome| (Self::new(engine, hash, landed(own, outcome)), None);
        let is_cycle = chain.is_loading(engine.id(), &key);
        let mut goes_alone = chain.has_merged(engine.id(), &key);
        loop {
            let mut writer = engine.write_at(hash, engine.clock.recent());
            if let Some(distrust) = distrust {
                writer.distrust_key(hash, &key, distrust);
            }
            if let Some((_, slot)) = writer.live(hash, &key) {
                return known(Ok(Some(slot.clone())));
            }
            let state = writer.state(hash, &key);
            let stale = state.and_then(|state| state.stale());
            let takes_a_miss = own.guarantee != Guarantee::Finds
                && state.is_some_and(|state| state.absence_mark == engine.tag_mark());
            match state.and_then(|state| state.absence.clone()) {
                Some(Ok(())) if takes_a_miss => return known(Ok(None)),
                Some(Err(error)) if !own.is_init() => {
                    return known(Err(Failure { error, stale: stale.cloned() }));
                }
                _ if is_cycle => return known(Err(cycle(engine))),
                _ => {}
            }
            let is_impatient = engine.loading.stale_if_slow != NEVER;
            let has_stale = stale.is_some() && is_impatient && own.guarantee > Guarantee::Looks;
            let flight = state.and_then(|state| state.flight.as_ref());
            let Some(flight) = flight.filter(|flight| seeker.joins(flight.terms)) else {
                let (mut waiter, claim) =
                    Self::stake(engine, &mut writer, hash, key, own, goes_alone);
                waiter.has_stale = has_stale;
                return (waiter, claim);
            };
            let is_peer =
                own.is_init() && own.runner == flight.terms.runner && own.fails_like(flight.terms);
            let heir = is_peer.then(|| Box::new(Claim::as_heir(engine, hash, key.clone(), flight)));
            let mut waiter = Self::new(engine, hash, flight.clone());
            (waiter.has_stale, waiter.blocks) = (has_stale, own.runner == Runner::Thread);
            waiter.heir = heir;
            drop(writer);
            if !chain.is_in_a_load() || waiter.join_from(&chain) {
                return (waiter, None);
            }
            engine.write(hash).end_flight(hash, &waiter.flight);
            goes_alone = true;
        }
    }

    /// Ignores all that the table knows of the key, and revokes whatever is running for it.
    pub(super) fn claim_anew(engine: &'a Engine<K, V>, key: K, own: Terms) -> Staked<'a, K, V> {
        let hash = engine.hash(&key);
        if Chain::current().is_loading(engine.id(), &key) {
            return (Self::new(engine, hash, landed(own, Err(cycle(engine)))), None);
        }
        let mut writer = engine.write(hash);
        writer.end_compute(hash, &key);
        Self::stake(engine, &mut writer, hash, key, own, false)
    }

    fn stake(
        engine: &'a Engine<K, V>,
        writer: &mut Writer<'_, K, V>,
        hash: KeyHash,
        key: K,
        own: Terms,
        goes_alone: bool,
    ) -> Staked<'a, K, V> {
        let mut claim = Claim::stake(engine, writer, hash, key, own);
        claim.goes_alone = goes_alone;
        (Self::new(engine, hash, claim.flight.clone()), Some(claim))
    }

    /// Sees to it that a load which joins this flight is not held up, or says that it must not join.
    fn join_from(&mut self, chain: &Chain) -> bool {
        match &self.engine.load_queue {
            Some(queue) if chain.includes(self.engine.id()) => queue.hurry(&self.flight.queued_at),
            Some(queue) => queue.end_window_of(&self.flight.queued_at),
            None => {}
        }
        self.nested = chain.wait_for::<K, V>(self.flight.clone());
        self.nested.is_some()
    }

    /// The flight's outcome, unless it is slow enough for a stale value, or is an overdue init.
    pub(super) async fn wait(&mut self) -> &Outcome<V> {
        let is_timed = self.has_stale || self.flight.terms.runner != Runner::Task;
        if is_timed && !self.flight.outcome.initialized() {
            // Boxed, since most waiters watch no time, and there may be millions.
            Box::pin(self.watch()).await;
        }
        self.flight.outcome.wait().await
    }
}

pub(super) fn landed<V>(terms: Terms, outcome: Outcome<V>) -> Arc<Flight<V>> {
    let flight = Flight::new(terms, 0, None);
    _ = flight.outcome.set(outcome);
    flight
}

fn cycle<K, V>(engine: &Engine<K, V>) -> Failure<V> {
    let cause = format!("a load in table `{}` asked for a key that it is loading", engine.name);
    Failure { error: Error::new(ErrorKind::Cycle, cause), stale: None }
}

impl<K: Key, V: Value> Drop for Waiter<'_, K, V> {
    fn drop(&mut self) {
        if self.flight.waiters.fetch_sub(1, SeqCst) == 1
            && !self.flight.outcome.initialized()
            && let Some(queue) = &self.engine.load_queue
        {
            queue.drop_if_deserted(&self.flight.queued_at);
        }
    }
}
