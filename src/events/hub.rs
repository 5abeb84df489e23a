//! Fan-out from a table's shards to its subscribers.
//!
//! A write stages its events in its shard's outbox under the shard's lock, which fixes their
//! order, and flushes after unlocking. Flushes of one shard take turns, and each sends all that
//! is staged, so the order holds and a write's events are out when it returns.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use smallvec::SmallVec;
use tokio::sync::broadcast;

use super::inbox::Inbox;
use super::stream::Source;
use super::{Event, Events};
use crate::contain::contain;
use crate::hash::KeyHash;
use crate::sync::{AtomicBool, AtomicUsize, Mutex};
use crate::{Key, Value};

/// An outbox keeps room for this many events between flushes.
const KEPT_CAPACITY: usize = 4;

type Filter<K, V> = Box<dyn Fn(&Event<K, V>) -> bool + Send + Sync>;
type LazyOutbox<K, V> = OnceLock<Box<Outbox<K, V>>>;
type Staged<K, V> = Vec<(KeyHash, Event<K, V>)>;
type Listeners<K, V> = SmallVec<[Arc<Listener<K, V>>; 1]>;

/// The table's end of a filtered subscription or a watch.
struct Listener<K, V> {
    keep: Filter<K, V>,
    queue: Arc<Inbox<K, V>>,
    /// Unset until `flush_before_listening` is done.
    is_listening: AtomicBool,
}

impl<K, V> Listener<K, V> {
    fn new(keep: Filter<K, V>, queue: &Arc<Inbox<K, V>>) -> Arc<Self> {
        Arc::new(Self { keep, queue: queue.clone(), is_listening: AtomicBool::new(false) })
    }
}

impl<K, V> Drop for Listener<K, V> {
    fn drop(&mut self) {
        self.queue.close();
    }
}

struct Outbox<K, V> {
    staged: Mutex<Staged<K, V>>,
    /// Held for a whole flush. Its buffer is swapped with `staged`.
    sending: Mutex<Staged<K, V>>,
    watches: Mutex<HashMap<KeyHash, Listeners<K, V>>>,
}

pub(crate) struct Hub<K, V> {
    table: Arc<str>,
    buffer: usize,
    broadcast_count: AtomicUsize,
    filtered_count: AtomicUsize,
    watch_count: AtomicUsize,
    /// Made on first use, since it allocates all its slots.
    channel: OnceLock<broadcast::Sender<Event<K, V>>>,
    filtered: Mutex<Arc<Listeners<K, V>>>,
    outboxes: Box<[LazyOutbox<K, V>]>,
}

impl<K: Key, V: Value> Hub<K, V> {
    pub(crate) fn new(table: Arc<str>, shards: usize, buffer: usize) -> Self {
        Self {
            table,
            buffer,
            broadcast_count: AtomicUsize::new(0),
            filtered_count: AtomicUsize::new(0),
            watch_count: AtomicUsize::new(0),
            channel: OnceLock::new(),
            filtered: Mutex::default(),
            outboxes: (0..shards).map(|_| OnceLock::new()).collect(),
        }
    }

    fn outbox(&self, shard: usize) -> &Outbox<K, V> {
        self.outboxes[shard].get_or_init(|| {
            let (staged, sending, watches) = Default::default();
            Box::new(Outbox { staged, sending, watches })
        })
    }

    /// Whether an event for this key is worth building.
    #[inline]
    pub(crate) fn wants(&self, shard: usize, hash: KeyHash) -> bool {
        self.broadcast_count.load(SeqCst) | self.filtered_count.load(SeqCst) != 0
            || self.watch_count.load(SeqCst) != 0 && self.is_watched(shard, hash)
    }

    #[inline(never)]
    fn is_watched(&self, shard: usize, hash: KeyHash) -> bool {
        self.outboxes[shard].get().is_some_and(|outbox| outbox.watches.lock().contains_key(&hash))
    }

    /// The caller holds the shard's write lock.
    pub(crate) fn stage(&self, shard: usize, hash: KeyHash, event: Event<K, V>) {
        self.outbox(shard).staged.lock().push((hash, event));
    }

    /// The caller holds no lock.
    pub(crate) fn flush(&self, shard: usize) {
        let outbox = self.outbox(shard);
        let mut sending = outbox.sending.lock();
        std::mem::swap(&mut *sending, &mut *outbox.staged.lock());
        let filtered =
            (self.filtered_count.load(SeqCst) != 0).then(|| self.filtered.lock().clone());
        for (hash, event) in sending.drain(..) {
            for listener in filtered.iter().flat_map(|listeners| listeners.iter()) {
                self.offer(listener, &event);
            }
            if self.watch_count.load(SeqCst) != 0 {
                let watches = outbox.watches.lock().get(&hash).cloned();
                watches.iter().flatten().for_each(|listener| self.offer(listener, &event));
            }
            let channel = self.channel.get().filter(|_| self.broadcast_count.load(SeqCst) != 0);
            // Sending drops an event, this one or the oldest, and so may run a value's `Drop`.
            contain(&self.table, move || drop(channel.map(|channel| channel.send(event))));
        }
        sending.shrink_to(KEPT_CAPACITY);
    }

    fn offer(&self, listener: &Listener<K, V>, event: &Event<K, V>) {
        if listener.is_listening.load(SeqCst)
            && contain(&self.table, || (listener.keep)(event)) == Some(true)
        {
            match contain(&self.table, || event.clone()) {
                Some(copy) => _ = contain(&self.table, || listener.queue.push(copy)),
                None => listener.queue.miss(),
            }
        }
    }

    /// Sends what is staged for earlier listeners. If those have gone, a later write announced
    /// nothing, and a new listener would hear of a change but not of its undoing. `wants` must
    /// count the new listener by now, or the same could happen again right after this.
    fn flush_before_listening(&self, shards: impl Iterator<Item = usize>) {
        shards
            .filter(|shard| self.outboxes[*shard].get().is_some())
            .for_each(|shard| self.flush(shard));
    }

    pub(crate) fn subscribe(self: &Arc<Self>) -> Events<K, V> {
        let channel = self.channel.get_or_init(|| broadcast::Sender::new(self.buffer));
        self.broadcast_count.fetch_add(1, SeqCst);
        self.flush_before_listening(0..self.outboxes.len());
        let source = Source::broadcast(channel.subscribe());
        self.events(source, |hub| _ = hub.broadcast_count.fetch_sub(1, SeqCst))
    }

    pub(crate) fn subscribe_filtered(
        self: &Arc<Self>,
        buffer: usize,
        keep: Filter<K, V>,
    ) -> Events<K, V> {
        let queue = Arc::new(Inbox::new(buffer));
        let listener = Listener::new(keep, &queue);
        Arc::make_mut(&mut self.filtered.lock()).push(listener.clone());
        self.filtered_count.fetch_add(1, SeqCst);
        self.flush_before_listening(0..self.outboxes.len());
        listener.is_listening.store(true, SeqCst);
        self.events(Source::Inbox(queue.clone()), move |hub| {
            hub.filtered_count.fetch_sub(1, SeqCst);
            // Bound to a name, so that the user's filter is dropped after the lock.
            let _listener = remove(Arc::make_mut(&mut hub.filtered.lock()), &queue);
        })
    }

    pub(crate) fn watch(self: &Arc<Self>, shard: usize, hash: KeyHash, key: K) -> Events<K, V> {
        let queue = Arc::new(Inbox::new(self.buffer));
        let keep = Box::new(move |event: &Event<K, V>| event.key() == Some(&key));
        let listener = Listener::new(keep, &queue);
        self.outbox(shard).watches.lock().entry(hash).or_default().push(listener.clone());
        self.watch_count.fetch_add(1, SeqCst);
        self.flush_before_listening(shard..=shard);
        listener.is_listening.store(true, SeqCst);
        self.events(Source::Inbox(queue.clone()), move |hub| _ = hub.unwatch(shard, hash, &queue))
    }

    fn unwatch(
        &self,
        shard: usize,
        hash: KeyHash,
        queue: &Arc<Inbox<K, V>>,
    ) -> Option<Arc<Listener<K, V>>> {
        self.watch_count.fetch_sub(1, SeqCst);
        let mut watches = self.outbox(shard).watches.lock();
        let listeners = watches.get_mut(&hash)?;
        let listener = remove(listeners, queue);
        if listeners.is_empty() {
            watches.remove(&hash);
        }
        if watches.len() < watches.capacity() / 8 {
            watches.shrink_to_fit();
        }
        listener
    }

    fn events(
        self: &Arc<Self>,
        source: Source<K, V>,
        leave: impl FnOnce(&Self) + Send + Sync + 'static,
    ) -> Events<K, V> {
        let hub = Arc::downgrade(self);
        let leave = move || {
            if let Some(hub) = hub.upgrade() {
                leave(&hub);
            }
        };
        Events::new(source, Box::new(leave))
    }
}

fn remove<K, V>(
    listeners: &mut Listeners<K, V>,
    queue: &Arc<Inbox<K, V>>,
) -> Option<Arc<Listener<K, V>>> {
    let position = listeners.iter().position(|listener| Arc::ptr_eq(&listener.queue, queue))?;
    Some(listeners.swap_remove(position))
}
