//! Fan-out from a table's shards to its subscribers.
//!
//! A write stages its events in its shard's outbox under the shard's lock, which fixes their
//! order, and flushes after unlocking. Flushes of one shard take turns, and each sends all that
//! is staged, so the order holds and a write's events are out when it returns.
//!
//! Lock order: an outbox, the channel, the backlogs, an inbox.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock, OnceLock};

use dashmap::DashMap;
use foldhash::fast::RandomState;
use scopeguard::guard;

use super::backlogs::{Backlogs, Flush};
use super::channel::Channel;
use super::host::discard;
use super::inbox::Inbox;
use super::outbox::Staged;
use super::{Buffer, Burst, Event, Events, Host, Outbox};
use crate::catch_panic::catch_panic;
use crate::hash::KeyHash;
use crate::sync::{AtomicBool, AtomicUsize, Mutex, MutexGuard, block_for, spin_for};
use crate::{Key, Value};

type Filter<K, V> = Box<dyn Fn(&Event<K, V>) -> bool + Send + Sync>;
/// By the address of their inbox, so that one of many leaves without a search.
type Listeners<K, V> = Arc<BTreeMap<usize, Arc<Listener<K, V>>>>;

/// The table's end of a filtered subscription or a watch.
struct Listener<K, V> {
    keep: Filter<K, V>,
    inbox: Arc<Inbox<K, V>>,
    /// Unset until what was staged for earlier listeners has been sent.
    is_listening: AtomicBool,
}

impl<K, V> Drop for Listener<K, V> {
    fn drop(&mut self) {
        self.inbox.close();
    }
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
    host: Host,
    pub(crate) buffer: Buffer,
    audience: Audience,
    /// Made on first use, since it allocates all its slots.
    channel: OnceLock<Box<Mutex<Channel<K, V>>>>,
    /// Watches are under their key's hash, and filtered subscriptions under `None`.
    listeners: LazyLock<DashMap<Option<KeyHash>, Listeners<K, V>, RandomState>>,
    pub(crate) backlogs: Backlogs<K, V>,
}

impl<K: Key, V: Value> Hub<K, V> {
    pub(crate) fn new(host: Host, buffer: Option<usize>) -> Arc<Self> {
        Arc::new(Self {
            host,
            buffer: Buffer::of(buffer),
            audience: Audience::default(),
            channel: OnceLock::new(),
            listeners: LazyLock::default(),
            backlogs: Backlogs::new(),
        })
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
    pub(crate) fn flush(&self, outbox: &Outbox<K, V>) -> Flush {
        self.host.locked(|| {
            let _turn = lock(&outbox.sending);
            let Staged { events, burst } = outbox.take();
            let now = self.host.now();
            let mut flush = Flush { burst, now, is_crowded: false, has_new_backlog: false };
            if burst == Burst::NONE {
                self.backlogs.review_if_abandoned(now);
            }
            for (hash, event) in &events {
                self.offer(None, event, &mut flush);
                self.offer(Some(*hash), event, &mut flush);
            }
            let events = events.into_iter().map(|(_, event)| event);
            match self.channel.get().filter(|_| self.audience.broadcast.load(SeqCst) != 0) {
                Some(channel) if events.len() > 0 => {
                    lock(channel).send(events, &self.backlogs, &mut flush);
                }
                _ => events.for_each(discard),
            }
            flush
        })
    }

    /// Shows an event to the filtered subscriptions, or to the watches of one hash.
    #[inline]
    fn offer(&self, watched: Option<KeyHash>, event: &Event<K, V>, flush: &mut Flush) {
        if self.count_of(watched).load(SeqCst) == 0 {
            return;
        }
        let Some(listeners) = self.listeners.get(&watched).map(|all| all.clone()) else { return };
        for listener in listeners.values().filter(|listener| listener.is_listening.load(SeqCst)) {
            let Listener { keep, inbox, .. } = &**listener;
            match catch_panic(&self.host.name, || keep(event).then(|| event.clone())) {
                Some(Some(copy)) => {
                    let pressure = inbox.push(copy, flush.burst, flush.now);
                    self.backlogs.note(inbox, pressure, flush);
                }
                Some(None) => {}
                None => inbox.miss(flush.now),
            }
        }
        // If one has left meanwhile, this holds the last of its filter.
        if let Some(last) = Arc::into_inner(listeners) {
            discard(last);
        }
    }

    pub(crate) fn review_backlogs(&self) {
        self.host.locked(|| self.backlogs.review_if_due(self.host.clock.now()));
    }

    pub(crate) fn subscribe(self: &Arc<Self>, flush: impl FnOnce()) -> Events<K, V> {
        let channel = self.channel.get_or_init(|| Box::new(Mutex::new(Channel::new(self.buffer))));
        self.audience.broadcast.fetch_add(1, SeqCst);
        let counted = guard(Arc::downgrade(self), |hub| {
            if let Some(hub) = hub.upgrade() {
                hub.audience.broadcast.fetch_sub(1, SeqCst);
            }
        });
        flush();
        let inbox = self.host.locked(|| channel.lock().subscribe(self.host.now()));
        let leave = guard((counted, inbox.clone()), |(hub, inbox)| {
            if let Some(hub) = hub.upgrade()
                && let Some(channel) = hub.channel.get()
            {
                channel.lock().unsubscribe(&inbox);
            }
        });
        Events::new(self.host.clone(), inbox, leave)
    }

    /// The events that pass `keep`, of all keys or of those with the `watched` hash.
    pub(crate) fn listen(
        self: &Arc<Self>,
        watched: Option<KeyHash>,
        buffer: Buffer,
        keep: Filter<K, V>,
        flush: impl FnOnce(),
    ) -> Events<K, V> {
        let inbox = Arc::new(Inbox::new(None, buffer, self.host.now()));
        let (id, is_listening) = (Arc::as_ptr(&inbox).addr(), AtomicBool::new(false));
        let listener = Arc::new(Listener { keep, inbox: inbox.clone(), is_listening });
        Arc::make_mut(&mut self.listeners.entry(watched).or_default()).insert(id, listener.clone());
        self.count_of(watched).fetch_add(1, SeqCst);
        let leave = guard(Arc::downgrade(self), move |hub| {
            hub.upgrade().and_then(|hub| hub.remove(watched, id));
        });
        flush();
        listener.is_listening.store(true, SeqCst);
        Events::new(self.host.clone(), inbox, leave)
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

/// For a lock under which a filter or a `Clone` runs, since either may wait for another table.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    spin_for(|| mutex.try_lock()).unwrap_or_else(|| block_for(|| mutex.lock()))
}
