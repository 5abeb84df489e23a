//! A write to one key, from when its caller begins it until the local table is right again.

use scopeguard::{ScopeGuard, guard};
use tokio::time::Instant;

use super::limits::stored_expiry;
use super::node::Node;
use crate::catch_panic::catch_panic;
use crate::clock::Tick;
use crate::engine::Engine;
use crate::expiry::Limits;
use crate::pace::cooperate_after;
use crate::store::codec::{Encoded, Serde};
use crate::store::contract::{
    Delete, EntryId, NewValue, Operation, Put, Reach, StoredExpiry, Token, new_token, unanswered,
};
use crate::tags::Bookmark;
use crate::{Error, ErrorKind, Expiry, Key, Value};

/// What is left to do for a write that fails or is cancelled, however early.
#[derive(Clone, Copy)]
pub(super) enum IfFailed {
    /// It said nothing of the old value being wrong.
    Nothing,
    /// It was to replace the old value, which so must go if it can be loaded again.
    RemoveReloadable,
    RepeatDelete,
}

/// Dropping it before it has ended counts as its failure. That covers errors, cancellation and
/// panics in user code with one rule.
pub(super) struct KeyWrite<'a, K: Key + Serde, V: Value> {
    node: &'a Node<K, V>,
    pub(super) key: K,
    pub(super) entry: EntryId,
    /// Its name in `Node::writes_under_way`.
    token: Token,
    began: Instant,
    /// To be kept as a copy, if the store takes it. It is what other nodes will read.
    new_entry: Option<(V, StoredExpiry)>,
    /// `None` once it has ended.
    if_failed: Option<IfFailed>,
}

/// What a write knew when it was sent. It keeps no copy if any of it has been overtaken.
struct Departure {
    time: Tick,
    wipes_begun: u32,
    tags: Option<Bookmark>,
}

impl<'a, K: Key + Serde, V: Value> KeyWrite<'a, K, V> {
    /// A key that cannot be encoded has nothing in the store.
    pub(super) fn begin(node: &'a Node<K, V>, key: K, if_failed: IfFailed) -> Result<Self, Error> {
        let entry = node.entry(&key)?;
        let if_failed = Some(if_failed);
        Ok(Self {
            node,
            key,
            entry,
            token: new_token(),
            began: Instant::now(),
            new_entry: None,
            if_failed,
        })
    }

    pub(super) fn notice(&self) -> Vec<u8> {
        self.entry.notice(self.node.origin())
    }

    /// What the store needs to hold this value.
    pub(super) fn put(
        &mut self,
        engine: &Engine<K, V>,
        value: V,
        expiry: Expiry,
    ) -> Result<Put, Error>
    where
        V: Serde,
    {
        let Encoded { bytes, read_back } = self.node.encode(&self.key, &value, false)?;
        let expiry = stored_expiry(engine.rules.choose(expiry, Some((&self.key, &value))));
        self.new_entry = Some((read_back, expiry));
        let value = NewValue { bytes, expiry, stamp: new_token() };
        Ok(Put { entry: self.entry.clone(), value, notice: self.notice() })
    }

    pub(super) fn delete(&self) -> Delete {
        Delete { entry: self.entry.clone(), reach: Reach::All, undo: None, notice: self.notice() }
    }

    /// For one that only stood guard over other writes, which have succeeded.
    pub(super) fn end(mut self) {
        self.if_failed = None;
    }

    /// The store has answered.
    fn succeed(mut self, engine: &Engine<K, V>, is_stored: bool, departure: &Departure) {
        self.if_failed = None;
        let is_copy_right = match self.new_entry.take() {
            Some((value, expiry)) if is_stored => self.keep_copy(engine, value, expiry, departure),
            // It lost to a value. A live copy of that stays, and a remembered miss goes.
            Some(_) => {
                self.node.end_write(&self.entry.key);
                engine.delete_if(&self.key, |_| false).is_none()
            }
            None => false,
        };
        if !is_copy_right {
            self.node.drop_copy(&self.key, &self.entry.key);
        }
    }

    /// Says whether it did.
    fn keep_copy(
        &self,
        engine: &Engine<K, V>,
        value: V,
        expiry: StoredExpiry,
        departure: &Departure,
    ) -> bool {
        let node = self.node;
        let until = node.copy_deadline(departure.time, expiry);
        let keep = || {
            engine.set_if(self.key.clone(), value, Limits::until(until), |writer, key, value| {
                node.end_write(&self.entry.key) == Some(self.token)
                    && engine.trust.wipes_begun() == departure.wipes_begun
                    && until > writer.now
                    && !engine.is_outdated(departure.tags.as_ref(), key, value)
            })
        };
        catch_panic(&engine.name, keep) == Some(true)
    }
}

impl<K: Key + Serde, V: Value> Drop for KeyWrite<'_, K, V> {
    fn drop(&mut self) {
        let Some(if_failed) = self.if_failed else { return };
        let reach = match if_failed {
            IfFailed::Nothing => None,
            IfFailed::RemoveReloadable => Some(Reach::Reloadable),
            IfFailed::RepeatDelete => Some(Reach::WrittenBefore(self.began)),
        };
        // The copy goes last, so that the next read already doubts what the store holds.
        if let Some(reach) = reach {
            self.node.store.invalidate_later((&self.entry).into(), reach);
        }
        catch_panic(&self.node.name, || self.node.drop_copy(&self.key, &self.entry.key));
    }
}

/// Sends an operation for each write, and fails if any fails. `is_stored` says whether an output
/// means that the write's own value is now in the store.
pub(super) async fn send_all<K: Key + Serde, V: Value, O: Operation>(
    engine: &Engine<K, V>,
    writes: Vec<(KeyWrite<'_, K, V>, O)>,
    is_stored: fn(&O::Output) -> bool,
) -> Result<Vec<O::Output>, Error> {
    let (writes, operations): (Vec<_>, Vec<_>) = writes.into_iter().unzip();
    let Some(node) = writes.first().map(|write| write.node) else { return Ok(Vec::new()) };
    let departure = Departure {
        time: node.clock.now(),
        wipes_begun: engine.trust.wipes_begun(),
        tags: engine.bookmark_tags(),
    };
    node.begin_writes(writes.iter().map(|write| (write.entry.key.clone(), write.token)));

    // A write that may have reached the store unseen must not pass for one that is accounted for.
    let if_cancelled = guard((), |()| node.disown_writes());
    let results = node.call(operations).await;
    ScopeGuard::into_inner(if_cancelled);
    if results.iter().any(|it| it.as_ref().is_err_and(|it| it.kind() != ErrorKind::Overloaded)) {
        node.disown_writes();
    }

    let mut outputs = Vec::with_capacity(results.len());
    let mut failure = None;
    for (write, result) in writes.into_iter().zip(results) {
        match result {
            Ok(output) => {
                write.succeed(engine, is_stored(&output), &departure);
                outputs.push(output);
            }
            Err(error) => _ = failure.get_or_insert(error),
        }
    }
    cooperate_after(failure.map_or(Ok(outputs), Err)).await
}

/// A `send_all` for one key.
pub(super) async fn send<K: Key + Serde, V: Value, O: Operation>(
    engine: &Engine<K, V>,
    write: KeyWrite<'_, K, V>,
    operation: O,
    is_stored: fn(&O::Output) -> bool,
) -> Result<O::Output, Error> {
    send_all(engine, vec![(write, operation)], is_stored).await?.pop().ok_or_else(unanswered)
}
