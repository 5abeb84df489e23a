//! What a caller that missed decides under the shard's lock: answer, join a load, or claim one.

use std::sync::Arc;

use super::chain::{Chain, TableId};
use super::ticket::Ticket;
use crate::clock::Tick;
use crate::hash::KeyHash;
use crate::stats::Counter;
use crate::table::{Core, Flight, Memory, Outcome, Promise, Slot, Waiter};
use crate::{Entry, Error, ErrorKind, Key, Value};

#[derive(Clone, Copy)]
pub(crate) struct Need {
    /// The least that a running load must promise for the caller to join it. With `None`, the
    /// caller wants a load that starts now, whatever the table knows.
    joins: Option<Promise>,
    /// What the caller's own load would promise.
    offers: Promise,
}

impl Need {
    pub(crate) const ANSWER: Self = Self { joins: Some(Promise::Answer), offers: Promise::Answer };
    pub(crate) const NEW_LOAD: Self = Self { joins: None, ..Self::ANSWER };
    /// After one `None` it joins only a load that cannot give another, or it could starve.
    pub(crate) const VALUE: [Self; 2] = [
        Self { offers: Promise::Value, ..Self::ANSWER },
        Self { joins: Some(Promise::Value), offers: Promise::Value },
    ];

    pub(crate) fn of(has_loader: bool) -> Self {
        if has_loader {
            Self::ANSWER
        } else {
            Self { joins: Some(Promise::Look), offers: Promise::Look }
        }
    }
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
        if need.joins.is_some() {
            if let Some((_, slot)) = writer.live(hash, &key) {
                return known(Outcome::Found(slot.entry(&self.clock)));
            }
            if need.offers != Promise::Value
                && writer.recall(hash, &key, Memory::not_found).is_some()
            {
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
        let joinable =
            |flight: &&Arc<Flight<V>>| need.joins.is_some_and(|least| flight.promise >= least);
        if let Some(flight) = writer.flight(hash, &key).filter(joinable) {
            let waiter = Waiter::new(flight.clone());
            drop(writer);
            if chain.includes(self.id()) {
                waiter.hurry();
            }
            return (Lookup::Loading(waiter), None);
        }
        let flight = Flight::new(need.offers);
        writer.claim(hash, key.clone(), &flight);
        (Lookup::Loading(Waiter::new(flight.clone())), Some(self.ticket(key, hash, flight)))
    }

    #[inline]
    pub(super) fn wants_refresh(&self, slot: &Slot<V>, now: Tick) -> bool {
        slot.meta.created() + self.loading.refresh_after <= now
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
        let flight = Flight::new(Promise::Answer);
        writer.claim(hash, key.clone(), &flight);
        Some(self.ticket(key, hash, flight))
    }

    /// The right to keep a copy of a value that is on its way to a store.
    #[cfg(feature = "shared")]
    pub(crate) fn claim_write(&self, key: K) -> Ticket<K, V> {
        let (hash, flight) = (self.hash(&key), Flight::new(Promise::Nothing));
        self.write(hash).claim(hash, key.clone(), &flight);
        self.ticket(key, hash, flight)
    }

    /// A load that claims nothing, so that the table keeps nothing of it and nobody joins it.
    #[cfg(feature = "shared")]
    pub(crate) fn unclaimed(&self, key: K) -> (Lookup<V>, Ticket<K, V>) {
        let (hash, flight) = (self.hash(&key), Flight::new(Promise::Answer));
        (Lookup::Loading(Waiter::new(flight.clone())), self.ticket(key, hash, flight))
    }

    fn ticket(&self, key: K, hash: KeyHash, flight: Arc<Flight<V>>) -> Ticket<K, V> {
        Ticket { core: self.weak.clone(), key, hash, flight }
    }

    /// Waits for the outcome. A caller that has a loader falls back on a stale value.
    pub(crate) async fn answer(
        &self,
        lookup: &Lookup<V>,
        need: Need,
    ) -> Result<Option<Entry<V>>, Error> {
        match lookup.outcome().await {
            Outcome::Failed { stale: Some(entry), .. } if need.offers > Promise::Look => {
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
