//! A subscriber's end.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::Stream;
use tokio::task::coop;

use super::broadcast::Subscription;
use super::inbox::Inbox;
use super::{Event, Host};
use crate::{Key, Value};

/// A write that sends an event spends at least a quarter of a unit of Tokio's budget. So in its
/// turn a subscriber reads as many events as four writers send in theirs, or more.
const EVENTS_PER_UNIT: u8 = 16;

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
///
/// `expire` sends nothing for a new deadline.
///
/// # Falling behind
///
/// A subscriber that keeps reading gets room past its buffer, for what it cannot help:
///
/// - **The table's bulk work:** expiry, `clear`, `retain`, `retain_keys`, `resize`,
///   `invalidate_tag`, and a write that evicts many entries. Until it has caught up, it may be
///   behind by as many more events as the table had entries. So it hears them all at its own pace,
///   unless later events pile up faster than it reads.
/// - **Waiting for the processor.** If it awaits its events and was keeping up 100 ms ago, it may
///   be up to 65,536 more behind, and writers yield to it. A buffer that you have chosen gets none
///   of this room.
///
/// A subscriber has stopped if it leaves its events unread for a second, or has not begun to read
/// by then. The table's expirer then cuts it down to its buffer. With no expirer, a write does that
/// after 5 s.
///
/// Unread events hold clones of their keys and values. A subscriber that has stopped keeps up to
/// its buffer of them alive. For `subscribe` that may be twice its buffer, and up to 255 more wait
/// for each thread that writes.
pub struct Events<K, V> {
    /// Dropping it unsubscribes. It goes first, so that no more events are built for this reader.
    _registration: Box<dyn Send + Sync>,
    supply: EventSupply<K, V>,
    /// Events that it may read before it spends another unit.
    paid: u8,
}

enum EventSupply<K, V> {
    Broadcast(Box<Subscription<K, V>>),
    Inbox(Arc<Host>, Arc<Inbox<K, V>>),
}

impl<K: Key, V: Value> Events<K, V> {
    pub(super) fn of_broadcast(
        subscription: Subscription<K, V>,
        registration: impl Send + Sync + 'static,
    ) -> Self {
        let supply = EventSupply::Broadcast(Box::new(subscription));
        Self { _registration: Box::new(registration), supply, paid: 0 }
    }

    pub(super) fn of_inbox(
        host: Arc<Host>,
        inbox: Arc<Inbox<K, V>>,
        registration: impl Send + Sync + 'static,
    ) -> Self {
        Self {
            _registration: Box::new(registration),
            supply: EventSupply::Inbox(host, inbox),
            paid: 0,
        }
    }

    /// With no `cx`, nothing is woken for the next event.
    #[inline(always)]
    fn poll_supply(&mut self, cx: Option<&mut Context<'_>>) -> Poll<Option<Event<K, V>>> {
        match &mut self.supply {
            EventSupply::Broadcast(subscription) => subscription.poll(cx),
            EventSupply::Inbox(host, inbox) => {
                let reader = cx.map(|cx| cx.waker());
                host.locked(|| inbox.poll(reader, host.clock.coarse_now().tick))
            }
        }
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
    #[inline]
    pub async fn recv(&mut self) -> Option<Event<K, V>> {
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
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
        match self.poll_supply(None) {
            Poll::Ready(event) => event,
            Poll::Pending => None,
        }
    }
}

impl<K: Key, V: Value> Stream for Events<K, V> {
    type Item = Event<K, V>;

    #[inline(always)]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.paid == 0 {
            ready!(coop::poll_proceed(cx)).made_progress();
            self.paid = EVENTS_PER_UNIT;
        }
        self.paid -= 1;
        self.poll_supply(Some(cx))
    }
}

impl<K, V> fmt::Debug for Events<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}
