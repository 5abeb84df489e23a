//! What a caller that missed decides under the shard's lock: answer, join a flight or claim one.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::chain::Chain;
use super::claim::Claim;
use crate::engine::{Engine, Failure, Flight, Guarantee, Outcome};
use crate::{Error, ErrorKind, Key, Value};

/// One caller's interest in a flight. An answer that is known at once is a flight that has landed.
pub(super) struct Waiter<'a, K, V> {
    engine: &'a Engine<K, V>,
    pub(super) flight: Arc<Flight<V>>,
}

impl<'a, K: Key, V: Value> Waiter<'a, K, V> {
    fn new(engine: &'a Engine<K, V>, flight: Arc<Flight<V>>) -> Self {
        flight.waiters.fetch_add(1, SeqCst);
        Self { engine, flight }
    }

    /// The claim is there if the caller is to start the load, which would guarantee `own`. It
    /// joins a running one that guarantees `joins`. With `None` it ignores all that the table knows.
    pub(super) fn join_or_claim(
        engine: &'a Engine<K, V>,
        key: K,
        own: Guarantee,
        joins: Option<Guarantee>,
    ) -> (Self, Option<Claim<K, V>>) {
        let (hash, chain) = (engine.hash(&key), Chain::current());
        let is_cycle = chain.is_loading(engine.id(), &key);
        let known = |outcome: Outcome<V>| {
            let flight = Flight::new(own);
            _ = flight.outcome.set(outcome);
            (Self::new(engine, flight), None)
        };
        let mut writer = engine.write(hash);
        if let Some((_, slot)) = writer.live(hash, &key).filter(|_| joins.is_some()) {
            return known(Ok(Some(slot.clone())));
        }
        if let Some((state, joins)) = writer.state(hash, &key).zip(joins) {
            match (state.absence.clone(), &state.flight) {
                (Some(Ok(())), _) if own != Guarantee::Finds => return known(Ok(None)),
                (Some(Err(error)), _) => {
                    return known(Err(Failure { error, stale: state.stale().cloned() }));
                }
                (_, Some(flight)) if flight.guarantee >= joins && !is_cycle => {
                    let waiter = Self::new(engine, flight.clone());
                    drop(writer);
                    let queue = engine.load_queue.as_ref().filter(|_| chain.includes(engine.id()));
                    queue.inspect(|queue| queue.hurry(&waiter.flight.queued_at));
                    return (waiter, None);
                }
                _ => {}
            }
        }
        if is_cycle {
            let cause =
                format!("a load in table `{}` asked for a key that it is loading", engine.name);
            return known(Err(Failure { error: Error::new(ErrorKind::Cycle, cause), stale: None }));
        }
        let claim = Claim::stake(engine, &mut writer, hash, key, own);
        (Self::new(engine, claim.flight.clone()), Some(claim))
    }
}

impl<K, V> Drop for Waiter<'_, K, V> {
    fn drop(&mut self) {
        if self.flight.waiters.fetch_sub(1, SeqCst) == 1
            && !self.flight.outcome.initialized()
            && let Some(queue) = &self.engine.load_queue
        {
            queue.drop_if_deserted(&self.flight.queued_at);
        }
    }
}
