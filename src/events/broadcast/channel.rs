//! The broadcast channel, and its subscribers.
//!
//! A full channel would overwrite its oldest batch, whoever has room for it. So the sender *checks*
//! its subscribers in time: it has each take delivery, and keep what its allowance admits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;
use tokio::sync::broadcast::Sender;

use super::batch::{EventBatch, Unread};
use super::subscriber::Subscriber;
use crate::clock::Tick;
use crate::events::Buffer;
use crate::events::backlogs::{Backlogs, Findings};
use crate::{Key, Value};

/// The batches that the channel holds.
const SLOTS: usize = 64;
/// Checks also come this often for each buffer of events, so that writers yield before it is full.
const CHECKS_PER_BUFFER: usize = 4;

pub(super) struct Channel<K, V> {
    sender: Sender<Arc<EventBatch<K, V>>>,
    buffer: Buffer,
    /// By their address, so that one of many leaves without a search.
    subscribers: BTreeMap<usize, Arc<Subscriber<K, V>>>,
    unchecked_batches: usize,
    unchecked_events: usize,
}

impl<K, V> Channel<K, V> {
    pub(super) fn take_wakers(&self, now: Tick) -> SmallVec<[Waker; 8]> {
        self.subscribers.values().filter_map(|subscriber| subscriber.take_waker(now)).collect()
    }
}

impl<K: Key, V: Value> Channel<K, V> {
    pub(super) fn new(buffer: Buffer) -> Self {
        Self {
            sender: Sender::new(SLOTS),
            buffer,
            subscribers: BTreeMap::new(),
            unchecked_batches: 0,
            unchecked_events: 0,
        }
    }

    pub(super) fn is_deserted(&self) -> bool {
        self.subscribers.is_empty()
    }

    pub(super) fn subscribe(&mut self, now: Tick) -> Arc<Subscriber<K, V>> {
        let subscriber = Arc::new(Subscriber::new(self.sender.subscribe(), self.buffer, now));
        self.subscribers.insert(Arc::as_ptr(&subscriber).addr(), subscriber.clone());
        subscriber
    }

    pub(super) fn unsubscribe(&mut self, subscriber: &Arc<Subscriber<K, V>>, now: Tick) {
        self.subscribers.remove(&Arc::as_ptr(subscriber).addr());
        subscriber.abandon(now);
    }

    /// It says whether that led to a check.
    pub(super) fn send(
        &mut self,
        batch: EventBatch<K, V>,
        now: Tick,
        backlogs: &Backlogs,
        findings: &mut Findings,
    ) -> bool {
        self.unchecked_batches += 1;
        self.unchecked_events += batch.events.len();
        #[cfg(test)]
        crate::sync::explore::wait_while(|| false);
        if let Err(unwanted) = self.sender.send(Arc::new(batch)) {
            Unread::Shared { batch: unwanted.0, next: 0 }.discard();
        }
        if self.unchecked_batches < SLOTS
            && self.unchecked_events < self.buffer.events / CHECKS_PER_BUFFER
        {
            return false;
        }
        (self.unchecked_batches, self.unchecked_events) = (0, 0);
        for subscriber in self.subscribers.values() {
            backlogs.note(subscriber, subscriber.check(now), now, findings);
        }
        true
    }
}
