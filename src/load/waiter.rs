//! A caller that missed: it answers, joins a flight or claims one, and then it waits.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};

use tokio::runtime::Handle;

use super::chain::{Chain, Circle, Wait};
use super::claim::LoadClaim;
use super::seeker::Seeker;
use crate::clock::{self, NEVER, Tick, current_runtime};
use crate::engine::{Engine, Failure, Flight, Guarantee, KeyState, Outcome, Runner, Terms, Writer};
use crate::hash::KeyHash;
use crate::stats::Counter;
use crate::{Error, ErrorKind, Key, Value};

/// One caller's interest in a flight. An answer that is known at once is a flight that has landed.
pub(super) struct Waiter<'a, K: Key, V: Value> {
    pub(super) engine: &'a Engine<K, V>,
    pub(super) hash: KeyHash,
    pub(super) flight: Arc<Flight<V>>,
    /// When it stops waiting for a task whose own timeout it cannot rely on.
    pub(super) deadline: Tick,
    /// It has waited for an earlier flight, and so its deadline comes before this one's timeout.
    pub(super) is_short_of_time: bool,
    /// Another caller began the flight.
    pub(super) has_joined: bool,
    /// The caller is not async.
    pub(super) blocks: bool,
    /// It found a stale value, and `stale_if_slow` may let it return that.
    pub(super) has_stale: bool,
    /// It is there if the caller's own init could take the flight over.
    pub(super) successor: Option<Box<LoadClaim<K, V>>>,
    /// It may be there if the caller is itself a load.
    nested: Option<Arc<Wait>>,
}

pub(super) type Staked<'a, K, V> = (Waiter<'a, K, V>, Option<LoadClaim<K, V>>);

impl<'a, K: Key, V: Value> Waiter<'a, K, V> {
    fn new(engine: &'a Engine<K, V>, hash: KeyHash, flight: Arc<Flight<V>>) -> Self {
        flight.waiters.fetch_add(1, SeqCst);
        Self {
            engine,
            hash,
            deadline: clock::after(flight.started, clock::span(engine.loading.timeout)),
            flight,
            is_short_of_time: false,
            has_joined: false,
            blocks: false,
            has_stale: false,
            successor: None,
            nested: None,
        }
    }

    /// The claim is there if the caller is to start the load.
    pub(super) fn join_or_claim(
        engine: &'a Engine<K, V>,
        key: K,
        seeker: &Seeker,
    ) -> Staked<'a, K, V> {
        let (hash, chain, own) = (engine.hash(&key), Chain::current(), seeker.own);
        let known = |outcome| (Self::new(engine, hash, landed(own, None, outcome)), None);
        let is_cycle = chain.is_loading(engine.id(), &key);
        let mut goes_alone = seeker.is_passed || chain.has_merged(engine.id(), &key);
        loop {
            let mut writer = engine.write_at(hash, engine.clock.recent());
            let now = writer.now;
            if let Some((_, slot)) = writer.live(hash, &key) {
                return known(Ok(Some(slot.clone())));
            }
            let state = writer.state(hash, &key);
            if let Some(outcome) = state.and_then(|state| remembered(engine, state, own)) {
                return known(outcome);
            }
            if is_cycle {
                return known(Err(cycle(engine)));
            }
            let has_stale = state.is_some_and(|state| state.stale().is_some())
                && engine.loading.stale_if_slow != NEVER
                && own.guarantee > Guarantee::Looks;
            let flight = state
                .filter(|it| now < it.load_deadline() && it.sweeps_ended == engine.sweeps_ended())
                .and_then(|it| it.flight.as_ref());
            let Some(flight) = flight.filter(|flight| seeker.joins(flight.terms)) else {
                let (mut waiter, claim) =
                    Self::stake(engine, &mut writer, hash, key, own, goes_alone);
                drop(writer);
                waiter.has_stale = has_stale;
                waiter.keep_to(seeker.deadline);
                waiter.link_to_a_batch(&chain);
                return (waiter, claim);
            };
            let is_peer =
                own.is_init() && own.runner == flight.terms.runner && own.fails_like(flight.terms);
            let successor = is_peer
                .then(|| Box::new(LoadClaim::as_successor(engine, hash, key.clone(), flight)));
            flight.is_joined.store(true, SeqCst);
            let mut waiter = Self::new(engine, hash, flight.clone());
            waiter.has_joined = true;
            waiter.has_stale = has_stale;
            waiter.blocks = own.runner == Runner::Thread;
            waiter.successor = successor;
            // The flight may have stood still for long, on a runtime that nobody drives.
            waiter.deadline = clock::after(now, clock::span(engine.loading.timeout));
            waiter.keep_to(seeker.deadline);
            drop(writer);
            if let Some(queue) = &engine.load_queue {
                queue.note_awaited(&waiter.flight.queued_at);
            }
            match waiter.join_from(&chain) {
                Ok(()) => return (waiter, None),
                // As when an init asks for its own key, the inner one runs and is not stored.
                Err(Circle::Direct) if own.is_init() => {
                    let mut claim = LoadClaim::revoked(engine, key, own);
                    claim.goes_alone = true;
                    return (Self::new(engine, hash, claim.flight.clone()), Some(claim));
                }
                Err(Circle::Direct) => return known(Err(cycle(engine))),
                Err(Circle::ThroughABatch) => {
                    engine.write(hash).end_flight(hash, &waiter.flight);
                    goes_alone = true;
                }
            }
        }
    }

    /// Ignores all that the table knows of the key, and revokes whatever is running for it.
    pub(super) fn claim_anew(engine: &'a Engine<K, V>, key: K, own: Terms) -> Staked<'a, K, V> {
        let (hash, chain) = (engine.hash(&key), Chain::current());
        if chain.is_loading(engine.id(), &key) {
            return (Self::new(engine, hash, landed(own, None, Err(cycle(engine)))), None);
        }
        let mut writer = engine.write(hash);
        writer.end_compute(hash, &key);
        let (mut waiter, claim) = Self::stake(engine, &mut writer, hash, key, own, false);
        drop(writer);
        waiter.link_to_a_batch(&chain);
        (waiter, claim)
    }

    fn stake(
        engine: &'a Engine<K, V>,
        writer: &mut Writer<'_, K, V>,
        hash: KeyHash,
        key: K,
        own: Terms,
        goes_alone: bool,
    ) -> Staked<'a, K, V> {
        let mut claim = LoadClaim::stake(engine, writer, hash, key, own);
        claim.goes_alone = goes_alone;
        (Self::new(engine, hash, claim.flight.clone()), Some(claim))
    }

    /// For a caller that has joined a flight and is not to wait. It becomes one more leader if it
    /// can, and then the first value stands. Otherwise its value is not stored.
    pub(super) fn lead_as_well(&mut self, key: &K, own: Terms) -> LoadClaim<K, V> {
        let mut writer = self.engine.write(self.hash);
        let promoted = self.promote(&mut writer);
        drop(writer);
        let mut claim =
            promoted.unwrap_or_else(|| LoadClaim::revoked(self.engine, key.clone(), own));
        claim.goes_alone = true;
        claim
    }

    /// Makes a successor a leader, unless its flight has been revoked.
    pub(super) fn promote(&mut self, writer: &mut Writer<'_, K, V>) -> Option<LoadClaim<K, V>> {
        writer.state_of(self.hash, &self.flight)?;
        let mut claim = self.successor.take()?;
        claim.is_successor = false;
        self.flight.succession().promote_successor(writer.now);
        Some(*claim)
    }

    fn keep_to(&mut self, deadline: Tick) {
        self.is_short_of_time = deadline < self.deadline;
        self.deadline = self.deadline.min(deadline);
    }

    /// A load inherits its caller's chain, but a merged batch cannot. So its callers note a wait.
    fn link_to_a_batch(&mut self, chain: &Chain) {
        if chain.is_in_a_load() && self.engine.load_queue.as_ref().is_some_and(|it| it.merges()) {
            // The flight has no step yet, so there is no circle to find.
            self.nested = chain.wait_for_flight::<K, V>(self.flight.clone()).ok();
        }
    }

    /// Sees to it that a load which joins this flight is not held up, or says why it must not join.
    fn join_from(&mut self, chain: &Chain) -> Result<(), Circle> {
        if !chain.is_in_a_load() {
            return Ok(());
        }
        match &self.engine.load_queue {
            Some(queue) if chain.includes(self.engine.id()) => queue.hurry(&self.flight.queued_at),
            Some(queue) => queue.end_window_of(&self.flight.queued_at),
            None => {}
        }
        self.nested = Some(chain.wait_for_flight::<K, V>(self.flight.clone())?);
        Ok(())
    }

    /// Waits until the flight has an outcome, or has been swapped for one that has: see
    /// `keep_time`. `assist` is polled meanwhile.
    #[expect(clippy::manual_async_fn, reason = "an `async fn` would hold its arguments twice")]
    pub(super) fn wait(
        &mut self,
        mut assist: impl FnMut(&mut Context<'_>),
    ) -> impl Future<Output = ()> {
        async move {
            if !self.has_stale && !self.is_short_of_time && self.flight.terms.runner == Runner::Task
            {
                // A task keeps to its timeout if its runtime is driven, as the one that polls us
                // is.
                let (waiter, assist) = (&*self, &mut assist);
                let mut landing = pin!(waiter.flight.outcome.wait());
                poll_fn(move |cx| {
                    assist(cx);
                    match landing.as_mut().poll(cx) {
                        Poll::Pending if waiter.is_on_its_runtime() => Poll::Pending,
                        _ => Poll::Ready(()),
                    }
                })
                .await;
            }
            if !self.flight.outcome.initialized() {
                // Boxed, since most waiters keep no time, and there may be millions.
                let mut timed = Box::pin(self.keep_time());
                poll_fn(|cx| {
                    assist(cx);
                    timed.as_mut().poll(cx)
                })
                .await;
            }
        }
    }

    pub(super) fn is_on_its_runtime(&self) -> bool {
        self.flight.runtime_id().is_some_and(|its| current_runtime() == Some(its))
    }

    /// Whether a load that this caller began would run on another runtime than the flight's.
    pub(super) fn has_another_runtime(&self) -> bool {
        let own = self.engine.tasks.runtime().map(|own| own.id());
        match self.flight.runtime_id() {
            Some(its) => own.is_some_and(|own| own != its),
            None => own.is_some() && self.has_joined,
        }
    }

    /// Whether the flight has failed for want of a runtime, and the caller is to try its own.
    pub(super) fn moves_on(&self, seeker: &mut Seeker) -> bool {
        let failure = self.flight.outcome.get().and_then(|outcome| outcome.as_ref().err());
        let moves_on = failure.is_some_and(|failure| failure.error.kind() == ErrorKind::NoRuntime)
            && self.flight.terms.runner == Runner::Task
            && self.has_another_runtime();
        if moves_on && !seeker.own.is_init() {
            seeker.deadline = self.deadline;
        }
        moves_on
    }

    /// The outcome of a flight that has landed, unless the caller is to ask the table again.
    pub(super) fn outcome_for(&self, seeker: &mut Seeker) -> Option<&Outcome<V>> {
        let is_accepted = !self.moves_on(seeker) && seeker.accepts(&self.flight, self.has_joined);
        self.flight.outcome.get().filter(|_| is_accepted)
    }
}

/// What the key's last load left, if it answers a caller with these terms.
fn remembered<K: Key, V: Value>(
    engine: &Engine<K, V>,
    state: &KeyState<K, V>,
    own: Terms,
) -> Option<Outcome<V>> {
    match state.absence.as_ref()? {
        Ok(()) => (own.guarantee != Guarantee::Finds).then_some(Ok(None)),
        Err(error) if !own.is_init() && error.of_init().is_none() => {
            Some(Err(Failure::new(error.clone(), state.stale().cloned())))
        }
        // The error is not of the caller's type, so only a stale value can spare the source.
        Err(_) => {
            let stale = state.stale().filter(|_| own.guarantee > Guarantee::Looks)?.clone();
            engine.counters.add(Counter::StaleServed, 1);
            Some(Ok(Some(stale)))
        }
    }
}

pub(super) fn landed<V>(
    terms: Terms,
    runtime: Option<Handle>,
    outcome: Outcome<V>,
) -> Arc<Flight<V>> {
    let flight = Flight::new(terms, 0, None, runtime);
    _ = flight.outcome.set(outcome);
    flight
}

fn cycle<K, V>(engine: &Engine<K, V>) -> Failure<V> {
    let cause = format!("a load in table `{}` asked for a key that it is loading", engine.name);
    Failure::new(Error::new(ErrorKind::Cycle, cause), None)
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
