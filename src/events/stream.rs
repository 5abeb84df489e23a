//! A subscriber's end.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use futures::{Stream, StreamExt};
use tokio::task::coop;

use super::inbox::Inbox;
use super::{Event, Host};
use crate::{Key, Value};

/// A write that sends an event spends a whole unit of Tokio's budget. So in its turn a subscriber
/// reads as many events as this many writers send in theirs.
const EVENTS_PER_UNIT: u8 = 8;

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
    host: Host,
    inbox: Arc<Inbox<K, V>>,
    /// Events that it may read before it spends another unit.
    paid: u8,
    _subscription: Box<dyn Send + Sync>,
}

impl<K: Key, V: Value> Events<K, V> {
    /// Dropping `subscription` unsubscribes.
    pub(super) fn new(
        host: Host,
        inbox: Arc<Inbox<K, V>>,
        subscription: impl Send + Sync + 'static,
    ) -> Self {
        let parts = (subscription, host.clone(), inbox.clone());
        let leave = scopeguard::guard(parts, |(subscription, host, inbox)| {
            drop(subscription);
            host.discarding(|| inbox.abandon());
        });
        Self { host, inbox, paid: 0, _subscription: Box::new(leave) }
    }

    fn poll_inbox(&self, reader: Option<&Waker>) -> Poll<Option<Event<K, V>>> {
        self.host.locked(|| self.inbox.poll(reader, self.host.now()))
    }

    /// The next event, or `None` once the table is gone and all its events are read.
    ///
    /// Cancelling it loses no event.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// let mut events = table.subscribe();
    /// table.set("tide", 4).await;
    /// drop(table);
    /// assert_eq!(events.recv().await.unwrap().name(), "added");
    /// assert!(events.recv().await.is_none());
    /// # });
    /// ```
    pub async fn recv(&mut self) -> Option<Event<K, V>> {
        self.next().await
    }

    /// The next event, if one is waiting.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// let mut events = table.subscribe();
    /// table.set("tide", 4).await;
    /// assert!(events.try_recv().is_some() && events.try_recv().is_none());
    /// # });
    /// ```
    pub fn try_recv(&mut self) -> Option<Event<K, V>> {
        match self.poll_inbox(None) {
            Poll::Ready(event) => event,
            Poll::Pending => None,
        }
    }
}

impl<K: Key, V: Value> Stream for Events<K, V> {
    type Item = Event<K, V>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.paid == 0 {
            ready!(coop::poll_proceed(cx)).made_progress();
            self.paid = EVENTS_PER_UNIT;
        }
        let event = ready!(self.poll_inbox(Some(cx.waker())));
        self.paid -= 1;
        Poll::Ready(event)
    }
}

impl<K, V> fmt::Debug for Events<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}
