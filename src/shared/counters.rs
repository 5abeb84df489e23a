//! Counters. The increments that wait for one key go to the store as one change.
//!
//! Redis does that sum itself, unless the numbers are too large for Lua or the table has tags or
//! reports. Otherwise it is a swap.

use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use scopeguard::{ScopeGuard, guard};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::SharedTable;
use super::increments::WaitingIncrement;
use super::key_write::{IfFailed, KeyWrite, send};
use super::limits::{describe, stored_expiry};
use super::swap::{Choice, IfUnreadable};
use crate::store::codec::{Envelope, decode_value, value_header};
use crate::store::contract::{EncodedKey, Increment, NewValue, Put, new_token};
use crate::{Entry, Error, ErrorKind, Expiry, Key};

/// A server adds only what cannot take a count past the 53 bits that it computes exactly.
const LARGEST_STEP: u64 = 1 << 32;

impl<K: Key + Serialize + DeserializeOwned> SharedTable<K, i64> {
    /// Adds `by` to a counter, and gives its entry with this call's total. An absent counter starts
    /// at 0, with the expiry `if_new`. A live one keeps its fixed deadline. The sum saturates.
    ///
    /// It is atomic as [`update`](Self::update) is, but one that fails leaves the count in place.
    /// Calls for one key share round trips, so a hot key is cheap.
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
        let node = &*self.node;
        let engine = &*self.copies.table.engine;
        let encoded = node.entry(&key)?.key;
        let if_new = engine.rules.choose(if_new.into(), Some((&key, &by)));
        node.admit()?;
        let _waiting = node.space.admission.count_caller();
        let (reply, answer) = oneshot::channel();
        if node.increments.push(&encoded, WaitingIncrement { by, if_new, reply }) {
            let task = self.send_increments(key, encoded);
            if let Some(runtime) = engine.tasks.runtime() {
                runtime.spawn(task);
            }
        }
        let cause = "an increment needs a Tokio runtime";
        answer.await.unwrap_or_else(|_| Err(Error::new(ErrorKind::NoRuntime, cause)))
    }

    /// Dropping it fails the increments that wait.
    fn send_increments(&self, key: K, encoded: EncodedKey) -> impl Future<Output = ()> + use<K> {
        let serving = guard((self.clone(), encoded), |(table, encoded)| {
            table.node.increments.fail(&encoded);
        });
        async move {
            let (table, encoded) = &*serving;
            while let Some(batch) = table.node.increments.take(encoded) {
                let added = AssertUnwindSafe(table.add(&key, &batch)).catch_unwind().await;
                let added = added.unwrap_or_else(|_| {
                    Err(Error::new(ErrorKind::Panicked, "`tags_by` or the key's code panicked"))
                });
                let mut count = added.as_ref().map_or(0, |(before, _)| *before);
                for WaitingIncrement { by, reply, .. } in batch {
                    count = count.saturating_add(by);
                    _ = reply.send(added.clone().map(|(_, entry)| Entry { value: count, ..entry }));
                }
                // The callers that it woke may be back for the next round trip.
                tokio::task::yield_now().await;
            }
            ScopeGuard::into_inner(serving);
        }
    }

    /// Gives the count before them, and the entry after.
    async fn add(&self, key: &K, batch: &[WaitingIncrement]) -> Result<(i64, Entry<i64>), Error> {
        if let Some(added) = self.add_on_the_server(key, batch).await? {
            return Ok(added);
        }
        let mut before = 0;
        let choose = |old: Option<i64>| {
            before = old.unwrap_or(0);
            let after = batch.iter().fold(before, |count, it| count.saturating_add(it.by));
            Choice::Store(after, batch[0].if_new)
        };
        let stored = self.swap(key.clone(), IfUnreadable::Fail, choose).await?;
        Ok((before, stored.expect("each choice was to store")))
    }

    /// `None` if it cannot, and has changed nothing.
    async fn add_on_the_server(
        &self,
        key: &K,
        batch: &[WaitingIncrement],
    ) -> Result<Option<(i64, Entry<i64>)>, Error> {
        let node = &*self.node;
        let expiry = stored_expiry(batch[0].if_new);
        let is_small = batch.iter().all(|it| it.by.unsigned_abs() < LARGEST_STEP);
        if !node.store.can_add() || node.space.is_indexed() || !is_small || expiry.is_over() {
            return Ok(None);
        }
        let sum: i64 = batch.iter().map(|it| it.by).sum();
        let bytes = value_header(Envelope { digests: &[], is_reloadable: node.space.has_loader });
        let value = NewValue { bytes, expiry, stamp: new_token() };
        let write = KeyWrite::begin(node, key.clone(), IfFailed::Nothing)?;
        let put = Put { entry: write.entry.clone(), value, notice: write.notice() };
        let asked = Instant::now();
        let added =
            send(&self.copies.table.engine, write, Increment { put, by: sum }, |_| false).await?;
        let Some(stored) = added else { return Ok(None) };
        let unreadable = || Error::new(ErrorKind::Codec, "the store's count is no integer");
        let after: i64 = decode_value(&stored.bytes).ok_or_else(unreadable)?;
        Ok(Some((after - sum, describe(after, asked, stored.age, stored.limits()))))
    }
}
