//! The table's end of a subscription: the batches that it has not begun to read.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use tokio::sync::broadcast::Receiver;

use super::batch::{EventBatch, Unread};
use crate::clock::Tick;
use crate::events::Buffer;
use crate::events::allowance::{Allowance, Pressure};
use crate::events::backlogs::Backlogged;
use crate::sync::{Mutex, MutexGuard};
use crate::{Key, Value};

/// A drained queue keeps room for this many batches.
const KEPT_CAPACITY: usize = 16;

pub(super) struct Subscriber<K, V> {
    state: Mutex<SubscriberState<K, V>>,
    /// Its reader has read from the batch in its hand, which takes no lock and no clock.
    has_read: AtomicBool,
}

struct SubscriberState<K, V> {
    /// `None` once its reader has gone.
    receiver: Option<Receiver<Arc<EventBatch<K, V>>>>,
    /// They are older than all in the channel.
    batches: VecDeque<Unread<K, V>>,
    /// The events in `batches`.
    unread: usize,
    /// Events that were lost before those.
    missed: u64,
    allowance: Allowance,
    reader: Option<Waker>,
}

pub(super) enum NextUp<K, V> {
    Gap { missed: u64 },
    Batch(Unread<K, V>),
}

impl<K, V> Subscriber<K, V> {
    /// The waker of a reader that waits.
    pub(super) fn take_waker(&self, now: Tick) -> Option<Waker> {
        let mut state = self.state.lock();
        state.reader.take().inspect(|_| state.allowance.note_woken(now))
    }
}

impl<K: Key, V: Value> Subscriber<K, V> {
    pub(super) fn new(
        receiver: Receiver<Arc<EventBatch<K, V>>>,
        buffer: Buffer,
        now: Tick,
    ) -> Self {
        let state = SubscriberState {
            receiver: Some(receiver),
            batches: VecDeque::new(),
            unread: 0,
            missed: 0,
            allowance: Allowance::new(buffer, now),
            reader: None,
        };
        Self { state: Mutex::new(state), has_read: false.into() }
    }

    #[inline]
    pub(super) fn note_read(&self) {
        self.has_read.store(true, Relaxed);
    }

    /// Takes delivery of all that the channel has for it, and loses what it has no room for.
    fn receive(&self, now: Tick) -> MutexGuard<'_, SubscriberState<K, V>> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        if self.has_read.swap(false, Relaxed) {
            state.allowance.note_read(now);
        }
        // The channel overwrites nothing, since its sender calls this in time.
        while let Some(Ok(batch)) = state.receiver.as_mut().map(Receiver::try_recv) {
            state.allowance.note_arrival(state.unread, batch.burst, batch.written());
            state.unread += batch.events.len();
            let kept = state.allowance.admit(state.unread, batch.written());
            state.batches.push_back(Unread::Shared { batch, next: 0 });
            state.keep_newest(kept);
        }
        guard
    }

    /// Empties its part of the channel, for the sender.
    pub(super) fn check(&self, now: Tick) -> Pressure {
        let state = &mut *self.receive(now);
        state.allowance.pressure(state.unread, now)
    }

    /// If there is nothing, `reader` is kept for `take_waker`.
    pub(super) fn next_up(&self, reader: Option<&Waker>, now: Tick) -> Option<NextUp<K, V>> {
        let mut state = self.receive(now);
        state.allowance.note_read(now);
        let next = state.next_up();
        if next.is_none() {
            state.allowance.end_extra_room();
        }
        if reader.is_some() {
            state.reader = reader.filter(|_| next.is_none()).cloned();
        }
        next
    }

    /// Discards all that is unread, for a reader that has gone. Nothing is sent meanwhile, so the
    /// channel, which would drop values under its own locks, has nothing left to drop.
    pub(super) fn abandon(&self, now: Tick) {
        let mut state = self.receive(now);
        state.receiver = None;
        state.keep_newest(0);
    }
}

impl<K: Key, V: Value> Backlogged for Subscriber<K, V> {
    fn review(&self, now: Tick) -> bool {
        let state = &mut *self.receive(now);
        let (kept, has_backlog) = state.allowance.review(state.unread, now);
        state.keep_newest(kept);
        has_backlog
    }
}

impl<K: Key, V: Value> SubscriberState<K, V> {
    fn next_up(&mut self) -> Option<NextUp<K, V>> {
        if self.missed > 0 {
            return Some(NextUp::Gap { missed: std::mem::take(&mut self.missed) });
        }
        let mut batch = self.batches.pop_front()?;
        self.unread -= batch.len();
        self.shrink();
        // It is the reader's own if the other subscribers are done with it.
        batch.skip(0);
        Some(NextUp::Batch(batch))
    }

    fn keep_newest(&mut self, kept: usize) {
        while self.unread > kept
            && let Some(mut oldest) = self.batches.pop_front()
        {
            let lost = oldest.len().min(self.unread - kept);
            self.unread -= lost;
            self.missed += lost as u64;
            if lost == oldest.len() {
                oldest.discard();
            } else {
                oldest.skip(lost);
                self.batches.push_front(oldest);
            }
            self.shrink();
        }
    }

    fn shrink(&mut self) {
        let wanted = KEPT_CAPACITY.max(self.batches.len() * 2);
        if self.batches.capacity() > wanted * 4 {
            self.batches.shrink_to(wanted);
        }
    }
}
