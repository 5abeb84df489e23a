//! One subscriber's unread events.
//!
//! A filtered subscription or a watch has them all in its queue. One from `subscribe` reads the
//! broadcast channel, and its queue has only those that the channel would have overwritten. They
//! are older than all in the channel, so the queue is read first.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Poll, Waker};

use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::TryRecvError;

use super::allowance::Allowance;
use super::host::discard;
use super::parcel::Parcel;
use super::{Buffer, Burst, Event};
use crate::clock::Tick;
use crate::sync::{AtomicBool, Mutex};
use crate::{Key, Value};

/// A drained queue keeps room for this many events.
const KEPT_CAPACITY: usize = 64;

pub(super) struct Inbox<K, V> {
    state: Mutex<InboxState<K, V>>,
    /// Its reader may be waiting. While it is not, a send on the channel needs no lock here.
    is_awaited: AtomicBool,
}

struct InboxState<K, V> {
    channel: Option<Receiver<Parcel<K, V>>>,
    queue: VecDeque<Event<K, V>>,
    /// Events that were lost before all in the queue. A later gap is a `Lagged` in the queue.
    missed: u64,
    allowance: Allowance,
    /// It is among the table's `Backlogs`.
    has_backlog: bool,
    is_closed: bool,
    reader: Option<Waker>,
}

/// What the sender of an event learns of a subscriber.
#[derive(Clone, Copy)]
pub(super) struct Pressure {
    pub(super) is_crowded: bool,
    /// It has begun to hold more than its buffer.
    pub(super) has_new_backlog: bool,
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
    pub(super) fn new(channel: Option<Receiver<Parcel<K, V>>>, buffer: Buffer, now: Tick) -> Self {
        let state = InboxState {
            channel,
            queue: VecDeque::new(),
            missed: 0,
            allowance: Allowance::new(buffer, now),
            has_backlog: false,
            is_closed: false,
            reader: None,
        };
        Self { state: Mutex::new(state), is_awaited: AtomicBool::new(false) }
    }

    /// Adds an event to the queue.
    pub(super) fn push(&self, event: Event<K, V>, burst: Burst, now: Tick) -> Pressure {
        self.change(now, |state| {
            let unread = state.queue.len();
            state.allowance.note_arrival(unread, burst, now);
            state.enqueue(event, now);
            state.pressure(state.queue.len(), now)
        })
    }

    /// Counts an event that could not be filtered or copied for this reader.
    pub(super) fn miss(&self, now: Tick) {
        self.change(now, |state| state.note_gap(1, now));
    }

    /// Prepares for this many events on the channel, which may overwrite those that it has.
    pub(super) fn make_room(&self, coming: usize, burst: Burst, now: Tick) -> Pressure {
        self.change(now, |state| {
            let in_channel = state.channel.as_ref().map_or(0, Receiver::len);
            let (unread, buffer) = (state.queue.len() + in_channel, state.allowance.buffer());
            state.allowance.note_arrival(unread, burst, now);
            if !state.allowance.may_pass_its_buffer(now) {
                if in_channel >= buffer {
                    state.keep_newest(0);
                }
            } else if in_channel + coming > buffer {
                state.empty_channel(now);
            }
            state.pressure(unread, now)
        })
    }

    /// Tells the reader of events that have been sent on the channel.
    pub(super) fn announce(&self, burst: Burst, now: Tick) {
        if burst != Burst::NONE {
            // It may have caught up, and so lost its room, in the middle of them.
            self.change(now, |state| state.allowance.note_arrival(usize::MAX, burst, now));
        } else if self.is_awaited.load(SeqCst) {
            self.change(now, |_| {});
        }
    }

    /// Cuts a subscriber that has stopped down to its buffer. It says whether a backlog is left.
    pub(super) fn review(&self, now: Tick) -> bool {
        let mut state = self.state.lock();
        if state.allowance.has_stopped(now) {
            state.allowance.end_extra_room();
            state.empty_channel(now);
            let buffer = state.allowance.buffer();
            state.keep_newest(buffer);
        }
        state.has_backlog = state.queue.len() > state.allowance.buffer();
        state.has_backlog
    }

    /// Discards all that is unread, for a reader that has gone.
    pub(super) fn abandon(&self) {
        let mut state = self.state.lock();
        state.channel = None;
        state.is_closed = true;
        state.keep_newest(0);
    }

    /// Makes a change, and wakes the reader.
    fn change<R>(&self, now: Tick, change: impl FnOnce(&mut InboxState<K, V>) -> R) -> R {
        let mut state = self.state.lock();
        let reader = state.reader.take();
        if reader.is_some() {
            self.is_awaited.store(false, SeqCst);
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
        let mut event = state.next(now);
        if event.is_none() && !state.is_closed && reader.is_some() {
            // A sender looks at the flag after its send. So either it sees the flag, or the second
            // look here sees its event.
            self.is_awaited.store(true, SeqCst);
            event = state.next(now);
            state.reader = reader.filter(|_| event.is_none()).cloned();
            if event.is_some() {
                self.is_awaited.store(false, SeqCst);
            }
        }
        if event.is_some() || state.is_closed {
            return Poll::Ready(event);
        }
        state.allowance.end_extra_room();
        Poll::Pending
    }
}

impl<K: Key, V: Value> InboxState<K, V> {
    fn next(&mut self, now: Tick) -> Option<Event<K, V>> {
        if self.missed > 0 {
            // So that one `Lagged` also counts what the channel has lost.
            self.empty_channel(now);
            return Some(Event::Lagged { missed: std::mem::take(&mut self.missed) });
        }
        let Some(event) = self.queue.pop_front() else { return self.receive() };
        self.shrink();
        Some(event)
    }

    fn receive(&mut self) -> Option<Event<K, V>> {
        let channel = self.channel.as_mut()?;
        match catch_unwind(AssertUnwindSafe(|| channel.try_recv())) {
            Ok(Ok(parcel)) => parcel.open(),
            Ok(Err(TryRecvError::Lagged(missed))) => Some(Event::Lagged { missed }),
            Ok(Err(TryRecvError::Empty | TryRecvError::Closed)) => None,
            // The receiver has already moved past the event whose `Clone` panicked.
            Err(_) => Some(Event::Lagged { missed: 1 }),
        }
    }

    /// Moves the channel's unread events to the queue.
    fn empty_channel(&mut self, now: Tick) {
        // Senders may go on meanwhile. The channel holds a buffer of events, after one `Lagged`.
        for _ in 0..=self.allowance.buffer() {
            match self.receive() {
                Some(Event::Lagged { missed }) => self.note_gap(missed, now),
                Some(event) => self.enqueue(event, now),
                None => break,
            }
        }
    }

    fn enqueue(&mut self, event: Event<K, V>, now: Tick) {
        if self.is_closed && self.channel.is_none() {
            return discard(event);
        }
        if !self.allowance.admits(self.queue.len(), now) {
            self.keep_newest(self.queue.len().saturating_sub(1));
        }
        self.queue.push_back(event);
    }

    /// Counts events that were lost after all in the queue.
    fn note_gap(&mut self, lost: u64, now: Tick) {
        match self.queue.back_mut() {
            None => self.missed += lost,
            Some(Event::Lagged { missed }) => *missed += lost,
            Some(_) => self.enqueue(Event::Lagged { missed: lost }, now),
        }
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

    fn pressure(&mut self, unread: usize, now: Tick) -> Pressure {
        let has_new_backlog = !self.has_backlog && self.queue.len() > self.allowance.buffer();
        self.has_backlog |= has_new_backlog;
        Pressure { is_crowded: self.allowance.is_crowded(unread, now), has_new_backlog }
    }
}
