//! Fan-out from a table's shards to its subscribers.
//!
//! A write stages its events in its shard's outbox under the shard's lock, which fixes their
//! order, and flushes after unlocking. Flushes of one shard take turns, and each sends all that
//! is staged, so the order holds and a write's events are out when it returns.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};

use foldhash::HashMap;
use futures::{FutureExt, Stream, stream};
use tokio::sync::broadcast::{self, error::RecvError};

use super::inbox::Inbox;
use super::{Event, Events};
use crate::contain::contain;
use crate::hash::KeyHash;
use crate::sync::{AtomicBool, AtomicUsize, Mutex};
use crate::{Key, Value};

/// An outbox keeps room for this many events between flushes.
const KEPT_CAPACITY: usize = 4;

type Filter<K, V> = Box<dyn Fn(&Event<K, V>) -> bool + Send + Sync>;
type Staged<K, V> = Vec<(KeyHash, Event<K, V>)>;
/// By the address of their inbox, so that one of many leaves without a search.
type Listeners<K, V> = BTreeMap<usize, Arc<Listener<K, V>>>;

/// The table's end of a filtered subscription or a watch.
struct Listener<K, V> {
    keep: Filter<K, V>,
    inbox: Arc<Inbox<K, V>>,
    /// Unset until what was staged for earlier listeners has been sent.
    is_listening: AtomicBool,
}

impl<K: Key, V: Value> Listener<K, V> {
    /// Gives its id too.
    fn new(keep: Filter<K, V>, buffer: usize) -> (usize, Arc<Self>) {
        let inbox = Arc::new(Inbox::new(buffer));
        let id = Arc::as_ptr(&inbox).addr();
        (id, Arc::new(Self { keep, inbox, is_listening: AtomicBool::new(false) }))
    }

    fn listen(&self) -> impl Stream<Item = Event<K, V>> + use<K, V> {
        self.is_listening.store(true, SeqCst);
        let inbox = self.inbox.clone();
        stream::poll_fn(move |cx| inbox.poll(cx))
    }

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

/// One shard's events on their way out, and the watches on its keys.
pub(crate) struct Outbox<K, V> {
    staged: Mutex<Staged<K, V>>,
    /// Held for a whole flush. Its buffer is swapped with `staged`.
    sending: Mutex<Staged<K, V>>,
    watches: Mutex<HashMap<KeyHash, Listeners<K, V>>>,
}

impl<K, V> Outbox<K, V> {
    pub(crate) fn new() -> Arc<Self> {
        let (staged, sending, watches) = Default::default();
        Arc::new(Self { staged, sending, watches })
    }

    /// The caller holds the shard's write lock.
    pub(crate) fn stage(&self, hash: KeyHash, event: Event<K, V>) {
        self.staged.lock().push((hash, event));
    }

    #[inline(never)]
    fn is_watched(&self, hash: KeyHash) -> bool {
        self.watches.lock().contains_key(&hash)
    }

    fn unwatch(&self, hash: KeyHash, id: usize) -> Option<Arc<Listener<K, V>>> {
        let mut watches = self.watches.lock();
        let listeners = watches.get_mut(&hash)?;
        let listener = listeners.remove(&id);
        if listeners.is_empty() {
            watches.remove(&hash);
        }
        if watches.len() < watches.capacity() / 8 {
            watches.shrink_to_fit();
        }
        listener
    }
}

/// A new subscriber is counted first, then the outboxes are flushed, and only then does it listen.
/// Otherwise it could hear of a change that was staged for subscribers who have gone, and not of
/// its undoing, for which nobody was there.
pub(crate) struct Hub<K, V> {
    table: Arc<str>,
    buffer: usize,
    broadcast_count: AtomicUsize,
    filtered_count: AtomicUsize,
    watch_count: AtomicUsize,
    /// Made on first use, since it allocates all its slots.
    channel: OnceLock<broadcast::Sender<Event<K, V>>>,
    filtered: Mutex<Arc<Listeners<K, V>>>,
}

impl<K: Key, V: Value> Hub<K, V> {
    pub(crate) fn new(table: Arc<str>, buffer: usize) -> Arc<Self> {
        let (broadcast_count, filtered_count, watch_count, channel, filtered) = Default::default();
        Arc::new(Self {
            table,
            buffer,
            broadcast_count,
            filtered_count,
            watch_count,
            channel,
            filtered,
        })
    }

    /// Whether an event for this key is worth building.
    #[inline]
    pub(crate) fn wants(&self, outbox: &OnceLock<Arc<Outbox<K, V>>>, hash: KeyHash) -> bool {
        self.broadcast_count.load(SeqCst) | self.filtered_count.load(SeqCst) != 0
            || self.watch_count.load(SeqCst) != 0
                && outbox.get().is_some_and(|outbox| outbox.is_watched(hash))
    }

    /// The caller holds no lock.
    pub(crate) fn flush(&self, outbox: &Outbox<K, V>) {
        let mut sending = outbox.sending.lock();
        std::mem::swap(&mut *sending, &mut *outbox.staged.lock());
        let filtered =
            (self.filtered_count.load(SeqCst) != 0).then(|| self.filtered.lock().clone());
        for (hash, event) in sending.drain(..) {
            for listener in filtered.iter().flat_map(|listeners| listeners.values()) {
                listener.offer(&self.table, &event);
            }
            if self.watch_count.load(SeqCst) != 0 {
                let watches = outbox.watches.lock().get(&hash).cloned();
                watches.iter().flatten().for_each(|(_, watch)| watch.offer(&self.table, &event));
            }
            let channel = self.channel.get().filter(|_| self.broadcast_count.load(SeqCst) != 0);
            // Sending drops an event, this one or the oldest, and so may run a value's `Drop`.
            contain(&self.table, move || drop(channel.map(|channel| channel.send(event))));
        }
        sending.shrink_to(KEPT_CAPACITY);
    }

    pub(crate) fn subscribe<'a>(
        self: &Arc<Self>,
        outboxes: impl Iterator<Item = &'a Arc<Outbox<K, V>>>,
    ) -> Events<K, V> {
        let channel = self.channel.get_or_init(|| broadcast::Sender::new(self.buffer));
        self.broadcast_count.fetch_add(1, SeqCst);
        outboxes.for_each(|outbox| self.flush(outbox));
        let leave = self.on_drop(|hub| _ = hub.broadcast_count.fetch_sub(1, SeqCst));
        Events::new(stream::unfold(channel.subscribe(), receive), leave)
    }

    pub(crate) fn subscribe_filtered<'a>(
        self: &Arc<Self>,
        outboxes: impl Iterator<Item = &'a Arc<Outbox<K, V>>>,
        buffer: usize,
        keep: Filter<K, V>,
    ) -> Events<K, V> {
        let (id, listener) = Listener::new(keep, buffer);
        Arc::make_mut(&mut self.filtered.lock()).insert(id, listener.clone());
        self.filtered_count.fetch_add(1, SeqCst);
        outboxes.for_each(|outbox| self.flush(outbox));
        let leave = self.on_drop(move |hub| {
            hub.filtered_count.fetch_sub(1, SeqCst);
            // Bound to a name, so that the user's filter is dropped after the lock.
            let _listener = Arc::make_mut(&mut hub.filtered.lock()).remove(&id);
        });
        Events::new(listener.listen(), leave)
    }

    pub(crate) fn watch(
        self: &Arc<Self>,
        outbox: &Arc<Outbox<K, V>>,
        hash: KeyHash,
        key: K,
    ) -> Events<K, V> {
        let keep = Box::new(move |event: &Event<K, V>| event.key() == Some(&key));
        let (id, listener) = Listener::new(keep, self.buffer);
        outbox.watches.lock().entry(hash).or_default().insert(id, listener.clone());
        self.watch_count.fetch_add(1, SeqCst);
        self.flush(outbox);
        let outbox = Arc::downgrade(outbox);
        let leave = self.on_drop(move |hub| {
            hub.watch_count.fetch_sub(1, SeqCst);
            outbox.upgrade().and_then(|outbox| outbox.unwatch(hash, id));
        });
        Events::new(listener.listen(), leave)
    }

    /// A guard that calls `leave` when it is dropped, if the table is still there.
    fn on_drop<F: FnOnce(&Self) + Send>(
        self: &Arc<Self>,
        leave: F,
    ) -> impl Send + Sync + use<K, V, F> {
        scopeguard::guard(Arc::downgrade(self), |hub: Weak<Self>| {
            _ = hub.upgrade().map(|hub| leave(&hub));
        })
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
