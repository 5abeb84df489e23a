//! The unread events of a filtered subscription or a watch.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use super::allowance::{Allowance, Pressure};
use super::backlogs::Backlogged;
use super::host::discard;
use super::{Buffer, Burst, Event};
use crate::clock::Tick;
use crate::sync::Mutex;
use crate::{Key, Value};

/// A drained queue keeps room for this many events.
const KEPT_CAPACITY: usize = 64;

pub(super) struct Inbox<K, V> {
    state: Mutex<InboxState<K, V>>,
}

struct InboxState<K, V> {
    queue: VecDeque<Event<K, V>>,
    /// Events that were lost before all in the queue. A later gap is a `Lagged` in the queue.
    missed: u64,
    allowance: Allowance,
    is_closed: bool,
    reader: Option<Waker>,
}

impl<K, V> Inbox<K, V> {
    pub(super) fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        let reader = state.reader.take();
        drop(state);
        if let Some(reader) = reader {
            reader.wake();
        }
    }
}

impl<K: Key, V: Value> Inbox<K, V> {
    pub(super) fn new(buffer: Buffer, now: Tick) -> Self {
        let state = InboxState {
            queue: VecDeque::new(),
            missed: 0,
            allowance: Allowance::new(buffer, now),
            is_closed: false,
            reader: None,
        };
        Self { state: Mutex::new(state) }
    }

    /// Adds an event to the queue.
    pub(super) fn push(&self, event: Event<K, V>, burst: Burst, now: Tick) -> Pressure {
        self.change(now, |state| {
            state.allowance.note_arrival(state.queue.len(), burst, now);
            state.enqueue(event, now);
            state.allowance.pressure(state.queue.len(), now)
        })
    }

    /// Counts an event that could not be filtered or copied for this reader.
    pub(super) fn miss(&self, now: Tick) {
        self.change(now, |state| match state.queue.back_mut() {
            None => state.missed += 1,
            Some(Event::Lagged { missed }) => *missed += 1,
            Some(_) => state.enqueue(Event::Lagged { missed: 1 }, now),
        });
    }

    /// Discards all that is unread, for a reader that has gone.
    pub(super) fn abandon(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        state.keep_newest(0);
    }

    /// Makes a change, and wakes the reader.
    fn change<R>(&self, now: Tick, change: impl FnOnce(&mut InboxState<K, V>) -> R) -> R {
        let mut state = self.state.lock();
        let reader = state.reader.take();
        if reader.is_some() {
            state.allowance.note_woken(now);
        }
        let result = change(&mut state);
        drop(state);
        if let Some(reader) = reader {
            reader.wake();
        }
        result
    }

    /// The next event. If there is none yet, `reader` is woken for it.
    pub(super) fn poll(&self, reader: Option<&Waker>, now: Tick) -> Poll<Option<Event<K, V>>> {
        let mut state = self.state.lock();
        state.allowance.note_read(now);
        let event = state.next();
        if event.is_some() || state.is_closed {
            return Poll::Ready(event);
        }
        if reader.is_some() {
            state.reader = reader.cloned();
        }
        state.allowance.end_extra_room();
        Poll::Pending
    }
}

impl<K: Key, V: Value> Backlogged for Inbox<K, V> {
    fn review(&self, now: Tick) -> bool {
        let state = &mut *self.state.lock();
        let (kept, has_backlog) = state.allowance.review(state.queue.len(), now);
        state.keep_newest(kept);
        has_backlog
    }
}

impl<K: Key, V: Value> InboxState<K, V> {
    fn next(&mut self) -> Option<Event<K, V>> {
        if self.missed > 0 {
            return Some(Event::Lagged { missed: std::mem::take(&mut self.missed) });
        }
        let event = self.queue.pop_front()?;
        self.shrink();
        Some(event)
    }

    fn enqueue(&mut self, event: Event<K, V>, now: Tick) {
        if self.is_closed {
            return discard(event);
        }
        let kept = self.allowance.admit(self.queue.len() + 1, now);
        if kept <= self.queue.len() {
            self.keep_newest(kept - 1);
        }
        self.queue.push_back(event);
    }

    fn keep_newest(&mut self, kept: usize) {
        for lost in self.queue.drain(..self.queue.len().saturating_sub(kept)) {
            self.missed += if let Event::Lagged { missed } = lost { missed } else { 1 };
            discard(lost);
        }
        self.shrink();
    }

    fn shrink(&mut self) {
        let wanted = KEPT_CAPACITY.max(self.queue.len() * 2);
        if self.queue.capacity() > wanted * 4 || self.queue.is_empty() {
            self.queue.shrink_to(wanted);
        }
    }
}
