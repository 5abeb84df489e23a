//! The broadcast channel behind `subscribe`.
//!
//! A full channel overwrites its oldest event. So twice in each lap the sender *checks* its
//! subscribers. One that is about to lose events, and may pass its buffer, has them moved to its
//! own queue.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::broadcast::Sender;

use super::backlogs::{Backlogs, Flush};
use super::inbox::Inbox;
use super::parcel::Parcel;
use super::{Buffer, Burst, Event};
use crate::clock::Tick;
use crate::{Key, Value};

pub(super) struct Channel<K, V> {
    sender: Sender<Parcel<K, V>>,
    buffer: Buffer,
    /// By their address, so that one of many leaves without a search.
    subscribers: BTreeMap<usize, Arc<Inbox<K, V>>>,
    sends_to_check: usize,
    /// A subscriber was crowded at the last check.
    is_crowded: bool,
}

impl<K: Key, V: Value> Channel<K, V> {
    pub(super) fn new(buffer: Buffer) -> Self {
        let buffer = Buffer { events: buffer.events.next_power_of_two(), ..buffer };
        Self {
            sender: Sender::new(buffer.events),
            buffer,
            subscribers: BTreeMap::new(),
            sends_to_check: 0,
            is_crowded: false,
        }
    }

    pub(super) fn subscribe(&mut self, now: Tick) -> Arc<Inbox<K, V>> {
        let inbox = Arc::new(Inbox::new(Some(self.sender.subscribe()), self.buffer, now));
        self.subscribers.insert(Arc::as_ptr(&inbox).addr(), inbox.clone());
        inbox
    }

    pub(super) fn unsubscribe(&mut self, inbox: &Arc<Inbox<K, V>>) {
        self.subscribers.remove(&Arc::as_ptr(inbox).addr());
    }

    pub(super) fn send(
        &mut self,
        events: impl Iterator<Item = Event<K, V>>,
        backlogs: &Backlogs<K, V>,
        flush: &mut Flush,
    ) {
        if flush.burst != Burst::NONE {
            // A burst gives room to subscribers that had none at the last check.
            self.sends_to_check = 0;
        }
        for event in events {
            if self.sends_to_check == 0 {
                self.check(backlogs, flush);
            }
            self.sends_to_check -= 1;
            _ = self.sender.send(Parcel::new(event));
        }
        for inbox in self.subscribers.values() {
            inbox.announce(flush.burst, flush.now);
        }
        flush.is_crowded |= self.is_crowded && flush.burst == Burst::NONE;
    }

    #[cold]
    fn check(&mut self, backlogs: &Backlogs<K, V>, flush: &mut Flush) {
        self.sends_to_check = self.buffer.events.div_ceil(2);
        self.is_crowded = false;
        for inbox in self.subscribers.values() {
            let pressure = inbox.make_room(self.sends_to_check, flush.burst, flush.now);
            self.is_crowded |= pressure.is_crowded;
            backlogs.note(inbox, pressure, flush);
        }
    }
}

impl<K, V> Drop for Channel<K, V> {
    fn drop(&mut self) {
        self.subscribers.values().for_each(|inbox| inbox.close());
    }
}
