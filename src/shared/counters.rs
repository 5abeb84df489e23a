//! Counters. The increments that wait for one key go to the store as one change.

use std::collections::HashMap;

use scopeguard::{ScopeGuard, guard};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::atomic::{Verdict, describe};
use super::store::{Action, EncodedKey, NewValue, Response, StoredExpiry, new_token};
use super::{SharedTable, codec};
use crate::{Entry, Error, ErrorKind, Expiry, Key};

/// A server adds only what cannot take a count past the 53 bits that it computes exactly.
const LARGEST_STEP: u64 = 1 << 32;

/// The increments for each key that has a task.
pub(super) type Increments = HashMap<EncodedKey, Vec<Increment>>;

pub(super) struct Increment {
    by: i64,
    if_new: Expiry,
    reply: oneshot::Sender<Result<Entry<i64>, Error>>,
}

impl<K: Key + Serialize + DeserializeOwned> SharedTable<K, i64> {
    /// Adds `by` to a counter, and gives its entry with this call's total. An absent counter starts
    /// at 0, with the expiry `if_new`. A live one keeps its fixed deadline. The sum saturates.
    ///
    /// It is atomic as [`update`](Self::update) is. Calls for one key share round trips, so a hot
    /// key is cheap.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Table::<u32, i64>::builder().name("requests");
    /// let requests = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// let minute = std::time::Duration::from_secs(60);
    /// assert_eq!(requests.increment(7, 1, minute).await?.value, 1);
    /// assert_eq!(requests.increment(7, 2, minute).await?.value, 3);
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn increment(
        &self,
        key: K,
        by: i64,
        if_new: impl Into<Expiry>,
    ) -> Result<Entry<i64>, Error> {
        let (node, engine) = (&*self.node, &*self.table.engine);
        let encoded = EncodedKey::from(codec::encode_key(&key)?);
        let if_new = engine.rules.choose(if_new.into(), Some((&key, &by)));
        node.admit()?;
        let (_under_way, (reply, answer)) = (node.admission.enter(), oneshot::channel());
        let is_first = {
            let mut all = node.increments.lock();
            let is_first = !all.contains_key(&encoded);
            all.entry(encoded.clone()).or_default().push(Increment { by, if_new, reply });
            is_first
        };
        if is_first {
            let task = self.send_increments(key, encoded);
            engine.tasks.runtime().map(|runtime| runtime.spawn(task));
        }
        let cause = "an increment needs a Tokio runtime, and a `tags_by` that does not panic";
        answer.await.unwrap_or_else(|_| Err(Error::new(ErrorKind::NoRuntime, cause)))
    }

    /// Dropping it fails the increments that wait.
    fn send_increments(&self, key: K, encoded: EncodedKey) -> impl Future<Output = ()> + use<K> {
        let serving = guard((self.clone(), encoded), |(table, encoded)| {
            table.node.increments.lock().remove(&encoded);
        });
        async move {
            while let Some(batch) = serving.0.next_increments(&serving.1) {
                let added = serving.0.add(&key, &batch).await;
                let mut count = added.as_ref().map_or(0, |(before, _)| *before);
                for Increment { by, reply, .. } in batch {
                    count = count.saturating_add(by);
                    _ = reply.send(added.clone().map(|(_, entry)| Entry { value: count, ..entry }));
                }
                // The callers that it woke may be back for the next round trip.
                tokio::task::yield_now().await;
            }
            ScopeGuard::into_inner(serving);
        }
    }

    /// With none left, the key has no task any more.
    fn next_increments(&self, key: &EncodedKey) -> Option<Vec<Increment>> {
        let mut all = self.node.increments.lock();
        let mut batch = std::mem::take(all.get_mut(key)?);
        batch.retain(|increment| !increment.reply.is_closed());
        if batch.is_empty() {
            all.remove(key);
            return None;
        }
        Some(batch)
    }

    /// Gives the count before them, and the entry after.
    async fn add(&self, key: &K, batch: &[Increment]) -> Result<(i64, Entry<i64>), Error> {
        if let Some(added) = self.add_on_the_server(key, batch).await? {
            return Ok(added);
        }
        let mut before = 0;
        let decide = |old: Option<i64>| {
            before = old.unwrap_or(0);
            let after = batch.iter().fold(before, |count, it| count.saturating_add(it.by));
            Verdict::Store(after, batch[0].if_new)
        };
        let stored = self.swap(key.clone(), decide).await?;
        Ok((before, stored.expect("each verdict was to store")))
    }

    /// `None` if it cannot, and has changed nothing.
    async fn add_on_the_server(
        &self,
        key: &K,
        batch: &[Increment],
    ) -> Result<Option<(i64, Entry<i64>)>, Error> {
        let (node, expiry) = (&*self.node, StoredExpiry::of(batch[0].if_new));
        let is_small = batch.iter().all(|it| it.by.unsigned_abs() < LARGEST_STEP);
        if !node.store.tier.can_add() || node.space.is_indexed() || !is_small || expiry.is_over() {
            return Ok(None);
        }
        let sum: i64 = batch.iter().map(|it| it.by).sum();
        let value = NewValue { bytes: sum.to_string().into(), expiry, stamp: new_token(), mark: 0 };
        let (asked, change) = (Instant::now(), self.change(key.clone(), Action::Increment(value))?);
        let Some(Response::Value(stored)) = self.apply(vec![change]).await?.pop() else {
            return Ok(None);
        };
        let unreadable = || Error::new(ErrorKind::Codec, "the store's count is no integer");
        let after: i64 = node.decode(&stored.bytes).ok_or_else(unreadable)?;
        Ok(Some((after - sum, describe(after, asked, stored.age, stored.limits()))))
    }
}
