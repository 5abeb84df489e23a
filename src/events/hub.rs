//! Where a table's writes hand in their events, and where subscriptions begin.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use scopeguard::guard;

use super::broadcast::{Broadcast, Subscription};
use super::inbox::Inbox;
use super::listeners::{Filter, Listeners};
use super::{Buffer, Burst, Events, Host, Outbox, PackedEvent};
use crate::catch_panic::catch_panic;
use crate::clock::Tick;
use crate::hash::KeyHash;
use crate::sync::AtomicUsize;
use crate::{Key, Value};

/// The write that an event comes from.
pub(crate) struct Origin<'a, K, V> {
    pub(crate) shard: usize,
    pub(crate) outbox: &'a OnceLock<Box<Outbox<K, V>>>,
    pub(crate) burst: Burst,
    pub(crate) now: Tick,
}

impl<K, V> Copy for Origin<'_, K, V> {}

impl<K, V> Clone for Origin<'_, K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

/// Where a write has staged events, which it must see to once it has unlocked its shard.
#[derive(Clone, Copy, Default)]
pub(crate) struct UnsentEvents {
    in_outbox: bool,
    in_stripe: bool,
    fills_a_batch: bool,
}

impl UnsentEvents {
    #[inline]
    pub(crate) fn is_any(self) -> bool {
        self.in_outbox | self.in_stripe
    }
}

/// A new subscriber is counted first, then all that is staged is sent, and only then does it
/// listen. Otherwise it could hear of a change that was staged for subscribers who have gone, and
/// not of its undoing, for which nobody was there.
pub(crate) struct Hub<K, V> {
    pub(crate) host: Arc<Host>,
    pub(crate) buffer: Buffer,
    shards: usize,
    /// Those of the broadcast.
    subscribers: AtomicUsize,
    /// Made on first use, since it is large.
    broadcast: OnceLock<Arc<Broadcast<K, V>>>,
    listeners: Listeners<K, V>,
}

impl<K: Key, V: Value> Hub<K, V> {
    pub(crate) fn new(host: Arc<Host>, buffer: Option<usize>, shards: usize) -> Arc<Self> {
        Arc::new(Self {
            host,
            buffer: Buffer::of(buffer),
            shards,
            subscribers: AtomicUsize::new(0),
            broadcast: OnceLock::new(),
            listeners: Listeners::new(),
        })
    }

    /// Whether an event for this key is worth building.
    #[inline(always)]
    pub(crate) fn wants(&self, outbox: &OnceLock<Box<Outbox<K, V>>>, hash: KeyHash) -> bool {
        self.subscribers.load(SeqCst) != 0 || self.listeners.want(outbox, hash)
    }

    /// The caller holds the shard's lock.
    #[inline(always)]
    pub(crate) fn stage(
        &self,
        origin: Origin<'_, K, V>,
        hash: KeyHash,
        event: PackedEvent<K, V>,
        unsent: &mut UnsentEvents,
    ) {
        let Origin { shard, outbox, burst, now } = origin;
        let Some(broadcast) = self.broadcast.get().filter(|_| self.subscribers.load(SeqCst) != 0)
        else {
            return Self::stage_for_listeners(origin, hash, event, unsent);
        };
        let event = match self.listeners.want(outbox, hash) {
            true => self.share_with_listeners(origin, hash, event, unsent),
            false => Some(event),
        };
        unsent.fills_a_batch |= broadcast.stage(shard, event, burst, now);
        unsent.in_stripe = true;
    }

    #[inline(never)]
    fn stage_for_listeners(
        origin: Origin<'_, K, V>,
        hash: KeyHash,
        event: PackedEvent<K, V>,
        unsent: &mut UnsentEvents,
    ) {
        origin.outbox.get_or_init(Box::default).stage(hash, event, origin.burst);
        unsent.in_outbox = true;
    }

    /// Gives a copy for the broadcast, unless a `Clone` panics.
    #[inline(never)]
    fn share_with_listeners(
        &self,
        origin: Origin<'_, K, V>,
        hash: KeyHash,
        event: PackedEvent<K, V>,
        unsent: &mut UnsentEvents,
    ) -> Option<PackedEvent<K, V>> {
        let copy = catch_panic(&self.host.name, || event.clone());
        Self::stage_for_listeners(origin, hash, event, unsent);
        copy
    }

    /// Ends a write that has staged events. The caller holds no lock.
    #[inline(always)]
    pub(crate) fn send(&self, origin: Origin<'_, K, V>, unsent: UnsentEvents) {
        let (host, is_bulk) = (&*self.host, origin.burst != Burst::NONE);
        if !is_bulk && host.backlogs.are_abandoned(origin.now) {
            host.locked(|| host.backlogs.review_now(origin.now));
        }
        if let Some(outbox) = origin.outbox.get().filter(|_| unsent.in_outbox) {
            self.flush(outbox);
        }
        if let Some(broadcast) = self.broadcast.get().filter(|_| unsent.in_stripe) {
            broadcast.after_write(unsent.fills_a_batch, is_bulk);
        }
    }

    /// Serves the listeners with what one shard has staged. The caller holds no lock.
    #[inline(never)]
    pub(crate) fn flush(&self, outbox: &Outbox<K, V>) {
        self.listeners.flush(&self.host, outbox);
    }

    pub(crate) fn subscribe(self: &Arc<Self>) -> Events<K, V> {
        let new = || Arc::new(Broadcast::new(self.host.clone(), self.buffer, self.shards));
        let broadcast = self.broadcast.get_or_init(new);
        self.subscribers.fetch_add(1, SeqCst);
        let counted = guard(Arc::downgrade(self), |hub| {
            if let Some(hub) = hub.upgrade() {
                hub.subscribers.fetch_sub(1, SeqCst);
            }
        });
        Events::of_broadcast(Subscription::new(broadcast.clone()), counted)
    }

    /// The events that pass `keep`, of all keys or of those with the `watched` hash.
    pub(crate) fn listen(
        self: &Arc<Self>,
        watched: Option<KeyHash>,
        buffer: Buffer,
        keep: Filter<K, V>,
        flush: impl FnOnce(),
    ) -> Events<K, V> {
        let host = self.host.clone();
        let inbox = Arc::new(Inbox::new(buffer, host.clock.coarse_now().tick));
        let listener = self.listeners.add(watched, inbox.clone(), keep);
        let parts = (Arc::downgrade(self), host.clone(), inbox.clone());
        let leave = guard(parts, move |(hub, host, inbox)| {
            hub.upgrade().and_then(|hub| hub.listeners.remove(watched, &inbox));
            host.discarding(|| inbox.abandon());
        });
        flush();
        listener.is_listening.store(true, SeqCst);
        Events::of_inbox(host, inbox, leave)
    }
}

impl<K, V> Drop for Hub<K, V> {
    fn drop(&mut self) {
        if let Some(broadcast) = self.broadcast.get() {
            broadcast.close();
        }
    }
}
