//! A writer's work on load claims and on shadows.

use std::borrow::Borrow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Writer;
use super::aftermath::Litter;
use crate::clock::{self, NEVER, Tick};
use crate::contain::contain;
use crate::eviction::Seat;
use crate::hash::KeyHash;
use crate::table::core::Slot;
use crate::table::flight::Flight;
use crate::table::side::{Claim, Memory, Shadow};
use crate::{Entry, Key, Value};

impl<K: Key, V: Value> Writer<'_, K, V> {
    /// What every write does to its key: revokes its load, and drops its shadows.
    #[inline]
    pub(crate) fn forget<Q>(&mut self, hash: KeyHash, key: &Q)
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        if self.side.if_loading().is_some() {
            self.revoke(hash, key);
            self.remove_shadows(hash, |shadow| shadow.key.borrow() == key);
        }
    }

    pub(in crate::table) fn forget_all(&mut self) {
        self.forget_all_but(|_| false);
    }

    pub(super) fn forget_all_but(&mut self, stays: fn(&Memory<V>) -> bool) {
        let Some(side) = self.side.if_loading() else { return };
        let claims = std::mem::take(&mut side.claims);
        self.after.drop_later(Litter::LoadState(Box::new(claims)));
        self.drop_shadows_but(stays);
    }

    pub(crate) fn flight(&mut self, hash: KeyHash, key: &K) -> Option<&Arc<Flight<V>>> {
        let claims = &self.side.if_loading()?.claims;
        claims.find(hash.wide(), |claim| claim.key == *key).map(|claim| &claim.flight)
    }

    /// Any earlier claim on the key is revoked.
    pub(crate) fn claim(&mut self, hash: KeyHash, key: K, flight: &Arc<Flight<V>>) {
        self.revoke(hash, &key);
        let claim = Claim { key, hash, flight: flight.clone() };
        self.side.get().claims.insert_unique(hash.wide(), claim, |claim| claim.hash.wide());
        self.side.note_load_state();
    }

    fn revoke<Q>(&mut self, hash: KeyHash, key: &Q)
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        self.remove_claim(hash, |claim| claim.key.borrow() == key);
    }

    /// Ends this flight's claim, and says whether it still had one.
    pub(crate) fn release(&mut self, hash: KeyHash, flight: &Arc<Flight<V>>) -> bool {
        self.remove_claim(hash, |claim| Arc::ptr_eq(&claim.flight, flight))
    }

    fn remove_claim(&mut self, hash: KeyHash, wanted: impl Fn(&Claim<K, V>) -> bool) -> bool {
        let Some(side) = self.side.if_loading() else { return false };
        let Ok(found) = side.claims.find_entry(hash.wide(), wanted) else { return false };
        // The flight holds no value yet: it lands only after its claim has gone.
        let (Claim { key, .. }, _) = found.remove();
        self.after.drop_later(Litter::Key(key));
        self.side.note_load_state();
        true
    }

    /// The first of the key's unexpired shadows from which `read` gives something.
    pub(crate) fn recall<R>(
        &mut self,
        hash: KeyHash,
        key: &K,
        read: impl Fn(&Memory<V>) -> Option<R>,
    ) -> Option<R> {
        let mut result = None;
        let shadow = self.side.if_loading()?.shadows.find(hash.wide(), |shadow| {
            if self.now < shadow.until && shadow.key == *key {
                result = read(&shadow.memory);
            }
            result.is_some()
        })?;
        if let Some(budget) = self.after.core.budget.get() {
            budget.touch(shadow.seat);
        }
        result
    }

    /// Keeps `memory` for `span`, in place of any other but a stale value.
    pub(crate) fn remember(
        &mut self,
        hash: KeyHash,
        key: K,
        memory: Memory<V>,
        span: Tick,
        weight: u64,
    ) {
        self.remove_shadows(hash, |shadow| {
            shadow.key == key && !matches!(shadow.memory, Memory::Stale(_))
        });
        let seat = self.after.admit(hash, weight, false);
        let until = clock::after(self.now, span);
        self.add_shadow(Shadow { key, hash, seat, weight, until, memory });
    }

    /// Hands an expired entry's place in the budget to a stale copy of it.
    #[cold]
    pub(super) fn keep_stale(&mut self, key: &K, slot: &Slot<V>) {
        let core = self.after.core;
        let until = clock::after(slot.meta.deadline().min(self.now), core.loading.stale_if_error);
        let copy = || (key.clone(), Entry { stale: true, ..slot.entry(&core.clock) });
        let Some((key, entry)) = (self.now < until).then(|| contain(&core.name, copy)).flatten()
        else {
            return self.after.release(slot.seat);
        };
        let (weight, seat) = match core.budget.get() {
            Some(budget) => (budget.weight_of(slot.seat), budget.demote(slot.seat, slot.hash)),
            None => (0, Some(Seat::NONE)),
        };
        let (hash, seat) = (slot.hash, seat.unwrap_or(Seat::DOOMED));
        self.add_shadow(Shadow { key, hash, seat, weight, until, memory: Memory::Stale(entry) });
    }

    fn add_shadow(&mut self, mut shadow: Shadow<K, V>) {
        if shadow.seat >= Seat::DOOMED {
            shadow.weight = 0;
        }
        if shadow.seat == Seat::DOOMED {
            return self.drop_shadow(shadow);
        }
        let (hash, until) = (shadow.hash, shadow.until);
        self.after.core.shadow_weight.fetch_add(shadow.weight, Relaxed);
        self.side.get().shadows.insert_unique(hash.wide(), shadow, |shadow| shadow.hash.wide());
        self.side.note_load_state();
        if until != NEVER {
            self.file(hash, until);
        }
    }

    #[inline]
    pub(super) fn remove_shadows(
        &mut self,
        hash: KeyHash,
        mut wanted: impl FnMut(&Shadow<K, V>) -> bool,
    ) {
        while let Some(side) = self.side.if_loading() {
            let found = side
                .shadows
                .find_entry(hash.wide(), |shadow| shadow.hash == hash && wanted(shadow));
            let Ok(found) = found else { return };
            let (shadow, _) = found.remove();
            self.drop_shadow(shadow);
            self.side.note_load_state();
        }
    }

    pub(in crate::table) fn drop_shadows(&mut self) {
        self.drop_shadows_but(|_| false);
    }

    fn drop_shadows_but(&mut self, stays: fn(&Memory<V>) -> bool) {
        let Some(side) = self.side.if_loading() else { return };
        for shadow in side.shadows.extract_if(|shadow| !stays(&shadow.memory)).collect::<Vec<_>>() {
            self.drop_shadow(shadow);
        }
        self.side.note_load_state();
    }

    fn drop_shadow(&mut self, shadow: Shadow<K, V>) {
        self.after.release(shadow.seat);
        self.after.core.shadow_weight.fetch_sub(shadow.weight, Relaxed);
        self.after.drop_later(Litter::LoadState(Box::new(shadow)));
    }
}
