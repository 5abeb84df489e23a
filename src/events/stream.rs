//! A subscriber's end.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::{FutureExt, Stream, StreamExt};
use tokio::task::coop;

use super::Event;
use crate::{Key, Value};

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
    stream: Pin<Box<dyn Stream<Item = Event<K, V>> + Send + Sync>>,
    _subscription: Box<dyn Send + Sync>,
}

impl<K: Key, V: Value> Events<K, V> {
    /// Dropping `subscription` unsubscribes.
    pub(super) fn new(
        stream: impl Stream<Item = Event<K, V>> + Send + Sync + 'static,
        subscription: impl Send + Sync + 'static,
    ) -> Self {
        Self { stream: Box::pin(stream.fuse()), _subscription: Box::new(subscription) }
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
        self.stream.next().now_or_never().flatten()
    }
}

impl<K: Key, V: Value> Stream for Events<K, V> {
    type Item = Event<K, V>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let budget = ready!(coop::poll_proceed(cx));
        let event = ready!(self.stream.poll_next_unpin(cx));
        budget.made_progress();
        Poll::Ready(event)
    }
}

impl<K, V> fmt::Debug for Events<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}
