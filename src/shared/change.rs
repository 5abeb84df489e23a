//! Takes writes to the store, and settles what they leave in the local table.

use std::collections::VecDeque;

use scopeguard::guard;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::store::{
    Action, EncodedKey, NewValue, Request, Response, StoredExpiry, Token, new_token,
};
use super::{SharedTable, codec};
use crate::catch_panic::catch_panic;
use crate::clock::Tick;
use crate::expiry::Limits;
use crate::pace::cooperate_after;
use crate::tags::Bookmark;
use crate::{Error, ErrorKind, Expiry, Key, Value};

pub(super) struct Change<K, V> {
    pub(super) request: Request,
    local: Local<K, V>,
}

/// The part of a change that stays on this node.
struct Local<K, V> {
    key: K,
    encoded: EncodedKey,
    /// Its name in `Node::pending`.
    token: Token,
    new_entry: Option<(V, StoredExpiry)>,
}

impl<K, V> SharedTable<K, V>
where
    K: Key + Serialize + DeserializeOwned,
    V: Value + Serialize + DeserializeOwned,
{
    pub(super) fn change(&self, key: K, action: Action) -> Result<Change<K, V>, Error> {
        let (node, encoded) = (&*self.node, EncodedKey::from(codec::encode_key(&key)?));
        let (space, notice) = (node.space.clone(), node.notice(Some(&encoded)));
        let request = Request { space, key: encoded.clone(), action, notice };
        Ok(Change { request, local: Local { key, encoded, token: new_token(), new_entry: None } })
    }

    /// A change that stores a value.
    pub(super) fn put(
        &self,
        action: fn(NewValue) -> Action,
        key: K,
        value: V,
        expiry: Expiry,
    ) -> Result<Change<K, V>, Error> {
        let engine = &*self.table.engine;
        let bytes = self
            .node
            .encode(&key, &value, false)
            .inspect_err(|_| drop(engine.delete_if(&key, |_| true)))?;
        let expiry = StoredExpiry::of(engine.rules.choose(expiry, Some((&key, &value))));
        let mut change =
            self.change(key, action(NewValue { bytes, expiry, stamp: new_token(), mark: 0 }))?;
        change.local.new_entry = Some((value, expiry));
        Ok(change)
    }

    /// Says whether it stored a value or found one.
    pub(super) async fn write(&self, change: Result<Change<K, V>, Error>) -> Result<bool, Error> {
        Ok(self.apply(vec![change?]).await?.iter().all(Response::is_done))
    }

    /// It fails if any fails.
    pub(super) async fn apply(&self, changes: Vec<Change<K, V>>) -> Result<Vec<Response>, Error> {
        let (node, sent, watch) =
            (&*self.node, self.node.clock.now(), self.table.engine.bookmark_tags());
        let (requests, locals): (Vec<_>, VecDeque<_>) =
            changes.into_iter().map(|Change { request, local }| (request, local)).unzip();
        node.pending.lock().extend(locals.iter().map(|local| (local.encoded.clone(), local.token)));
        // It outlives the call, so that a cancelled change is a debt before its key is read again.
        let mut unsettled = guard(locals, |locals| {
            for Local { key, encoded, .. } in locals {
                node.disown_writes();
                catch_panic(&node.name, || node.drop_copy(&key, &encoded));
            }
        });
        let (mut responses, mut failure) = (Vec::new(), None);
        for answer in node.call(requests).await {
            let Some(local) = unsettled.front_mut() else { break };
            let is_copy_right = match answer {
                Ok(response) => {
                    let is_done = response.is_done();
                    responses.push(response);
                    self.settle(local, is_done, sent, watch.as_ref())
                }
                Err(error) => {
                    // It may have reached the store, or may still.
                    if error.kind() != ErrorKind::Overloaded {
                        node.disown_writes();
                    }
                    failure.get_or_insert(error);
                    false
                }
            };
            if !is_copy_right {
                node.drop_copy(&local.key, &local.encoded);
            }
            unsettled.pop_front();
        }
        cooperate_after(failure.map_or(Ok(responses), Err)).await
    }

    /// Keeps a value that was stored as a copy, and says whether the local table is now right.
    fn settle(
        &self,
        local: &mut Local<K, V>,
        is_stored: bool,
        sent: Tick,
        watch: Option<&Bookmark>,
    ) -> bool {
        let (node, engine) = (&*self.node, &*self.table.engine);
        let Some((value, expiry)) = local.new_entry.take() else { return false };
        let is_latest = || node.pending.lock().remove(&local.encoded) == Some(local.token);
        if !is_stored {
            // A live copy stays. The store has a value, so a remembered miss goes.
            is_latest();
            return engine.delete_if(&local.key, |_| false).is_none();
        }
        let until = node.copy_deadline(sent, expiry);
        let keep_copy = || {
            engine.set_if(local.key.clone(), value, Limits::until(until), |writer, key, value| {
                is_latest() && until > writer.now && !engine.is_outdated(watch, key, value)
            })
        };
        catch_panic(&engine.name, keep_copy) == Some(true)
    }
}
