//! A claim on a key, and how its answer reaches the table and the waiting callers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use crate::clock::{NEVER, Tick};
use crate::contain::contain;
use crate::expiry::{Limits, Metadata};
use crate::hash::KeyHash;
use crate::stats::Counter;
use crate::table::{Core, Flight, Memory, Outcome, Writer};
use crate::{Entry, Error, ErrorKind, Expiry, Key, Value};

/// A loaded value, no such key, or a failure.
pub(crate) type Answer<V> = Result<Option<V>, Error>;

/// What the table may keep of an answer.
#[derive(Clone, Copy)]
pub(crate) struct Keep {
    /// Nothing of the answer outlives this, and it is not kept at all if this has passed.
    pub(crate) until: Tick,
    /// How old the value is already, when another table has chosen its expiry. It then lives to
    /// `until`.
    pub(crate) age: Option<Tick>,
}

impl Keep {
    pub(crate) const AS_USUAL: Self = Self { until: NEVER, age: None };
}

/// However it is dropped, its callers get an outcome and its key is loadable again.
pub(crate) struct Ticket<K: Key, V: Value> {
    pub(super) core: Weak<Core<K, V>>,
    pub(crate) key: K,
    pub(super) hash: KeyHash,
    pub(super) flight: Arc<Flight<V>>,
}

impl<K: Key, V: Value> Ticket<K, V> {
    /// Stores the answer if no write has revoked the claim, says whether that was so, and wakes
    /// the callers.
    pub(crate) fn redeem(&self, answer: Answer<V>, keep: Keep) -> bool {
        let Some(core) = self.core.upgrade().filter(|_| !self.flight.has_landed()) else {
            return false;
        };
        let mut stood = false;
        let store = || match answer {
            Ok(Some(value)) => Outcome::Found(self.store(&core, value, keep, &mut stood)),
            Ok(None) => self.store_absence(&core, keep),
            Err(error) => self.store_failure(&core, error, keep),
        };
        match catch_unwind(AssertUnwindSafe(store)) {
            Ok(outcome) => self.flight.land(outcome),
            Err(panic) => {
                core.counters.add(Counter::LoadErrors, 1);
                let error = Error::from_panic(panic);
                let store = || self.flight.land(self.store_failure(&core, error.clone(), keep));
                if contain(&core.name, store).is_none() {
                    self.abandon(error);
                }
                return false;
            }
        }
        stood
    }

    /// Fails the callers of a load that is still unanswered.
    pub(crate) fn fail(&self, error: Error) {
        if let Some(core) = self.core.upgrade().filter(|_| !self.flight.has_landed()) {
            core.counters.add(Counter::LoadErrors, 1);
            self.redeem(Err(error), Keep::AS_USUAL);
        }
    }

    /// Gives the claim up if no caller is waiting, and says whether it did.
    pub(super) fn withdraw(&self) -> bool {
        let Some(core) = self.core.upgrade() else { return true };
        let mut writer = core.write(self.hash);
        if !self.flight.is_deserted() {
            return false;
        }
        writer.release(self.hash, &self.flight);
        self.flight.land(Outcome::NotFound);
        true
    }

    fn store(&self, core: &Core<K, V>, value: V, keep: Keep, stood: &mut bool) -> Entry<V> {
        let (hash, key) = (self.hash, self.key.clone());
        let limits = match keep.age {
            None => core.limits(Expiry::DEFAULT, &key, &value),
            Some(_) => Limits::NONE,
        };
        let limits = limits.not_after(keep.until);
        let (weight, mut kept) = (core.weigh(&key, &value), value.clone());
        core.prefer_due_for_any_weight();

        let mut writer = core.write(hash);
        let born = writer.now.saturating_sub(keep.age.unwrap_or(0));
        *stood = writer.release(hash, &self.flight);
        let old = writer.live(hash, &key).filter(|_| *stood).map(|(_, slot)| &slot.meta);
        let is_refresh = old.is_some();
        let meta =
            old.map_or_else(|| Metadata::new(born, limits), |old| old.refreshed(born, limits));
        if *stood {
            writer.forget(hash, &key);
            if keep.until <= writer.now {
                writer.discard_live(hash, &key);
            } else if is_refresh {
                writer.replace(hash, &key, &mut kept, weight, |_| meta.clone());
            } else {
                writer.insert(hash, key, kept, weight, meta.clone());
            }
        }
        meta.describe(value, &core.clock)
    }

    fn store_absence(&self, core: &Core<K, V>, keep: Keep) -> Outcome<V> {
        let mut writer = core.write(self.hash);
        if writer.release(self.hash, &self.flight) {
            // In this order, since a due entry leaves a stale value behind.
            writer.discard_live(self.hash, &self.key);
            writer.forget(self.hash, &self.key);
            self.remember(&mut writer, Memory::NotFound, core.loading.not_found_ttl, keep, 1);
        }
        Outcome::NotFound
    }

    fn store_failure(&self, core: &Core<K, V>, error: Error, keep: Keep) -> Outcome<V> {
        let mut writer = core.write(self.hash);
        let stood = writer.release(self.hash, &self.flight);
        let is_refresh = writer.live(self.hash, &self.key).is_some();
        let stale = writer.recall(self.hash, &self.key, Memory::stale);
        // Neither mark may evict the value that it is there to protect, so both can weigh 0.
        if stood && is_refresh {
            let pause = core.loading.refresh_pause();
            self.remember(&mut writer, Memory::RefreshFailed, pause, Keep::AS_USUAL, 0);
        } else if stood {
            let (backoff, weight) = (core.loading.error_backoff, u64::from(stale.is_none()));
            self.remember(&mut writer, Memory::Failed(error.clone()), backoff, keep, weight);
        }
        Outcome::Failed { error, stale }
    }

    fn remember(
        &self,
        writer: &mut Writer<'_, K, V>,
        memory: Memory<V>,
        span: Tick,
        keep: Keep,
        weight: u64,
    ) {
        let span = span.min(keep.until.saturating_sub(writer.now));
        if span != 0 {
            writer.remember(self.hash, self.key.clone(), memory, span, weight);
        }
    }

    /// Runs no user code before the callers are sure of an outcome.
    fn abandon(&self, error: Error) {
        if let Some(core) = self.core.upgrade() {
            core.write(self.hash).release(self.hash, &self.flight);
        }
        self.flight.land(Outcome::Failed { error, stale: None });
    }
}

impl<K: Key, V: Value> Drop for Ticket<K, V> {
    fn drop(&mut self) {
        if !self.flight.has_landed() {
            self.abandon(match std::thread::panicking() {
                true => Error::new(ErrorKind::Panicked, "the load's task or its caller panicked"),
                false => Error::new(ErrorKind::NoRuntime, "the load has no running Tokio runtime"),
            });
        }
    }
}
