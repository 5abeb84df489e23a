//! The queue of a filtered subscription or a watch.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use super::Event;
use crate::sync::Mutex;

/// A drained inbox keeps room for this many events.
const KEPT_CAPACITY: usize = 64;

pub(super) struct Inbox<K, V>(Mutex<State<K, V>>);

struct State<K, V> {
    limit: usize,
    events: VecDeque<Event<K, V>>,
    missed: u64,
    closed: bool,
    reader: Option<Waker>,
}

impl<K, V> Inbox<K, V> {
    pub(super) fn new(limit: usize) -> Self {
        let (events, missed, closed, reader) = Default::default();
        Self(Mutex::new(State { limit: limit.max(1), events, missed, closed, reader }))
    }

    pub(super) fn push(&self, event: Event<K, V>) {
        // The oldest event is handed out, so that it is dropped after the lock.
        self.change(|state| {
            let oldest = (state.events.len() == state.limit).then(|| state.events.pop_front());
            state.missed += u64::from(oldest.is_some());
            state.events.push_back(event);
            oldest
        });
    }

    /// Counts an event that could not be copied for this reader.
    pub(super) fn miss(&self) {
        self.change(|state| state.missed += 1);
    }

    pub(super) fn close(&self) {
        self.change(|state| state.closed = true);
    }

    fn change<R>(&self, change: impl FnOnce(&mut State<K, V>) -> R) -> R {
        let mut state = self.0.lock();
        let (result, reader) = (change(&mut state), state.reader.take());
        drop(state);
        reader.into_iter().for_each(Waker::wake);
        result
    }

    pub(super) fn poll(&self, cx: &mut Context<'_>) -> Poll<Option<Event<K, V>>> {
        let mut state = self.0.lock();
        if state.missed > 0 {
            return Poll::Ready(Some(Event::Lagged { missed: std::mem::take(&mut state.missed) }));
        }
        let event = state.events.pop_front();
        if state.events.is_empty() {
            state.events.shrink_to(KEPT_CAPACITY);
        }
        if event.is_some() || state.closed {
            return Poll::Ready(event);
        }
        state.reader = Some(cx.waker().clone());
        Poll::Pending
    }
}
