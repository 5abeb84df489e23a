//! A writer's work on key states.
//!
//! A state is taken out, changed, and put back by `put_state`, which alone keeps its timer, its
//! share of `hidden_weight` and its entry's flag in step. No user code runs while it is out.

use std::hash::Hasher;
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Writer;
use crate::catch_panic::catch_panic;
use crate::clock::{self, NEVER, Tick};
use crate::engine::effects::Garbage;
use crate::engine::key_state::Retiming;
use crate::engine::shard::is_key;
use crate::engine::{Flight, KeyState, Slot, bytes};
use crate::eviction::{Reservation, Share};
use crate::expiry::Flag;
use crate::hash::{ByteCount, KeyHash, Query};
use crate::{Error, Key, Value};

/// A weighted budget has room for this many absences, in case its unit is not the byte.
const LEAST_ABSENCES: u64 = 1_024;
/// What a key state's timer and reservation take.
const BOOKKEEPING_BYTES: usize = 48;

type Edit<K, V> = fn(&mut KeyState<K, V>);

impl<K: Key, V: Value> Writer<'_, K, V> {
    /// The key's state, with the parts that have ended gone.
    pub(crate) fn state(&mut self, hash: KeyHash, key: &K) -> Option<&KeyState<K, V>> {
        self.reap_states(hash);
        let budget = self.effects.engine.budget.get();
        let state = self.states()?.get(hash.wide(), |state| state.key == *key)?;
        budget.inspect(|budget| _ = budget.touch(state.reservation));
        Some(state)
    }

    pub(super) fn reap_states(&mut self, hash: KeyHash) {
        let now = self.now;
        self.edit_states(hash, |state| state.deadline() <= now, |_| {});
    }

    /// Changes the key's state, which is made if there is none.
    pub(crate) fn edit_state(
        &mut self,
        hash: KeyHash,
        key: &K,
        edit: impl FnOnce(&mut Self, &mut KeyState<K, V>),
    ) {
        let state = self.take_state(hash, |state| state.key == *key);
        let mut state = state.unwrap_or_else(|| KeyState::new(key.clone(), hash));
        edit(self, &mut state);
        self.put_state(state);
    }

    /// Changes the states under `hash` that are `wanted`, in a way that stops them being so, and
    /// says whether there were any.
    pub(crate) fn edit_states(
        &mut self,
        hash: KeyHash,
        wanted: impl Fn(&KeyState<K, V>) -> bool,
        edit: Edit<K, V>,
    ) -> bool {
        let mut found = false;
        while let Some(mut state) = self.take_state(hash, &wanted) {
            edit(&mut state);
            self.put_state(state);
            found = true;
        }
        found
    }

    pub(in crate::engine) fn edit_all_states(&mut self, edit: Edit<K, V>) {
        for mut state in self.states().map(take).unwrap_or_default() {
            self.hide(state.reservation, u64::wrapping_neg);
            edit(&mut state);
            self.put_state(state);
        }
    }

    /// What every write does to its key: no running load or `compute` may store its answer, and no
    /// earlier load still answers. It says whether the key is live.
    #[inline(always)]
    pub(crate) fn revoke(&mut self, hash: KeyHash, key: impl Query<K>) -> bool {
        // First, since a due entry leaves a stale value behind.
        let entry_has_state = self.live(hash, key).map(|(_, slot)| slot.meta.has(Flag::KeyState));
        if entry_has_state != Some(false)
            && let Some(mut state) = self.take_state(hash, |state| key.is(&state.key))
        {
            state.forget();
            // A pause that belongs to no entry stays: see `LoadClaim::for_refresh`.
            let paused_until = if entry_has_state.is_none() { state.paused_until } else { 0 };
            self.put_state(KeyState { flight: None, is_computing: false, paused_until, ..state });
        }
        entry_has_state.is_some()
    }

    /// What an `expire` does to a key's state: no value changes, so nothing is revoked.
    pub(in crate::engine) fn retime_state(
        &mut self,
        hash: KeyHash,
        key: impl Query<K>,
        retiming: Retiming,
    ) {
        self.reap_states(hash);
        if let Some(mut state) = self.take_state(hash, |state| key.is(&state.key)) {
            if state.load_deadline() <= self.now {
                state.flight = None;
            }
            state.retiming = Some(Box::new(retiming));
            state.absence_until = state.absence_until.min(retiming.deadline);
            self.put_state(state);
        }
    }

    /// Takes a flight out of its key's state, and says whether it was there.
    pub(crate) fn end_flight(&mut self, hash: KeyHash, flight: &Arc<Flight<V>>) -> bool {
        self.edit_states(hash, |state| state.has(flight), |state| state.flight = None)
    }

    /// Stops the key's running `compute` from making its change, and says whether it still could.
    pub(crate) fn end_compute(&mut self, hash: KeyHash, key: &K) -> bool {
        let is_own = |state: &KeyState<K, V>| state.is_computing && state.key == *key;
        self.edit_states(hash, is_own, |state| state.is_computing = false)
    }

    /// The state of the key that a flight loads, unless the flight has been revoked.
    pub(crate) fn state_of(
        &mut self,
        hash: KeyHash,
        flight: &Arc<Flight<V>>,
    ) -> Option<&KeyState<K, V>> {
        self.reap_states(hash);
        self.states()?.get(hash.wide(), |state| state.has(flight))
    }

    /// A pause in refreshing goes with its entry.
    #[cold]
    pub(crate) fn end_pause(&mut self, hash: KeyHash) {
        self.edit_states(hash, |state| state.paused_until != 0, |state| state.paused_until = 0);
    }

    /// Has loading reads of a key that is not live answered with `absence`.
    pub(crate) fn remember(
        &mut self,
        hash: KeyHash,
        key: &K,
        absence: Result<(), Error>,
        until: Tick,
    ) {
        if until <= self.now {
            return;
        }
        let share = Share::of(self.weigh_absence(key, absence.as_ref().err()));
        self.edit_state(hash, key, |writer, state| {
            let fits = match &state.stale {
                Some(_) => writer.weigh_beside_stale(state, absence.as_ref().err()),
                None => writer.effects.reserve(&mut state.reservation, hash, share),
            };
            let is_miss = absence.is_ok();
            if is_miss != state.remembers_a_miss() {
                writer.index_miss(hash, is_miss);
            }
            let old = state.absence.replace(absence);
            writer.effects.drop_later(old.and_then(Result::err).map(Garbage::Error));
            state.absence_until = if fits { until } else { 0 };
        });
    }

    /// Beside a stale value an absence weighs nothing, so as not to evict what it protects. Only a
    /// budget in bytes must count an error. It says whether the two may stay.
    fn weigh_beside_stale(&mut self, state: &mut KeyState<K, V>, error: Option<&Error>) -> bool {
        let is_due = self.effects.engine.counts_bytes && !state.has_weighed_an_error;
        let Some(error) = error.filter(|_| is_due) else { return true };
        state.has_weighed_an_error = true;
        let stays = self.effects.demote(&mut state.reservation, state.hash, error.bytes() as u64);
        if !stays {
            state.forget();
        }
        stays
    }

    /// No weigher can weigh it, so in a weighted table it counts for the bytes that it takes.
    fn weigh_absence(&self, key: &K, error: Option<&Error>) -> u64 {
        let engine = self.effects.engine;
        if engine.counts_bytes {
            return bytes::of_absence::<K, V>(key, error);
        }
        let budget = engine.budget.get().filter(|budget| budget.is_weighted());
        // A hash table has up to two buckets for each item.
        let own = 2 * size_of::<KeyState<K, V>>() + BOOKKEEPING_BYTES;
        let mut bytes = ByteCount(own + error.map_or(0, Error::bytes));
        key.hash(&mut bytes);
        budget.map_or(1, |budget| bytes.finish().min(budget.max() / LEAST_ABSENCES).max(1))
    }

    /// Hands an expired entry's reservation to a stale copy of it.
    #[cold]
    pub(super) fn keep_stale(&mut self, key: &K, slot: &mut Slot<V>, latest: Tick) {
        let (engine, hash) = (self.effects.engine, slot.hash);
        let until = clock::after(slot.meta.deadline().min(latest), engine.loading.stale_if_error);
        let mut stale = None;
        catch_panic(&engine.name, || {
            let copy = stale.insert(Box::new(Slot::new(hash, slot.value(), slot.meta.stale())));
            let extra = match engine.counts_bytes {
                true => bytes::of_going_stale::<K, V>(&slot.meta, &copy.meta),
                false => 0,
            };
            self.edit_state(hash, key, |writer, state| {
                state.reservation = std::mem::replace(&mut slot.reservation, Reservation::NONE);
                state.has_weighed_an_error = false;
                let stays = writer.effects.demote(&mut state.reservation, hash, extra);
                state.stale_until = if stays { until } else { 0 };
                state.stale = stale.take();
            });
        });
        self.effects.drop_later(stale.map(Garbage::Stale));
    }

    #[inline(always)]
    fn take_state(
        &mut self,
        hash: KeyHash,
        wanted: impl Fn(&KeyState<K, V>) -> bool,
    ) -> Option<KeyState<K, V>> {
        let is_wanted = |state: &KeyState<K, V>| state.hash == hash && wanted(state);
        let state = self.states()?.remove_entry(hash.wide(), is_wanted)?;
        self.hide(state.reservation, u64::wrapping_neg);
        self.has_taken_a_state = true;
        Some(state)
    }

    fn put_state(&mut self, mut state: KeyState<K, V>) {
        if (1..=self.now).contains(&state.paused_until) {
            // A refresh has stalled. A call of `refresh` may have started a younger load.
            let timeout = clock::span(self.effects.engine.loading.timeout);
            let is_overdue = |flight: &Flight<V>| clock::after(flight.started, timeout) <= self.now;
            state.flight.take_if(|flight| flight.terms.is_init() || is_overdue(flight));
        }
        if state.flight.is_none() {
            state.retiming = None;
        }
        for end in [&mut state.stale_until, &mut state.absence_until, &mut state.paused_until] {
            *end = if *end <= self.now { 0 } else { *end };
        }
        let stale = state.stale.take_if(|_| state.stale_until == 0);
        if stale.is_some() && self.effects.engine.tagging.is_some() {
            self.untag(state.hash, &state.key);
        }
        self.effects.drop_later(stale.map(Garbage::Stale));
        let ended = state.absence.take_if(|_| state.absence_until == 0);
        if matches!(ended, Some(Ok(()))) {
            self.index_miss(state.hash, false);
        }
        self.effects.drop_later(ended.and_then(Result::err).map(Garbage::Error));
        let has_answers = state.stale.is_some() || state.absence.is_some();
        if !has_answers {
            self.effects.release(&mut state.reservation);
        }
        self.hide(state.reservation, |weight| weight);
        let (hash, deadline) = (state.hash, state.deadline());
        let is_needed =
            has_answers || state.flight.is_some() || state.is_computing || state.paused_until != 0;
        // If `Eq` panics, the flag errs on the side of being set.
        let (table, is_own) = (&self.effects.engine.name, is_key(hash, &state.key));
        let is_own = move |pair: &_| catch_panic(table, || is_own(pair)).unwrap_or(is_needed);
        if let Some((_, slot)) = self.entries.get_mut(hash.wide(), is_own) {
            slot.get_mut().meta.set(Flag::KeyState, is_needed);
        }
        if !is_needed {
            return self.effects.drop_later(Some(Garbage::Key(state.key)));
        }
        // Other shards share its cache line.
        if !self.effects.shard.has_states.load(Relaxed) {
            self.effects.shard.has_states.store(true, Relaxed);
        }
        self.side().states.insert(hash.wide(), state, |state| state.hash.wide());
        if deadline != NEVER {
            self.file_timer(hash, deadline);
        }
    }

    /// Adds a reservation's weight to `hidden_weight`, or with `wrapping_neg` takes it away.
    fn hide(&self, reservation: Reservation, sign: fn(u64) -> u64) {
        let engine = self.effects.engine;
        if let Some(budget) = engine.budget.get().filter(|_| reservation != Reservation::NONE) {
            engine.hidden_weight.fetch_add(sign(budget.weight_of(reservation)), Relaxed);
        }
    }
}
