//! One query of a loader, and the way of its answers to their claims.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures::FutureExt;
use smallvec::SmallVec;
use tracing::Instrument;

use super::chain::{Callers, Chain, Keys, Step};
use super::loader::Values;
use super::{Call, LoadClaim, Relayed};
use crate::pace::cooperate;
use crate::stats::Counter;
use crate::{Error, Expiry, Key, Value};

pub(super) type Loaded<V> = Result<Values<V>, Error>;

/// Tells apart the callers of one batch.
pub(super) type CallerId = usize;

/// Some keys of one call, and at least one.
pub(super) struct Part<'a, K: Key, V: Value> {
    pub(super) call: &'a Call<K, V>,
    pub(super) positions: &'a [usize],
}

impl<K: Key, V: Value> Copy for Part<'_, K, V> {}

impl<K: Key, V: Value> Clone for Part<'_, K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<'a, K: Key, V: Value> Part<'a, K, V> {
    pub(super) fn claims(self) -> impl Iterator<Item = &'a LoadClaim<K, V>> {
        self.positions.iter().map(|position| &self.call.job.claims[*position])
    }

    pub(super) fn caller(self) -> CallerId {
        Arc::as_ptr(&self.call.job).addr()
    }

    pub(super) fn single_keys(self) -> impl Iterator<Item = Self> {
        self.positions.chunks(1).map(move |positions| Self { positions, ..self })
    }

    pub(super) fn is_delivered(self) -> bool {
        self.claims().all(|claim| claim.is_delivered.load(SeqCst))
    }
}

/// Asks again for some keys of the batch whose step is running. Their flights go on pointing at
/// that step, since a key that this query fails to load is still the batch's to answer.
pub(super) async fn query_again<K: Key, V: Value>(parts: &[Part<'_, K, V>]) -> Loaded<V> {
    let (call, callers) = (parts[0].call, Callers::one(Chain::current()));
    let keys = parts.iter().flat_map(|part| part.claims()).map(|claim| claim.key.clone());
    let step = Step::new::<V>(callers, call.job.engine().as_ptr().addr(), keys.collect(), []);
    let load = pin!(ask(call, step.keys()));
    step.run(load).await
}

#[expect(clippy::manual_async_fn, reason = "an `async fn` would hold its arguments twice")]
pub(super) fn ask<K: Key, V: Value>(
    call: &Call<K, V>,
    keys: &[K],
) -> impl Future<Output = Loaded<V>> {
    async move {
        let (table, size) = (call.job.tether(), keys.len() as u64);
        table.counters.add(Counter::Loads, size);
        let (span, started) =
            (tracing::info_span!("load", table = &*table.name, keys = size), table.clock.recent());
        let result = AssertUnwindSafe(call.loader.call(keys).instrument(span)).catch_unwind().await;
        let micros = table.clock.recent().saturating_sub(started);
        table.counters.add(Counter::LoadMicros, micros.saturating_mul(size));
        result.map_err(Error::from_panic)?.map_err(Error::from_loader)
    }
}

/// The step that the flights of `parts` wait for. There is at least one part.
pub(super) fn first_step<K: Key, V: Value>(parts: &[Part<'_, K, V>]) -> Arc<Step<Keys<K>>> {
    let job = &parts[0].call.job;
    let callers = match &parts[1..] {
        [] => Callers::one(job.chain.clone()),
        others => Callers::merged(&job.chain, others.iter().map(|part| &part.call.job.chain)),
    };
    let claims = || parts.iter().flat_map(|part| part.claims());
    let mut keys = SmallVec::with_capacity(parts.iter().map(|part| part.positions.len()).sum());
    claims().for_each(|claim| keys.push(claim.key.clone()));
    Step::new(callers, job.engine().as_ptr().addr(), keys, claims().map(|claim| &*claim.flight))
}

/// Passes on what a query of `parts` gave, to each key that has no answer yet.
pub(super) async fn deliver<K: Key, V: Value>(parts: &[Part<'_, K, V>], mut loaded: Loaded<V>) {
    if let Err(error) = &loaded
        && let Some(part) = parts.iter().find(|part| !part.is_delivered())
    {
        // The error's text stays out, since it may quote a key.
        let table = &*part.call.job.tether().name;
        tracing::warn!(table, kind = ?error.kind(), "a load failed");
    }
    let mut index = 0;
    for Part { call, positions } in parts {
        for &position in *positions {
            let claim = &call.job.claims[position];
            if !claim.is_delivered.swap(true, SeqCst) {
                let answer = match &mut loaded {
                    Ok(values) => Ok(values.get_mut(index).and_then(Option::take)),
                    Err(error) => Err(error.clone()),
                };
                match (answer, &call.relay) {
                    (answer, Some(relay)) => {
                        _ = relay.unbounded_send(Relayed {
                            position,
                            answer,
                            expiry: Expiry::DEFAULT,
                        });
                    }
                    (Ok(found), None) => claim.land(Ok(found), None),
                    (Err(error), None) => claim.fail(error),
                }
                cooperate().await;
            }
            index += 1;
        }
    }
}
