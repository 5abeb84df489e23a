//! The three ways to listen to a table.

use std::borrow::Borrow;
use std::hash::Hash;

use super::Table;
use crate::events::Buffer;
use crate::{Event, Events, Key, Value};

impl<K: Key, V: Value> Table<K, V> {
    /// Every event from now on. No write waits for a subscriber to read. One that keeps reading
    /// hears all of the table's bulk work, such as a `clear` or a million entries that expire
    /// together. One that falls too far behind otherwise gets [`Event::Lagged`] and carries on: see
    /// [`event_buffer`](crate::Builder::event_buffer).
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// let mut events = table.subscribe();
    /// table.set("tide", 4).await;
    /// table.delete("tide").await;
    /// assert_eq!(events.recv().await.unwrap().name(), "added");
    /// assert_eq!(events.recv().await.unwrap().name(), "deleted");
    /// # });
    /// ```
    pub fn subscribe(&self) -> Events<K, V> {
        self.engine.events.subscribe()
    }

    /// The events that pass `keep`, in a queue of their own that grows on demand up to `buffer`
    /// (at least 1), and past that for bulk work. With `usize::MAX` it misses nothing.
    ///
    /// `keep` runs on the writing thread and must not call the table. If it panics, the event is
    /// counted in an [`Event::Lagged`].
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// use ebbcache::{Event, Table};
    /// let table = Table::new();
    /// let mut deleted = table.subscribe_filtered(usize::MAX, |e| matches!(e, Event::Deleted { .. }));
    /// table.set("tide", 4).await;
    /// assert!(deleted.try_recv().is_none());
    /// table.delete("tide").await;
    /// assert_eq!(deleted.try_recv().unwrap().value(), Some(&4));
    /// # });
    /// ```
    #[doc(alias = "eviction_listener")]
    pub fn subscribe_filtered(
        &self,
        buffer: usize,
        keep: impl Fn(&Event<K, V>) -> bool + Send + Sync + 'static,
    ) -> Events<K, V> {
        let buffer = Buffer::of(Some(buffer));
        self.engine.events.listen(None, buffer, Box::new(keep), || self.engine.flush_events())
    }

    /// The events of one key, present or not yet. It lags past
    /// [`event_buffer`](crate::Builder::event_buffer).
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::<String, u32>::new();
    /// let mut tide = table.watch("tide");
    /// table.set("wind".into(), 9).await;
    /// table.set("tide".into(), 4).await;
    /// assert_eq!(tide.recv().await.unwrap().value(), Some(&4));
    /// # });
    /// ```
    pub fn watch<Q>(&self, key: &Q) -> Events<K, V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let (hub, hash, key) = (&self.engine.events, self.engine.hash(key), key.to_owned().into());
        let outbox = self.engine.outbox_of(hash);
        let keep = Box::new(move |event: &Event<K, V>| event.key() == Some(&key));
        hub.listen(Some(hash), hub.buffer, keep, || hub.flush(outbox))
    }
}
