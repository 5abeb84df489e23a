//! Short names for the bounds that keys and values must meet.

use std::hash::Hash;

/// What a key must be. Every type that meets the bounds has it.
///
/// ```
/// use ebbcache::{Key, Table, Value};
/// fn is_large<K: Key, V: Value>(table: &Table<K, V>) -> bool {
///     table.len() > 1_000
/// }
/// assert!(!is_large(&Table::<String, u32>::new()));
/// ```
pub trait Key: Hash + Eq + Clone + Send + Sync + 'static {}

impl<K: Hash + Eq + Clone + Send + Sync + 'static> Key for K {}

/// What a value must be. Every type that meets the bounds has it.
///
/// A read clones the value, so put a large one in an `Arc`.
pub trait Value: Clone + Send + Sync + 'static {}

impl<V: Clone + Send + Sync + 'static> Value for V {}
