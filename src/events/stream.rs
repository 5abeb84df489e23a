//! A subscriber's end.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use futures::{FutureExt, Stream, StreamExt};
use tokio::sync::broadcast::{Receiver, error::RecvError};
use tokio::task::coop;
use tokio_util::sync::ReusableBoxFuture;

use super::Event;
use super::inbox::Inbox;
use crate::{Key, Value};

type Received<K, V> = (Option<Event<K, V>>, Receiver<Event<K, V>>);
type Leave = Box<dyn FnOnce() + Send + Sync>;

pub(super) enum Source<K, V> {
    /// A broadcast receiver cannot be polled, so it lives inside its own `recv`.
    Broadcast(ReusableBoxFuture<'static, Received<K, V>>),
    Inbox(Arc<Inbox<K, V>>),
}

impl<K: Key, V: Value> Source<K, V> {
    pub(super) fn broadcast(receiver: Receiver<Event<K, V>>) -> Self {
        Self::Broadcast(ReusableBoxFuture::new(receive(receiver)))
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Event<K, V>>> {
        match self {
            Self::Inbox(queue) => queue.poll(cx),
            Self::Broadcast(next) => {
                let (event, receiver) = ready!(next.poll(cx));
                next.set(receive(receiver));
                Poll::Ready(event)
            }
        }
    }
}

async fn receive<K: Clone, V: Clone>(mut receiver: Receiver<Event<K, V>>) -> Received<K, V> {
    // Unconstrained, or `try_recv` would miss events once the task's budget is spent.
    let next = coop::unconstrained(receiver.recv());
    let event = match std::panic::AssertUnwindSafe(next).catch_unwind().await {
        Ok(Ok(event)) => Some(event),
        Ok(Err(RecvError::Lagged(missed))) => Some(Event::Lagged { missed }),
        Ok(Err(RecvError::Closed)) => None,
        // The receiver has already moved past the event whose `Clone` panicked.
        Err(_) => Some(Event::Lagged { missed: 1 }),
    };
    (event, receiver)
}

/// A subscription to a table's events, and a [`Stream`] of them. Drop it to unsubscribe.
///
/// It does not keep the table alive.
///
/// ```
/// # tokio_test::block_on(async {
/// let table = ebbcache::Table::new();
/// let mut events = table.subscribe();
/// assert!(events.try_recv().is_none());
/// table.set("tide", 4).await;
/// drop(table);
/// assert_eq!(events.recv().await.unwrap().value(), Some(&4));
/// assert!(events.recv().await.is_none());
/// # });
/// ```
pub struct Events<K, V> {
    source: Source<K, V>,
    leave: Option<Leave>,
}

impl<K: Key, V: Value> Events<K, V> {
    pub(super) fn new(source: Source<K, V>, leave: Leave) -> Self {
        Self { source, leave: Some(leave) }
    }

    /// The next event, or `None` once the table is gone and all its events are read.
    ///
    /// Cancelling it loses no event. [`Events`] has an example.
    pub async fn recv(&mut self) -> Option<Event<K, V>> {
        self.next().await
    }

    /// The next event, if one is waiting. [`Events`] has an example.
    pub fn try_recv(&mut self) -> Option<Event<K, V>> {
        match self.source.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(event) => event,
            Poll::Pending => None,
        }
    }
}

impl<K: Key, V: Value> Stream for Events<K, V> {
    type Item = Event<K, V>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let budget = ready!(coop::poll_proceed(cx));
        let event = ready!(self.source.poll(cx));
        budget.made_progress();
        Poll::Ready(event)
    }
}

impl<K, V> Drop for Events<K, V> {
    fn drop(&mut self) {
        if let Some(leave) = self.leave.take() {
            leave();
        }
    }
}

impl<K, V> fmt::Debug for Events<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}
