//! Takes the fallback's answers to the store, and then lands them.

use futures::StreamExt;
use futures::channel::mpsc::UnboundedReceiver;

use super::task::{Fetch, NOT_KEPT};
use crate::clock::Tick;
use crate::load::Answer;
use crate::remote::UNPROVED_LIFE;
use crate::shared::limits::stored_expiry;
use crate::shared::pacing::{CallGroup, KEYS_PER_CALL};
use crate::store::codec::Serde;
use crate::store::contract::{Fill, NewValue, StoredExpiry};
use crate::{Error, Expiry, Key, Value};

/// A loaded answer on its way to the store.
struct LoadedAnswer<V> {
    position: usize,
    value: Option<V>,
    bytes: Vec<u8>,
    expiry: StoredExpiry,
}

impl<K: Key + Serde, V: Value + Serde> Fetch<K, V> {
    /// Answers that arrive during one round trip share the next.
    pub(super) async fn fill(&self, answers: UnboundedReceiver<(usize, Answer<V>)>) {
        let mut answers = answers.ready_chunks(KEYS_PER_CALL);
        while let Some(answers) = answers.next().await {
            let mut group = CallGroup::default();
            let mut failed = Vec::new();
            for (position, answer) in answers {
                match answer.and_then(|value| self.encode(position, value)) {
                    Ok(loaded) if self.leases.leased_at(&self.keys[position]).is_some() => {
                        group.push(loaded.bytes.len(), loaded);
                        if group.is_full() {
                            self.send(group.take()).await;
                        }
                    }
                    Ok(loaded) => self.finish(loaded, self.node.clock.now(), None),
                    Err(error) => failed.push((position, error)),
                }
            }
            self.send(group.take()).await;
            self.leases.release(Vec::from_iter(failed.iter().map(|(at, _)| &self.keys[*at]))).await;
            for (position, error) in failed {
                self.job.claims[position].fail(error);
            }
        }
    }

    fn encode(&self, position: usize, value: Option<V>) -> Result<LoadedAnswer<V>, Error> {
        let bare =
            |value| LoadedAnswer { position, value, bytes: Vec::new(), expiry: StoredExpiry::OVER };
        let (Some(found), Some(engine)) = (&value, self.node.engine.upgrade()) else {
            return Ok(bare(value));
        };
        let key = &self.job.claims[position].key;
        let expiry = stored_expiry(engine.rules.choose(Expiry::DEFAULT, Some((key, found))));
        Ok(match self.encoded(self.node.encode(key, found, true))? {
            Some(bytes) => LoadedAnswer { position, value, bytes, expiry },
            None => bare(value),
        })
    }

    async fn send(&self, mut batch: Vec<LoadedAnswer<V>>) {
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
        for (loaded, result) in batch.into_iter().zip(results) {
            match &result {
                Ok(_) => _ = self.leases.forget(&self.keys[loaded.position]),
                Err(fault) => self.log_hidden(fault),
            }
            self.finish(loaded, sent, result.ok());
        }
    }

    /// `accepted` is `None` if the store had no say. A brief copy then shields the source.
    fn finish(&self, loaded: LoadedAnswer<V>, sent: Tick, accepted: Option<bool>) {
        let expiry = if loaded.value.is_some() { loaded.expiry } else { StoredExpiry::ENDLESS };
        let until = match (accepted, self.node.copy_deadline(sent, expiry)) {
            (Some(true), until) => until,
            (Some(false), _) => NOT_KEPT,
            (None, until) => until.min(sent + UNPROVED_LIFE),
        };
        self.land(loaded.position, Ok(loaded.value), until);
    }
}
