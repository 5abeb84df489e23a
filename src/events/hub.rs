//! Fan-out from a table's shards to its subscribers.
//!
//! A write stages its events in its shard's outbox under the shard's lock, which fixes their
//! order, and flushes after unlocking. Flushes of one shard take turns, and each sends all that
//! is staged, so the order holds and a write's events are out when it returns.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock, OnceLock};

use dashmap::DashMap;
use foldhash::fast::RandomState;
use futures::{FutureExt, stream};
use scopeguard::guard;
use smallvec::SmallVec;
use tokio::sync::broadcast::{self, error::RecvError};

use super::inbox::Inbox;
use super::{Event, Events};
use crate::contain::contain;
use crate::hash::KeyHash;
use crate::sync::{AtomicBool, AtomicUsize, Mutex};
use crate::{Key, Value};

type Filter<K, V> = Box<dyn Fn(&Event<K, V>) -> bool + Send + Sync>;
/// Most writes have one event, which then shares cache lines with its locks.
type Staged<K, V> = SmallVec<[(KeyHash, Event<K, V>); 1]>;
/// By the address of their inbox, so that one of many leaves without a search.
type Listeners<K, V> = Arc<BTreeMap<usize, Arc<Listener<K, V>>>>;

/// The table's end of a filtered subscription or a watch.
struct Listener<K, V> {
    keep: Filter<K, V>,
    inbox: Arc<Inbox<K, V>>,
    /// Unset until what was staged for earlier listeners has been sent.
    is_listening: AtomicBool,
}

impl<K: Key, V: Value> Listener<K, V> {
    fn offer(&self, table: &str, event: &Event<K, V>) {
        if self.is_listening.load(SeqCst) && contain(table, || (self.keep)(event)) == Some(true) {
            match contain(table, || event.clone()) {
                Some(copy) => _ = contain(table, || self.inbox.push(copy)),
                None => self.inbox.miss(),
            }
        }
    }
}

impl<K, V> Drop for Listener<K, V> {
    fn drop(&mut self) {
        self.inbox.close();
    }
}

/// One shard's events on their way out.
pub(crate) struct Outbox<K, V> {
    /// A write adds to it under the shard's lock.
    pub(crate) staged: Mutex<Staged<K, V>>,
    /// Held for a whole flush.
    pub(crate) sending: Mutex<()>,
}

#[derive(Default)]
struct Audience {
    broadcast: AtomicUsize,
    filtered: AtomicUsize,
    watches: AtomicUsize,
}

/// A new subscriber is counted first, then the outboxes are flushed, and only then does it listen.
/// Otherwise it could hear of a change that was staged for subscribers who have gone, and not of
/// its undoing, for which nobody was there.
pub(crate) struct Hub<K, V> {
    table: Arc<str>,
    pub(crate) buffer: usize,
    audience: Audience,
    /// Made on first use, since it allocates all its slots.
    channel: OnceLock<broadcast::Sender<Event<K, V>>>,
    /// Watches are under their key's hash, and filtered subscriptions under `None`.
    listeners: LazyLock<DashMap<Option<KeyHash>, Listeners<K, V>, RandomState>>,
}

impl<K: Key, V: Value> Hub<K, V> {
    pub(crate) fn new(table: Arc<str>, buffer: usize) -> Arc<Self> {
        let (audience, channel, listeners) = Default::default();
        Arc::new(Self { table, buffer, audience, channel, listeners })
    }

    /// Whether an event for this key is worth building. A watched key's shard has an outbox.
    #[inline]
    pub(crate) fn wants(&self, outbox: &OnceLock<Box<Outbox<K, V>>>, hash: KeyHash) -> bool {
        self.audience.broadcast.load(SeqCst) | self.audience.filtered.load(SeqCst) != 0
            || self.audience.watches.load(SeqCst) != 0
                && outbox.get().is_some()
                && self.listeners.contains_key(&Some(hash))
    }

    fn count_of(&self, watched: Option<KeyHash>) -> &AtomicUsize {
        if watched.is_some() { &self.audience.watches } else { &self.audience.filtered }
    }

    /// The caller holds no lock.
    pub(crate) fn flush(&self, outbox: &Outbox<K, V>) {
        let _turn = outbox.sending.lock();
        let staged = std::mem::take(&mut *outbox.staged.lock());
        for (hash, event) in staged {
            let has_listeners = |watched: &_| self.count_of(*watched).load(SeqCst) != 0;
            for watched in [None, Some(hash)].into_iter().filter(has_listeners) {
                let listeners = self.listeners.get(&watched).map(|listeners| listeners.clone());
                for listener in listeners.iter().flat_map(|all| all.values()) {
                    listener.offer(&self.table, &event);
                }
            }
            let channel = self.channel.get().filter(|_| self.audience.broadcast.load(SeqCst) != 0);
            // Sending drops an event, this one or the oldest, and so may run a value's `Drop`.
            contain(&self.table, move || drop(channel.map(|channel| channel.send(event))));
        }
    }

    pub(crate) fn subscribe(self: &Arc<Self>, flush: impl FnOnce()) -> Events<K, V> {
        let channel = self.channel.get_or_init(|| broadcast::Sender::new(self.buffer));
        self.audience.broadcast.fetch_add(1, SeqCst);
        flush();
        let leave = guard(Arc::downgrade(self), |hub| {
            hub.upgrade().map(|hub| hub.audience.broadcast.fetch_sub(1, SeqCst));
        });
        Events::new(stream::unfold(channel.subscribe(), receive), leave)
    }

    /// The events that pass `keep`, of all keys or of those with the `watched` hash.
    pub(crate) fn listen(
        self: &Arc<Self>,
        watched: Option<KeyHash>,
        buffer: usize,
        keep: Filter<K, V>,
        flush: impl FnOnce(),
    ) -> Events<K, V> {
        let inbox = Arc::new(Inbox::new(buffer));
        let (id, is_listening) = (Arc::as_ptr(&inbox).addr(), AtomicBool::new(false));
        let listener = Arc::new(Listener { keep, inbox: inbox.clone(), is_listening });
        Arc::make_mut(&mut self.listeners.entry(watched).or_default()).insert(id, listener.clone());
        self.count_of(watched).fetch_add(1, SeqCst);
        flush();
        listener.is_listening.store(true, SeqCst);
        let leave = guard(Arc::downgrade(self), move |hub| {
            hub.upgrade().and_then(|hub| hub.remove(watched, id));
        });
        Events::new(stream::poll_fn(move |cx| inbox.poll(cx)), leave)
    }

    /// It gives the listener, so that the user's filter is dropped after the lock.
    fn remove(&self, watched: Option<KeyHash>, id: usize) -> Option<Arc<Listener<K, V>>> {
        let count = self.count_of(watched).fetch_sub(1, SeqCst);
        let listener = Arc::make_mut(&mut *self.listeners.get_mut(&watched)?).remove(&id);
        self.listeners.remove_if(&watched, |_, listeners| listeners.is_empty());
        if count.is_power_of_two() && self.listeners.len() < self.listeners.capacity() / 8 {
            self.listeners.shrink_to_fit();
        }
        listener
    }
}

async fn receive<K: Key, V: Value>(
    mut receiver: broadcast::Receiver<Event<K, V>>,
) -> Option<(Event<K, V>, broadcast::Receiver<Event<K, V>>)> {
    // Unconstrained, or `try_recv` would miss events once the task's budget is spent.
    let next = tokio::task::unconstrained(receiver.recv());
    let event = match AssertUnwindSafe(next).catch_unwind().await {
        Ok(Ok(event)) => event,
        Ok(Err(RecvError::Lagged(missed))) => Event::Lagged { missed },
        Ok(Err(RecvError::Closed)) => return None,
        // The receiver has already moved past the event whose `Clone` panicked.
        Err(_) => Event::Lagged { missed: 1 },
    };
    Some((event, receiver))
}
