//! Takes the fallback's answers to the store, and then lands them.

use std::time::Duration;

use futures::channel::mpsc::UnboundedReceiver;
use futures::{FutureExt, StreamExt};

use super::fallback::Fallback;
use super::task::{Fetch, NOT_KEPT};
use crate::clock::Tick;
use crate::expiry::Fixed;
use crate::load::Relayed;
use crate::remote::UNPROVED_LIFE;
use crate::shared::limits::stored_expiry;
use crate::shared::pacing::CallGroup;
use crate::store::codec::{Encoded, Serde};
use crate::store::contract::{Fill, NewValue, StoredExpiry};
use crate::{Expiry, Key, Value};

/// How long a loaded value stays in the store if its table has chosen no expiry. Some races leave
/// an old value there, such as a crash between a commit and its delete, and this ends them.
const LOADED_LIFE: Duration = Duration::from_secs(3_600);

/// A loaded answer on its way to the store.
struct LoadedAnswer<V> {
    position: usize,
    value: Option<V>,
    bytes: Vec<u8>,
    expiry: StoredExpiry,
}

/// The answers that have not landed. They outlive a fill that runs out of time.
pub(super) struct Unfilled<V> {
    waiting: UnboundedReceiver<Relayed<V>>,
    sending: Vec<LoadedAnswer<V>>,
}

impl<V> Unfilled<V> {
    pub(super) fn new(waiting: UnboundedReceiver<Relayed<V>>) -> Self {
        Self { waiting, sending: Vec::new() }
    }

    fn next_ready(&mut self) -> Option<Relayed<V>> {
        self.waiting.next().now_or_never().flatten()
    }
}

impl<K: Key + Serde, V: Value + Serde> Fetch<K, V> {
    /// Answers that arrive during one round trip share the next.
    pub(super) async fn fill(&self, unfilled: &mut Unfilled<V>) {
        while let Some(first) = unfilled.waiting.next().await {
            let mut group = CallGroup::default();
            let mut failed = Vec::new();
            let mut next = Some(first);
            while let Some(Relayed { position, answer, expiry }) = next {
                match answer.map(|value| self.encode(position, value, expiry)) {
                    Ok(loaded) if self.leases.leased_at(&self.keys[position]).is_some() => {
                        group.push(loaded.bytes.len(), ());
                        unfilled.sending.push(loaded);
                    }
                    Ok(loaded) => self.finish(loaded, self.node.clock.now(), None),
                    Err(error) => failed.push((position, error)),
                }
                next = if group.is_full() { None } else { unfilled.next_ready() };
            }
            self.send(&mut unfilled.sending).await;
            self.leases.release(Vec::from_iter(failed.iter().map(|(at, _)| &self.keys[*at]))).await;
            for (position, error) in failed {
                self.job.claims[position].fail(error);
            }
        }
    }

    /// Answers the callers with what was loaded, and keeps none of it.
    pub(super) fn land_unfilled(&self, mut unfilled: Unfilled<V>) {
        while let Some(Relayed { position, answer, expiry }) = unfilled.next_ready() {
            match answer {
                Ok(value) => unfilled.sending.push(self.encode(position, value, expiry)),
                Err(error) => self.job.claims[position].fail(error),
            }
        }
        for loaded in unfilled.sending {
            self.land(loaded.position, Ok(loaded.value), NOT_KEPT);
        }
    }

    /// A value that cannot be stored is filled as one that is born expired, which frees its lease.
    fn encode(&self, position: usize, value: Option<V>, asked: Expiry) -> LoadedAnswer<V> {
        let bare =
            |value| LoadedAnswer { position, value, bytes: Vec::new(), expiry: StoredExpiry::OVER };
        let engine = self.node.engine.upgrade().filter(|_| self.has_stored_keys);
        let (Some(found), Some(engine)) = (&value, engine) else { return bare(value) };
        let key = &self.job.claims[position].key;
        let mut expiry = engine.rules.choose(asked, Some((key, found)));
        if expiry.fixed == Fixed::TablesChoice && expiry.idle.is_none() {
            expiry = LOADED_LIFE.into();
        }
        match self.node.encode(key, found, true) {
            Ok(Encoded { bytes, read_back }) => LoadedAnswer {
                position,
                value: Some(read_back),
                bytes,
                expiry: stored_expiry(expiry),
            },
            Err(fault) => {
                self.note_unstorable(&fault);
                bare(value)
            }
        }
    }

    async fn send(&self, batch: &mut Vec<LoadedAnswer<V>>) {
        let node = &*self.node;
        let sent = node.clock.now();
        let fills = batch.iter_mut().map(|LoadedAnswer { position, bytes, expiry, .. }| {
            let key = &self.keys[*position];
            let stamp = self.leases.token;
            Fill {
                entry: node.entry_at(key.clone()),
                value: NewValue { bytes: std::mem::take(bytes), expiry: *expiry, stamp },
                leased_at: self.leases.leased_at(key).unwrap_or_default(),
            }
        });
        let results = node.call(fills.collect()).await;
        for (loaded, result) in batch.drain(..).zip(results) {
            match &result {
                Ok(_) => _ = self.leases.forget(&self.keys[loaded.position]),
                Err(fault) if self.is_for_init() => self.log_unshared(fault),
                Err(_) => {}
            }
            self.finish(loaded, sent, result.ok());
        }
    }

    /// `accepted` is `None` if the store had no say. A brief copy then shields the source, unless
    /// the value is a user's claim's.
    fn finish(&self, loaded: LoadedAnswer<V>, sent: Tick, accepted: Option<bool>) {
        let expiry = if loaded.value.is_some() { loaded.expiry } else { StoredExpiry::ENDLESS };
        let until = match (accepted, self.node.copy_deadline(sent, expiry)) {
            (Some(true), until) => until,
            (Some(false), _) => NOT_KEPT,
            (None, _) if self.is_for_claim() => NOT_KEPT,
            (None, until) => until.min(sent + UNPROVED_LIFE),
        };
        let for_caller = loaded.value.as_ref().filter(|_| self.is_for_init()).cloned();
        self.land(loaded.position, Ok(loaded.value), until);
        if let (Some(Fallback::Caller(caller)), Some(value)) = (&self.fallback, for_caller) {
            caller.give_back(value);
        }
    }
}
