//! What a subscriber hears.

use crate::Entry;

/// A change to a table.
///
/// One key's events arrive in the order in which the changes took effect, and each `Added` is
/// matched by exactly one `Deleted`, `Expired` or `Evicted`.
///
/// ```
/// # tokio_test::block_on(async {
/// use ebbcache::{Event, Table};
/// let table = Table::new();
/// let mut events = table.subscribe();
/// table.set("tide", 4).await;
/// let event = events.recv().await.unwrap();
/// assert!(matches!(event, Event::Added { .. }));
/// assert_eq!((event.key(), event.value()), (Some(&"tide"), Some(&4)));
/// # });
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event<K, V> {
    /// A key that had no live entry got one.
    #[non_exhaustive]
    Added {
        /// The key.
        key: K,
        /// The new entry.
        entry: Entry<V>,
    },
    /// A live value was set, updated or refreshed.
    #[non_exhaustive]
    Replaced {
        /// The key.
        key: K,
        /// The entry as it is now.
        entry: Entry<V>,
        /// The value before.
        old: V,
    },
    /// `delete`, `delete_if`, `retain`, `clear` or `invalidate_tag` removed a live entry.
    #[non_exhaustive]
    Deleted {
        /// The key.
        key: K,
        /// The entry that left.
        entry: Entry<V>,
    },
    /// An entry reached its deadline.
    #[non_exhaustive]
    Expired {
        /// The key.
        key: K,
        /// The entry that left.
        entry: Entry<V>,
    },
    /// An entry left to meet the table's budget.
    #[non_exhaustive]
    Evicted {
        /// The key.
        key: K,
        /// The entry that left.
        entry: Entry<V>,
    },
    /// This subscriber fell behind, and its oldest events were dropped.
    #[non_exhaustive]
    Lagged {
        /// How many.
        missed: u64,
    },
}

impl<K, V> Event<K, V> {
    /// The key, for all but `Lagged`.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// let mut events = table.subscribe();
    /// table.set("tide", 4).await;
    /// assert_eq!(events.recv().await.unwrap().key(), Some(&"tide"));
    /// # });
    /// ```
    pub fn key(&self) -> Option<&K> {
        self.parts().map(|(key, _)| key)
    }

    /// The value that arrived or left, for all but `Lagged`.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// let mut events = table.subscribe();
    /// table.set("tide", 4).await;
    /// assert_eq!(events.recv().await.unwrap().value(), Some(&4));
    /// # });
    /// ```
    pub fn value(&self) -> Option<&V> {
        self.parts().map(|(_, entry)| &entry.value)
    }

    /// The variant's name in lower case, for logs and feeds.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// let mut events = table.subscribe();
    /// table.set("tide", 4).await;
    /// assert_eq!(events.recv().await.unwrap().name(), "added");
    /// # });
    /// ```
    pub fn name(&self) -> &'static str {
        match self {
            Self::Added { .. } => "added",
            Self::Replaced { .. } => "replaced",
            Self::Deleted { .. } => "deleted",
            Self::Expired { .. } => "expired",
            Self::Evicted { .. } => "evicted",
            Self::Lagged { .. } => "lagged",
        }
    }

    fn parts(&self) -> Option<(&K, &Entry<V>)> {
        match self {
            Self::Added { key, entry }
            | Self::Replaced { key, entry, .. }
            | Self::Deleted { key, entry }
            | Self::Expired { key, entry }
            | Self::Evicted { key, entry } => Some((key, entry)),
            Self::Lagged { .. } => None,
        }
    }
}
