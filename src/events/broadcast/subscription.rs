//! A reader's end of the broadcast. It reads the batch in its hand without a lock.

use std::mem::replace;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::batch::Unread;
use super::sender::Broadcast;
use super::subscriber::{NextUp, Subscriber};
use crate::clock::{MILLISECOND, Tick, Timeline};
use crate::{Event, Key, Value};

/// A reader *chases* a writer on another thread if it takes that writer's events a few at a time,
/// as they come. That slows both, and keeps two cores busy. It counts as chasing once it has read
/// this many events without waiting, and comes back for more within `CHASE_PAUSE`.
const CHASE_EVENTS: usize = 16;
const CHASE_PAUSE: Tick = MILLISECOND / 10;

pub(in crate::events) struct Subscription<K, V> {
    broadcast: Arc<Broadcast<K, V>>,
    subscriber: Arc<Subscriber<K, V>>,
    hand: Option<(Unread<K, V>, Timeline)>,
    /// When it last looked for a batch.
    looked: Tick,
    read_since_waiting: usize,
    /// A pointer, since naming `leave` in `Drop` would put its bounds on `Events`.
    leave: fn(&mut Self),
}

impl<K: Key, V: Value> Subscription<K, V> {
    pub(in crate::events) fn new(broadcast: Arc<Broadcast<K, V>>) -> Self {
        let subscriber = broadcast.join();
        Self {
            broadcast,
            subscriber,
            hand: None,
            looked: 0,
            read_since_waiting: 0,
            leave: Self::leave,
        }
    }

    #[inline(always)]
    pub(in crate::events) fn poll(
        &mut self,
        cx: Option<&mut Context<'_>>,
    ) -> Poll<Option<Event<K, V>>> {
        let (hand, timeline) = match &mut self.hand {
            Some(hand) => hand,
            None => match std::task::ready!(self.poll_next_up(cx)) {
                Some(NextUp::Batch(batch)) => {
                    self.read_since_waiting = self.read_since_waiting.saturating_add(batch.len());
                    self.hand.insert((batch, self.broadcast.host.clock.timeline()))
                }
                Some(NextUp::Gap { missed }) => return Poll::Ready(Some(Event::Lagged { missed })),
                None => return Poll::Ready(None),
            },
        };
        let (event, timeline) = (hand.take(), *timeline);
        self.subscriber.note_read();
        if hand.len() == 0 {
            self.empty_hand();
        }
        match event {
            Some(event) => Poll::Ready(Some(event.unpack(&timeline))),
            None => Poll::Ready(Some(Event::Lagged { missed: 1 })),
        }
    }

    #[inline(never)]
    fn empty_hand(&mut self) {
        if let Some((hand, _)) = self.hand.take() {
            self.broadcast.host.discarding(|| hand.discard());
        }
    }

    #[inline(never)]
    fn poll_next_up(&mut self, cx: Option<&mut Context<'_>>) -> Poll<Option<NextUp<K, V>>> {
        let (broadcast, reader) = (&*self.broadcast, cx.as_ref().map(|cx| cx.waker()));
        let now = broadcast.host.clock.now();
        let is_hasty = now < replace(&mut self.looked, now) + CHASE_PAUSE
            && self.read_since_waiting >= CHASE_EVENTS;
        for is_awaited in [false, true] {
            // In this order: a closed table stages no more, and what is not staged has been sent.
            let (is_closed, occupancy) = (broadcast.is_closed(), broadcast.stripes.occupancy());
            let next_up = || broadcast.host.locked(|| self.subscriber.next_up(reader, now));
            let is_busy = reader.is_some() && !is_closed && occupancy.has_other_threads();
            let is_chasing = is_busy && is_hasty;
            // Another thread's batch may grow while there are others to read.
            let mut next = is_busy.then(next_up).flatten();
            if next.is_none() && !is_chasing {
                if occupancy.is_any() {
                    broadcast.send_staged();
                }
                next = next_up();
            }
            if next.is_some() || is_closed {
                return Poll::Ready(next);
            }
            if reader.is_none() {
                break;
            }
            if !is_awaited {
                broadcast.note_waiting();
            }
            if is_chasing && let Some(cx) = cx {
                // That writer's next write wakes the task, which moves it to the writer's thread.
                // If there is none, the yield brings it back for what is staged.
                _ = pin!(tokio::task::yield_now()).poll(cx);
                break;
            }
        }
        self.read_since_waiting = 0;
        Poll::Pending
    }

    fn leave(&mut self) {
        self.empty_hand();
        self.broadcast.host.discarding(|| self.broadcast.leave(&self.subscriber));
    }
}

impl<K, V> Drop for Subscription<K, V> {
    fn drop(&mut self) {
        (self.leave)(self);
    }
}
