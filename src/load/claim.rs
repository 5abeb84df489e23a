//! A claim on a key, and how its answer reaches the table and the waiting callers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::unshared::Pass;
use crate::clock::{self, NEVER, SECOND, Tick};
use crate::engine::{
    Engine, Failure, Flight, KeyState, Outcome, Retiming, Runner, Slot, Terms, Tether, Writer,
};
use crate::expiry::{Limits, Metadata};
use crate::hash::KeyHash;
use crate::stats::Counter;
use crate::{Error, ErrorKind, Expiry, Key, Value};

/// A loaded value, no such key, or a failure.
pub(crate) type Answer<V> = Result<Option<V>, Error>;

/// Comes with an answer from another cache, which has already chosen its expiry.
#[derive(Clone, Copy)]
pub(crate) struct Freshness {
    pub(crate) age: Tick,
    /// Nothing of the answer is kept past this.
    pub(crate) until: Tick,
}

/// Whether a claim holds its key's pause in refreshing: see `KeyState::paused_until`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pause {
    NotHeld,
    BesideFlight,
    /// It refreshes a key that has no entry here, and so has no flight in the key's state.
    Detached,
}

/// A load's right to store its answer. It stands while its flight is in the key's state.
///
/// However it is dropped, its callers get an outcome and its key is loadable again.
pub(crate) struct LoadClaim<K: Key, V: Value> {
    pub(super) tether: Arc<Tether<K, V>>,
    pub(crate) key: K,
    pub(super) hash: KeyHash,
    pub(crate) flight: Arc<Flight<V>>,
    pause: Pause,
    /// It shares no batch and awaits no lease, as when another load of the key waits for it.
    pub(crate) goes_alone: bool,
    /// Its caller waits, and may take the flight over: see `Succession`.
    pub(super) is_successor: bool,
    /// A loader's answer has been passed on. A key may be in several queries, and the first wins.
    pub(super) is_delivered: AtomicBool,
}

impl<K: Key, V: Value> LoadClaim<K, V> {
    /// Any earlier claim on the key is revoked.
    pub(super) fn stake(
        engine: &Engine<K, V>,
        writer: &mut Writer<'_, K, V>,
        hash: KeyHash,
        key: K,
        terms: Terms,
    ) -> Self {
        let runtime = (terms.runner == Runner::Task).then(|| engine.tasks.runtime()).flatten();
        let flight = Flight::new(terms, writer.now, engine.bookmark_tags(), runtime);
        let is_barred = !engine.admits_load(hash);
        writer.edit_state(hash, &key, |_, state| {
            state.flight = Some(flight.clone());
            state.retiming = is_barred.then(|| Box::new(Retiming::over()));
            state.sweeps_ended = engine.sweeps_ended();
        });
        Self::new(engine, hash, key, flight)
    }

    /// The caller holds the shard's lock.
    pub(super) fn as_successor(
        engine: &Engine<K, V>,
        hash: KeyHash,
        key: K,
        flight: &Arc<Flight<V>>,
    ) -> Self {
        flight.succession().add_successor();
        let mut claim = Self::new(engine, hash, key, flight.clone());
        claim.is_successor = true;
        claim
    }

    /// A claim that never stood, so its answer is not stored.
    pub(super) fn revoked(engine: &Engine<K, V>, key: K, terms: Terms) -> Self {
        Self::new(
            engine,
            engine.hash(&key),
            key,
            Flight::new(terms, engine.clock.now(), None, None),
        )
    }

    fn new(engine: &Engine<K, V>, hash: KeyHash, key: K, flight: Arc<Flight<V>>) -> Self {
        Self {
            tether: engine.tether(),
            key,
            hash,
            flight,
            pause: Pause::NotHeld,
            goes_alone: false,
            is_successor: false,
            is_delivered: false.into(),
        }
    }

    /// A claim, unless the entry is young, or a load of it is running or paused.
    ///
    /// A source with a cache of its own may find that its value `is_old`, though this table keeps
    /// no entry of it. Reads must not wait for that refresh, so its claim is detached.
    pub(crate) fn for_refresh(
        engine: &Engine<K, V>,
        key: K,
        terms: Terms,
        is_old: bool,
    ) -> Option<Self> {
        let hash = engine.hash(&key);
        let mut writer = engine.write(hash);
        let (now, state) = (writer.now, writer.state(hash, &key));
        let is_loading = state.is_some_and(|state| state.flight.is_some());
        if state.is_some_and(|state| state.paused_until != 0) {
            return None;
        }
        // A task that runs keeps to its timeout by itself, and needs a moment to say so.
        let grace = if terms.is_init() { 0 } else { SECOND };
        let until = clock::after(now, clock::span(engine.loading.timeout) + grace);
        match writer.live(hash, &key).map(|(_, slot)| engine.is_old(slot, now)) {
            Some(true) if !is_loading => {
                // It has no waiters that would notice if its caller or its runtime stalled.
                writer.edit_state(hash, &key, |_, state| state.paused_until = until);
                let mut claim = Self::stake(engine, &mut writer, hash, key, terms);
                claim.pause = Pause::BesideFlight;
                Some(claim)
            }
            None if is_old => {
                writer.edit_state(hash, &key, |_, state| state.paused_until = until);
                let mut claim = Self::new(engine, hash, key, Flight::new(terms, now, None, None));
                claim.pause = Pause::Detached;
                Some(claim)
            }
            _ => None,
        }
    }

    /// Stores the answer unless a write has revoked the claim, and wakes the callers.
    pub(crate) fn land(&self, answer: Answer<V>, freshness: Option<Freshness>) {
        if let Some(engine) = self.unanswered() {
            self.land_in(&engine, answer, freshness, Expiry::DEFAULT);
        }
    }

    /// For a caller that has the engine at hand: threads contend for its reference count. `expiry`
    /// is for a value that has no `freshness`.
    pub(super) fn land_in(
        &self,
        engine: &Engine<K, V>,
        answer: Answer<V>,
        freshness: Option<Freshness>,
        expiry: Expiry,
    ) {
        let until = freshness.map_or(NEVER, |freshness| freshness.until);
        let store = |answer| {
            catch_unwind(AssertUnwindSafe(|| match answer {
                Ok(Some(value)) => Ok(Some(self.store(engine, value, freshness, expiry))),
                Ok(None) => self.store_absence(engine, Ok(()), until),
                Err(error) => self.store_absence(engine, Err(error), until),
            }))
        };
        let stored = store(answer).or_else(|panic| {
            engine.counters.add(Counter::LoadErrors, 1);
            store(Err(Error::from_panic(panic)))
        });
        match stored {
            Ok(outcome) => _ = self.flight.outcome.set(outcome),
            Err(panic) => self.abandon(Error::from_panic(panic)),
        }
    }

    /// Counts a failed load and lands its error, unless it has been answered already.
    pub(crate) fn fail(&self, error: Error) {
        if Pass::is(&error) {
            self.abandon(error);
        } else if let Some(engine) = self.unanswered() {
            engine.counters.add(Counter::LoadErrors, 1);
            if !self.flight.succession.get().is_some_and(|rest| rest.drops_error()) {
                self.land_in(&engine, Err(error), None, Expiry::DEFAULT);
            }
        }
    }

    /// Gives the claim up if no caller is waiting, and says whether it is over.
    pub(super) fn withdraw(&self) -> bool {
        let Some(engine) = self.unanswered() else { return true };
        let mut writer = engine.write(self.hash);
        if self.flight.waiters.load(SeqCst) > 0 {
            return false;
        }
        self.end(&mut writer);
        _ = self.flight.outcome.set(Ok(None));
        true
    }

    fn unanswered(&self) -> Option<Arc<Engine<K, V>>> {
        self.tether.engine.upgrade().filter(|_| !self.flight.outcome.initialized())
    }

    /// Takes the claim out of its key's state, and says whether it still stood.
    fn end(&self, writer: &mut Writer<'_, K, V>) -> bool {
        let stood = writer.end_flight(self.hash, &self.flight);
        let holds_pause = self.pause == Pause::BesideFlight || self.flight.terms.is_init();
        if self.pause == Pause::Detached || stood && holds_pause {
            writer.end_pause(self.hash);
        }
        stood
    }

    /// The key's state, if this claim's answer may be kept.
    fn standing<'w>(
        &self,
        engine: &Engine<K, V>,
        writer: &'w mut Writer<'_, K, V>,
    ) -> Option<&'w KeyState<K, V>> {
        let now = writer.now;
        let state = writer.state_of(self.hash, &self.flight)?;
        (now < state.load_deadline() && !engine.load_overlaps_a_sweep(state)).then_some(state)
    }

    fn store(
        &self,
        engine: &Engine<K, V>,
        value: V,
        freshness: Option<Freshness>,
        expiry: Expiry,
    ) -> Slot<V> {
        let (hash, key, kept) = (self.hash, self.key.clone(), value.clone());
        let Freshness { age, mut until } = freshness.unwrap_or(Freshness { age: 0, until: NEVER });
        let mut limits = match freshness {
            Some(_) => Limits::until(until),
            None => engine.limits(expiry, &key, &value),
        };
        let share = engine.share(&key, &kept);
        let mut new;
        let mut writer = engine.write_at(hash, engine.make_room(Some(share.weight)));
        let is_outdated = engine.is_outdated(self.flight.bookmark.as_deref(), &key, &value);
        if is_outdated {
            self.flight.is_outdated.store(true, SeqCst);
        }
        let born = writer.now.saturating_sub(age);
        let standing = self.standing(engine, &mut writer).filter(|_| !is_outdated);
        let Some(&KeyState { is_computing, ref retiming, .. }) = standing else {
            self.end(&mut writer);
            return Slot::new(hash, value, Metadata::new(born, limits));
        };
        if let Some(retiming) = retiming {
            until = until.min(retiming.deadline);
            limits = match freshness {
                Some(_) => Limits::until(until),
                None => engine.limits(retiming.expiry, &key, &value).counted_from(retiming.asked),
            };
        }
        let meta = match writer.live(hash, &key) {
            Some((_, old)) => old.meta.refreshed(born, limits, engine.tracks_access),
            None => Metadata::new(born, limits),
        };
        // Either write ends the claim.
        if until > writer.now {
            new = Some((key, Slot::new(hash, kept, meta.clone())));
            writer.put(&mut new, share);
        } else {
            writer.delete_unseen(hash, &key);
        }
        self.spare_compute(&mut writer, is_computing);
        Slot::new(hash, value, meta)
    }

    fn store_absence(
        &self,
        engine: &Engine<K, V>,
        absence: Result<(), Error>,
        until: Tick,
    ) -> Outcome<V> {
        let (hash, key, settings) = (self.hash, &self.key, &engine.loading);
        let stale;
        let mut writer = engine.write(hash);
        let standing = self.standing(engine, &mut writer);
        let (stands, is_computing) =
            (standing.is_some(), standing.is_some_and(|it| it.is_computing));
        let until = until.min(standing.map_or(NEVER, KeyState::load_deadline));
        let now = writer.now;
        self.end(&mut writer);
        // Nothing tells which tags the missing value would have had.
        let is_outdated =
            absence.is_ok() && self.flight.bookmark.as_ref().is_some_and(|it| it.has_seen_any());
        if is_outdated {
            self.flight.is_outdated.store(true, SeqCst);
        }
        if stands && absence.is_ok() {
            writer.delete_unseen(hash, key);
            self.spare_compute(&mut writer, is_computing);
        }
        let is_live = writer.live(hash, key).is_some();
        stale = writer.state(hash, key).and_then(KeyState::stale).cloned();
        if self.pause == Pause::Detached && absence.is_err() || stands && is_live {
            let backoff = if self.flight.terms.is_init() { 0 } else { settings.error_backoff };
            let until = clock::after(now, backoff.max(SECOND));
            writer.edit_state(hash, key, |_, state| state.paused_until = until);
        } else if stands && !is_outdated {
            let span = match absence {
                Ok(()) => settings.not_found_ttl,
                // Another caller may not be able to return an init's error, only the stale value.
                Err(_) if self.flight.terms.is_init() && stale.is_none() => 0,
                Err(_) => settings.error_backoff,
            };
            writer.remember(hash, key, absence.clone(), until.min(clock::after(now, span)));
        }
        absence.map(|()| None).map_err(|error| Failure::new(error, stale))
    }

    /// A load's answer is no caller's write, so a `compute` that it revoked stands again.
    fn spare_compute(&self, writer: &mut Writer<'_, K, V>, was_computing: bool) {
        if was_computing {
            writer.edit_state(self.hash, &self.key, |_, state| state.is_computing = true);
        }
    }

    /// Leaves an init's flight to its other leaders and successors, and says whether there are any.
    fn hand_on(&self) -> bool {
        let Some(engine) = self.tether.engine.upgrade() else { return false };
        let mut writer = engine.write(self.hash);
        match self.flight.succession.get().filter(|rest| rest.resign(self.is_successor)) {
            Some(rest) if !rest.is_vacant() => true,
            Some(rest) if writer.state_of(self.hash, &self.flight).is_some() => {
                drop(writer);
                rest.announce_vacancy();
                true
            }
            // Under the same lock, so that no successor joins a flight that is about to end.
            _ => {
                self.end(&mut writer);
                false
            }
        }
    }

    /// Ends a load whose caller stopped being polled. Its waiters ask again, so none sees an error.
    #[cfg(feature = "shared")]
    pub(crate) fn give_up(&self) {
        let error = Error::new(ErrorKind::Loader, "the load was given up: its caller has stalled");
        self.end_in(Failure { error, stale: None, is_given_up: true });
    }

    pub(crate) fn abandon(&self, error: Error) {
        self.end_in(Failure::new(error, None));
    }

    /// Runs no user code that could keep the callers from an outcome.
    fn end_in(&self, failure: Failure<V>) {
        if let Some(engine) = self.tether.engine.upgrade() {
            self.end(&mut engine.write(self.hash));
        }
        _ = self.flight.outcome.set(Err(failure));
    }
}

impl<K: Key, V: Value> Drop for LoadClaim<K, V> {
    fn drop(&mut self) {
        if !self.flight.outcome.initialized() && !self.hand_on() {
            self.abandon(match std::thread::panicking() {
                true => Error::new(ErrorKind::Panicked, "the load's task or its caller panicked"),
                false => Error::new(ErrorKind::NoRuntime, "the load has no running Tokio runtime"),
            });
        }
    }
}
