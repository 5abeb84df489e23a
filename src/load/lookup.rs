//! What a caller that missed decides under the shard's lock: answer, join a load, or claim one.

use std::sync::Arc;

use super::chain::{Chain, TableId};
use super::ticket::Ticket;
use crate::clock::Tick;
use crate::hash::KeyHash;
use crate::stats::Counter;
use crate::table::{Core, Flight, Memory, Outcome, Slot, Waiter};
use crate::{Entry, Error, ErrorKind, Key, Value};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// Whatever the table knows.
    Answer,
    /// A value, so a remembered miss does not do.
    Value,
    /// A load that starts now.
    NewLoad,
}

pub(crate) enum Lookup<V> {
    Known(Outcome<V>),
    Loading(Waiter<V>),
}

impl<K: Key, V: Value> Core<K, V> {
    pub(super) fn id(&self) -> TableId {
        self.weak.as_ptr().addr()
    }

    /// The ticket is there if the caller is the one to start the load.
    pub(crate) fn lookup(&self, key: K, need: Need) -> (Lookup<V>, Option<Ticket<K, V>>) {
        let (hash, chain) = (self.hash(&key), Chain::current());
        let is_cycle = chain.is_loading(self.id(), hash, &key);
        let mut writer = self.write(hash);
        let known = |outcome| (Lookup::Known(outcome), None);
        if need != Need::NewLoad {
            if let Some((_, slot)) = writer.live(hash, &key) {
                return known(Outcome::Found(slot.entry(&self.clock)));
            }
            if need == Need::Answer && writer.recall(hash, &key, Memory::not_found).is_some() {
                return known(Outcome::NotFound);
            }
            if let Some(error) = writer.recall(hash, &key, Memory::error) {
                let stale = writer.recall(hash, &key, Memory::stale);
                return known(Outcome::Failed { error, stale });
            }
        }
        if is_cycle {
            let cause =
                format!("a load in table `{}` asked for a key that it is loading", self.name);
            return known(Outcome::Failed {
                error: Error::new(ErrorKind::Cycle, cause),
                stale: None,
            });
        }
        let joinable = |flight: &&Arc<Flight<V>>| need != Need::NewLoad && flight.is_load();
        if let Some(flight) = writer.flight(hash, &key).filter(joinable) {
            let waiter = Waiter::new(flight.clone());
            drop(writer);
            if chain.includes(self.id()) {
                waiter.hurry();
            }
            return (Lookup::Loading(waiter), None);
        }
        let flight = Flight::for_load();
        writer.claim(hash, key.clone(), &flight);
        (Lookup::Loading(Waiter::new(flight.clone())), Some(self.ticket(key, hash, flight)))
    }

    #[inline]
    pub(super) fn wants_refresh(&self, slot: &Slot<V>, now: Tick) -> bool {
        slot.life.created() + self.loading.refresh_after <= now
    }

    /// A ticket, unless the entry is young, being loaded, or resting after a failure.
    pub(crate) fn claim_refresh(&self, key: K) -> Option<Ticket<K, V>> {
        let hash = self.hash(&key);
        let mut writer = self.write(hash);
        let now = writer.now;
        let is_old = writer.live(hash, &key).is_some_and(|(_, slot)| self.wants_refresh(slot, now));
        if !is_old
            || writer.flight(hash, &key).is_some()
            || writer.recall(hash, &key, Memory::refresh_failed).is_some()
        {
            return None;
        }
        let flight = Flight::for_load();
        writer.claim(hash, key.clone(), &flight);
        Some(self.ticket(key, hash, flight))
    }

    /// The right to keep a copy of a value that is on its way to a store.
    #[cfg(feature = "shared")]
    pub(crate) fn claim_write(&self, key: K) -> Ticket<K, V> {
        let (hash, flight) = (self.hash(&key), Flight::new(false));
        self.write(hash).claim(hash, key.clone(), &flight);
        self.ticket(key, hash, flight)
    }

    fn ticket(&self, key: K, hash: KeyHash, flight: Arc<Flight<V>>) -> Ticket<K, V> {
        Ticket { core: self.weak.clone(), key, hash, flight }
    }

    /// Waits for the outcome, and falls back on a stale value.
    pub(crate) async fn answer(&self, lookup: &Lookup<V>) -> Result<Option<Entry<V>>, Error> {
        match lookup.outcome().await {
            Outcome::Failed { stale: Some(entry), .. } => {
                self.counters.add(Counter::StaleServed, 1);
                Ok(Some(entry.clone()))
            }
            outcome => outcome.fresh(),
        }
    }
}

impl<V> Lookup<V> {
    pub(crate) async fn outcome(&self) -> &Outcome<V> {
        match self {
            Self::Known(outcome) => outcome,
            Self::Loading(waiter) => waiter.outcome().await,
        }
    }
}
