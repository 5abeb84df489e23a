//! Loads that run in their caller, and so may borrow from it.

use std::borrow::Borrow;
use std::convert::Infallible;
use std::hash::Hash;
use std::marker::PhantomData;
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::oneshot;

use super::chain::{Callers, Chain, Step};
use super::landing::{Landing, TaskEnd};
use super::waiter::{Staked, Waiter};
use super::{LoadClaim, Purpose, Reader, Relay, Source};
use crate::clock::{MILLISECOND, Tick};
use crate::engine::{Engine, Flight, Runner, Slot, Terms};
use crate::hash::KeyHash;
use crate::pace::{charge_next_call, cooperate_briefly};
use crate::stats::Counter;
use crate::{Error, Expiry, Key, Value};

/// An init that takes this long is no brief call, and spends a whole unit of Tokio's budget.
const SLOW_INIT: Tick = MILLISECOND / 10;

/// A source whose load is its caller's init.
pub(crate) trait InitSource<K: Key, V: Value>: Source {
    /// Decides who lands the claim.
    fn lead(&self, _: &Engine<K, V>, claim: LoadClaim<K, V>, _: Purpose) -> Lead<K, V> {
        Lead::Caller(claim)
    }
}

pub(crate) enum Lead<K: Key, V: Value> {
    Caller(LoadClaim<K, V>),
    /// It looks elsewhere first, and sends a handoff if it needs the init.
    #[cfg_attr(not(feature = "shared"), expect(dead_code))]
    Task(oneshot::Receiver<Handoff<V>>),
}

/// A task's request that its caller run a closure, since only that can answer the task's one claim.
pub(crate) struct Handoff<V> {
    pub(crate) relay: Relay<V>,
    /// Tells the task that the closure is about to run. It fails if the task has given up.
    pub(crate) taken: oneshot::Sender<()>,
    pub(crate) task_end: TaskEnd<V>,
}

/// An init that fails with `E`, on a local table.
pub(crate) struct Init<E, const BLOCKS: bool>(pub(crate) PhantomData<fn() -> E>);

impl<E: 'static, const BLOCKS: bool> Source for Init<E, BLOCKS> {
    fn terms(&self) -> Terms {
        Terms::of_init::<E>(if BLOCKS { Runner::Thread } else { Runner::Caller })
    }
}

impl<K: Key, V: Value, E: 'static, const BLOCKS: bool> InitSource<K, V> for Init<E, BLOCKS> {}

impl<'a, K: Key, V: Value, S: InitSource<K, V>> Reader<'a, K, V, S> {
    /// With a source that blocks, and an init that is ready, it ends in its first poll.
    ///
    /// `finish` spares its callers a `map`, whose future the compiler cannot prove `Send` when `V`
    /// has a lifetime in it.
    #[expect(clippy::manual_async_fn, reason = "an `async fn` would hold its arguments twice")]
    pub(crate) fn read_or_init<Q, E, F, R>(
        self,
        key: &Q,
        init: impl FnOnce() -> F,
        finish: impl FnOnce(Result<V, Arc<E>>) -> R,
    ) -> impl Future<Output = R>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
        F: Future<Output = Result<V, E>>,
        E: Send + Sync + 'static,
    {
        async move {
            if self.source.terms().runner != Runner::Thread {
                cooperate_briefly().await;
            }
            // Boxed, so that a hit's future stays small.
            let renewal = match self.hit(key, Slot::value) {
                Some((value, false)) => return finish(Ok(value)),
                old => Box::pin(self.renew(key.to_owned().into(), old.map(|(old, _)| old), init)),
            };
            finish(renewal.await)
        }
    }

    /// `old` is a live value that is due for a refresh. It stands in for any failure.
    async fn renew<E: Send + Sync + 'static, F: Future<Output = Result<V, E>>>(
        mut self,
        key: K,
        mut old: Option<V>,
        init: impl FnOnce() -> F,
    ) -> Result<V, Arc<E>> {
        let landing = match self.take_turn(&key, &mut old).await {
            Continue(landing) => landing,
            Break(result) => return result,
        };
        let (engine, hash) = (self.engine, self.engine.hash(&key));
        let error = match run(engine, key, &landing, init).await.map_err(Arc::new) {
            Ok(value) => return Ok(keep(engine, landing, value).await),
            Err(error) => error,
        };
        let flight = landing.flight().clone();
        landing.send(engine, Err(Error::from_init(error.clone())), Expiry::DEFAULT).landed().await;
        self.stand_in(old, hash, &flight).ok_or(error)
    }

    /// A `renew` for a source whose terms name `OwnError`. The error stays with its caller.
    #[cfg(feature = "macros")]
    pub(crate) async fn renew_with_own_error<E, F: Future<Output = Result<V, E>>>(
        mut self,
        key: K,
        mut old: Option<V>,
        init: impl FnOnce() -> F,
    ) -> Result<V, E> {
        let landing = match self.take_turn(&key, &mut old).await {
            Continue(landing) => landing,
            Break(result) => return Ok(sure(result)),
        };
        let (engine, hash) = (self.engine, self.engine.hash(&key));
        let value = match run(engine, key, &landing, init).await {
            Ok(value) => value,
            // Nothing is awaited beside the error, so that it need not be `Send`.
            Err(error) => {
                let stand_in = self.stand_in(old, hash, landing.flight());
                landing.send(engine, Err(super::OwnError::error()), Expiry::DEFAULT);
                return stand_in.ok_or(error);
            }
        };
        Ok(keep(engine, landing, value).await)
    }

    /// A value for a leader that failed. Its flight may have gone on under another.
    fn stand_in(&self, old: Option<V>, hash: KeyHash, flight: &Arc<Flight<V>>) -> Option<V> {
        let engine = self.engine;
        let stale = || {
            let mut writer = engine.write(hash);
            let stale = writer.state_of(hash, flight)?.stale()?.value();
            engine.counters.add(Counter::StaleServed, 1);
            Some(stale)
        };
        let landed = || self.answer(flight, flight.outcome.get()?, Slot::value).ok()?;
        let value = old.or_else(stale).or_else(landed)?;
        tracing::warn!(table = &*engine.name, "an init failed; another value answered");
        Some(value)
    }

    /// Ends in the caller's result, or else in its turn to run its init.
    pub(super) async fn take_turn<E: Send + Sync + 'static>(
        &mut self,
        key: &K,
        old: &mut Option<V>,
    ) -> ControlFlow<Result<V, Arc<E>>, Landing<K, V>> {
        let (engine, terms) = (self.engine, self.source.terms());
        let unstored = || Continue(Landing::Claim(LoadClaim::revoked(engine, key.clone(), terms)));
        // It goes round again if a store answers its miss with a value that is old.
        let mut is_old_in_store = false;
        loop {
            let (claim, purpose) = match old {
                Some(old) => {
                    match LoadClaim::for_refresh(engine, key.clone(), terms, is_old_in_store) {
                        Some(claim) => (claim, Purpose::Refresh),
                        None => return Break(Ok(old.clone())),
                    }
                }
                None if Chain::current().is_loading(engine.id(), key) => return unstored(),
                None => match self.seek(key).await {
                    (_, Some(claim)) => (claim, Purpose::Miss),
                    (waiter, None) => {
                        return self.result(&waiter.flight).map_or_else(unstored, Break);
                    }
                },
            };
            let flight = claim.flight.clone();
            let handoff = match self.source.lead(engine, claim, purpose) {
                Lead::Caller(claim) => return Continue(Landing::Claim(claim)),
                Lead::Task(handoff) => handoff,
            };
            if let Ok(Handoff { relay, taken, task_end }) = handoff.await {
                _ = taken.send(());
                return Continue(Landing::Relay(relay, flight, task_end));
            }
            is_old_in_store = flight.wants_refresh.load(SeqCst);
            match self.result(&flight).or_else(|| old.clone().map(Ok)) {
                Some(Ok(value)) if is_old_in_store => *old = Some(value),
                found => return found.map_or_else(unstored, Break),
            }
        }
    }

    /// Waits for other callers' loads, until one has an outcome that this caller can return, or
    /// the claim is this caller's.
    async fn seek(&mut self, key: &K) -> Staked<'a, K, V> {
        let mut seeker = self.seeker();
        loop {
            let mut waiter = match Waiter::join_or_claim(self.engine, key.clone(), &seeker) {
                (mut waiter, None) if seeker.is_passed && waiter.has_joined => {
                    let claim = waiter.lead_as_well(key, seeker.own);
                    return (waiter, Some(claim));
                }
                (waiter, None) => waiter,
                claimed => return claimed,
            };
            if waiter.successor.is_some()
                && let Some(claim) = Box::pin(waiter.keep_time()).await
            {
                return (waiter, Some(claim));
            }
            waiter.wait(|_| {}).await;
            if waiter.outcome_for(&mut seeker).is_some() {
                return (waiter, None);
            }
        }
    }

    /// `None` for an outcome that an init's caller cannot return.
    fn result<E: Send + Sync + 'static>(&self, flight: &Flight<V>) -> Option<Result<V, Arc<E>>> {
        match self.answer(flight, flight.outcome.get()?, Slot::value) {
            Ok(found) => found.map(Ok),
            Err(error) => error.of_init()?.clone().downcast().ok().map(Err),
        }
    }
}

/// Lands a leader's value, and gives the one that it is to return.
async fn keep<K: Key, V: Value>(engine: &Engine<K, V>, landing: Landing<K, V>, value: V) -> V {
    let sent = landing.send(engine, Ok(value.clone()), Expiry::DEFAULT);
    sent.landed().await.unwrap_or(value)
}

/// Runs an init as the next step of the current chain, and counts it.
async fn run<K: Key, V: Value, F: Future>(
    engine: &Engine<K, V>,
    key: K,
    landing: &Landing<K, V>,
    init: impl FnOnce() -> F,
) -> F::Output {
    let started = landing.started(engine);
    let counters = &engine.counters;
    let caller = Callers::one(Chain::current());
    let step = Step::new(caller, engine.id(), [key].into(), [&**landing.flight()]);
    counters.add(Counter::Loads, 1);
    scopeguard::defer_on_unwind!(counters.add(Counter::LoadErrors, 1););
    let result = step.run(pin!(async { init().await })).await;
    let took = engine.clock.recent().saturating_sub(started);
    counters.add(Counter::LoadMicros, took);
    if took >= SLOW_INIT {
        charge_next_call();
    }
    result
}

/// For the result of an init that cannot fail.
pub(crate) fn sure<V>(result: Result<V, Arc<Infallible>>) -> V {
    result.unwrap_or_else(|never| match *never {})
}
