//! Takes the fallback's answers to the store, and then lands them.

use futures::StreamExt;
use futures::channel::mpsc::UnboundedReceiver;

use super::{Fetch, NOT_KEPT};
use crate::clock::Tick;
use crate::load::Answer;
use crate::shared::codec::{self, Serde};
use crate::shared::store::{Fill, KEYS_PER_CALL, StoredExpiry};
use crate::shared::trust::UNWATCHED_LIFE;
use crate::{Error, Expiry, Key, Value};

/// Values are sent once they add up to this much, so that a call fits its timeout.
const BYTES_PER_FILL: usize = 4 << 20;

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
            let (mut batch, mut bytes, mut failed) = (Vec::new(), 0, Vec::new());
            for (position, answer) in answers {
                match answer.and_then(|value| self.encode(position, value)) {
                    Ok(loaded) if self.leases.keys.lock().contains(&self.keys[position]) => {
                        bytes += loaded.bytes.len();
                        batch.push(loaded);
                    }
                    Ok(loaded) => self.finish(loaded, self.node.clock.now(), None),
                    Err(error) => failed.push((position, error)),
                }
                if bytes >= BYTES_PER_FILL {
                    self.send(std::mem::take(&mut batch)).await;
                    bytes = 0;
                }
            }
            self.send(batch).await;
            let failed_keys = failed.iter().map(|(at, _)| self.keys[*at].clone()).collect();
            self.leases.release(failed_keys).await;
            failed.into_iter().for_each(|(position, error)| self.job.claims[position].fail(error));
        }
    }

    fn encode(&self, position: usize, value: Option<V>) -> Result<Loaded<V>, Error> {
        let unstored =
            |value| Loaded { position, value, bytes: Vec::new(), expiry: StoredExpiry::OVER };
        let (Some(found), Some(engine)) = (&value, self.node.engine.upgrade()) else {
            return Ok(unstored(value));
        };
        let entry = Some((&self.job.claims[position].key, found));
        let expiry = StoredExpiry::of(engine.rules.choose(Expiry::DEFAULT, entry));
        Ok(match self.encoded(codec::encode_value(found))? {
            Some(bytes) => Loaded { position, value, bytes, expiry },
            None => unstored(value),
        })
    }

    async fn send(&self, batch: Vec<Loaded<V>>) {
        if batch.is_empty() {
            return;
        }
        let (node, sent) = (&*self.node, self.node.clock.now());
        let fills =
            Vec::from_iter(batch.iter().map(|Loaded { position, bytes, expiry, .. }| Fill {
                key: &self.keys[*position],
                bytes,
                expiry: *expiry,
            }));
        let accepted = node.call(node.backend().fill(&node.space, self.leases.token, &fills)).await;
        let accepted = accepted.inspect_err(|fault| self.report(fault));
        for (nth, loaded) in batch.into_iter().enumerate() {
            let accepted = accepted.as_ref().ok().and_then(|accepted| accepted.get(nth).copied());
            if accepted.is_some() {
                self.leases.keys.lock().remove(&self.keys[loaded.position]);
            }
            self.finish(loaded, sent, accepted);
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
