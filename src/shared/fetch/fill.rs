//! Takes the fallback's answers to the store, and then lands them.

use futures::StreamExt;
use futures::channel::mpsc::UnboundedReceiver;

use super::{Fetch, NOT_KEPT};
use crate::clock::Tick;
use crate::load::Answer;
use crate::shared::codec::Serde;
use crate::shared::pacing::{Group, KEYS_PER_CALL};
use crate::shared::store::{Action, NewValue, Request, Response, StoredExpiry};
use crate::shared::trust::UNWATCHED_LIFE;
use crate::{Error, Expiry, Key, Value};

/// A loaded answer on its way to the store.
struct Loaded<V> {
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
            let (mut group, mut failed) = (Group::default(), Vec::new());
            for (position, answer) in answers {
                match answer.and_then(|value| self.encode(position, value)) {
                    Ok(loaded) if self.leases.mark(&self.keys[position]).is_some() => {
                        if let Some(full) = group.push(loaded.bytes.len(), loaded) {
                            self.send(full).await;
                        }
                    }
                    Ok(loaded) => self.finish(loaded, self.node.clock.now(), None),
                    Err(error) => failed.push((position, error)),
                }
            }
            self.send(group.take()).await;
            self.leases.release(Vec::from_iter(failed.iter().map(|(at, _)| &self.keys[*at]))).await;
            failed.into_iter().for_each(|(position, error)| self.job.claims[position].fail(error));
        }
    }

    fn encode(&self, position: usize, value: Option<V>) -> Result<Loaded<V>, Error> {
        let unstored =
            |value| Loaded { position, value, bytes: Vec::new(), expiry: StoredExpiry::OVER };
        let (Some(found), Some(engine)) = (&value, self.node.engine.upgrade()) else {
            return Ok(unstored(value));
        };
        let key = &self.job.claims[position].key;
        let expiry = StoredExpiry::of(engine.rules.choose(Expiry::DEFAULT, Some((key, found))));
        Ok(match self.encoded(self.node.encode(key, found, true))? {
            Some(bytes) => Loaded { position, value, bytes, expiry },
            None => unstored(value),
        })
    }

    async fn send(&self, mut batch: Vec<Loaded<V>>) {
        let (node, sent, stamp) = (&*self.node, self.node.clock.now(), self.leases.token);
        let fills = batch.iter_mut().map(|Loaded { position, bytes, expiry, .. }| {
            let key = self.keys[*position].clone();
            let mark = self.leases.mark(&key).unwrap_or_default();
            let value = NewValue { bytes: std::mem::take(bytes), expiry: *expiry, stamp, mark };
            Request::quiet(&node.space, key, Action::Fill(value))
        });
        let answers = node.call(fills.collect()).await;
        for (loaded, answer) in batch.into_iter().zip(answers) {
            match &answer {
                Ok(_) => _ = self.leases.forget(&self.keys[loaded.position]),
                Err(fault) => self.report(fault),
            }
            self.finish(loaded, sent, answer.as_ref().ok().map(Response::is_done));
        }
    }

    /// `accepted` is `None` if the store had no say. A brief copy then shields the source.
    fn finish(&self, loaded: Loaded<V>, sent: Tick, accepted: Option<bool>) {
        let expiry = if loaded.value.is_some() { loaded.expiry } else { StoredExpiry::ENDLESS };
        let until = match (accepted, self.node.copy_deadline(sent, expiry)) {
            (Some(true), until) => until,
            (Some(false), _) => NOT_KEPT,
            (None, until) => until.min(sent + UNWATCHED_LIFE),
        };
        self.land(loaded.position, Ok(loaded.value), until);
    }
}
