//! The handle of a table.

use std::fmt;
use std::sync::{Arc, Weak};

use crate::engine::{Engine, Settings};
use crate::load::{Dispatcher, engine_and_dispatcher};
use crate::{Key, Value};

/// An in-memory table. The handle is cheap to clone, and all clones share the entries.
///
/// When the last handle drops, the table's tasks and loads end, its values are dropped with no
/// events, and its event streams end.
///
/// # User code
///
/// Update closures, predicates, filters, weighers, `pin_if`, `expiry_by`, `tags_by`, and the
/// `Hash`, `Eq` and `Clone` of keys and values may run under a lock. A call to the same table from
/// under its lock panics, with a message that names this rule. A panic in any of them leaves the
/// table consistent.
///
/// Keys and values are dropped after the lock, so their `Drop` may call the table.
///
/// The call that would deadlock two tables whose closures call each other panics too.
///
/// ```
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
/// use std::time::Duration;
/// let table = ebbcache::Table::builder().expiry(Duration::from_secs(60)).build();
/// table.set("tide".to_string(), 4).await;
/// assert_eq!(table.get("tide").await, Some(4));
///
/// tokio::time::sleep(Duration::from_secs(60)).await;
/// assert_eq!(table.get("tide").await, None);
/// # }
/// ```
pub struct Table<K, V> {
    pub(crate) engine: Arc<Engine<K, V>>,
    pub(crate) dispatcher: Dispatcher<K, V>,
}

impl<K: Key, V: Value> Table<K, V> {
    /// An unbounded table in which nothing expires unless a write says so.
    ///
    /// ```
    /// assert!(ebbcache::Table::<String, u32>::new().is_empty());
    /// ```
    pub fn new() -> Self {
        Self::with_settings(Settings::default())
    }

    pub(crate) fn with_settings(settings: Settings<K, V>) -> Self {
        let (engine, dispatcher) = engine_and_dispatcher(settings);
        Self { engine, dispatcher }
    }
}

impl<K, V> Table<K, V> {
    /// Its name, which is empty unless one was given.
    ///
    /// ```
    /// let table = ebbcache::Table::<u32, u32>::builder().name("tides").build();
    /// assert_eq!(table.name(), "tides");
    /// ```
    pub fn name(&self) -> &str {
        &self.engine.name
    }

    /// A handle that does not keep the table alive.
    ///
    /// ```
    /// let table = ebbcache::Table::<u32, u32>::new();
    /// let weak = table.downgrade();
    /// drop(table);
    /// assert!(weak.upgrade().is_none());
    /// ```
    pub fn downgrade(&self) -> WeakTable<K, V> {
        WeakTable { engine: Arc::downgrade(&self.engine), dispatcher: self.dispatcher.clone() }
    }

    pub(crate) fn debug_as(&self, kind: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.engine.counters.len();
        f.debug_struct(kind).field("name", &self.name()).field("len", &len).finish_non_exhaustive()
    }
}

impl<K: Key, V: Value> Default for Table<K, V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K, V> Clone for Table<K, V> {
    fn clone(&self) -> Self {
        Self { engine: self.engine.clone(), dispatcher: self.dispatcher.clone() }
    }
}

impl<K, V> AsRef<Self> for Table<K, V> {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl<K, V> fmt::Debug for Table<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.debug_as("Table", f)
    }
}

/// A handle that does not keep its [`Table`] alive, for use inside values and loaders.
///
/// ```
/// let table = ebbcache::Table::<u32, u32>::new();
/// let weak = table.downgrade();
/// assert!(weak.upgrade().is_some());
/// drop(table);
/// assert!(weak.upgrade().is_none());
/// ```
pub struct WeakTable<K, V> {
    engine: Weak<Engine<K, V>>,
    dispatcher: Dispatcher<K, V>,
}

impl<K, V> WeakTable<K, V> {
    /// The table, if it is still alive.
    ///
    /// ```
    /// let table = ebbcache::Table::<u32, u32>::new();
    /// let weak = table.downgrade();
    /// assert!(weak.upgrade().is_some());
    /// ```
    pub fn upgrade(&self) -> Option<Table<K, V>> {
        Some(Table { engine: self.engine.upgrade()?, dispatcher: self.dispatcher.clone() })
    }
}

impl<K, V> Clone for WeakTable<K, V> {
    fn clone(&self) -> Self {
        Self { engine: self.engine.clone(), dispatcher: self.dispatcher.clone() }
    }
}

impl<K, V> fmt::Debug for WeakTable<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WeakTable").finish_non_exhaustive()
    }
}
