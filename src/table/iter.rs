//! Looks at every entry.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use super::Table;
use crate::hash::KeyHash;
use crate::sync::Held;
use crate::{Entry, Key, Value};

impl<K: Key, V: Value> Table<K, V> {
    /// Every live entry, in no order.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// table.set("tide", 4).await;
    /// let pairs = Vec::from_iter(table.iter().map(|(key, entry)| (key, entry.value)));
    /// assert_eq!(pairs, [("tide", 4)]);
    /// # });
    /// ```
    pub fn iter(&self) -> Iter<K, V> {
        let shards = self.engine.shard_numbers();
        Iter { table: self.clone(), shards, hashes: Vec::new(), keys: Vec::new() }
    }

    /// The `n` live entries with the most hits, most first. It needs
    /// [`track_access`](crate::Builder::track_access), which is on by default.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// table.set("cold", 1).await;
    /// table.set("hot", 2).await;
    /// table.get("hot").await;
    /// assert_eq!(table.most_accessed(1)[0].0, "hot");
    /// # });
    /// ```
    pub fn most_accessed(&self, n: usize) -> Vec<(K, Entry<V>)> {
        let (clock, mut best) = (&self.engine.clock, BTreeMap::new());
        // These are dropped once no shard is locked, since a value's `Drop` may look at the table.
        let mut displaced = Vec::new();
        let _held = Held::new(self.engine.locks);
        // The number keeps entries with equal hits apart.
        for (number, item) in self.engine.map.iter().enumerate() {
            let (meta, rank) = (&item.meta, (Reverse(item.meta.hits()), number));
            if (best.len() < n || best.last_key_value().is_some_and(|(last, _)| rank < *last))
                && meta.is_live(clock.now_against(meta.deadline()))
                && self.engine.vouches_for(self.engine.shard_of(item.hash), clock.now())
            {
                best.insert(
                    rank,
                    (item.key().clone(), meta.describe(item.value.clone(), &clock.timeline())),
                );
            }
            if best.len() > n {
                displaced.push(best.pop_last());
            }
        }
        best.into_values().collect()
    }
}

/// An iterator over a table's live entries, which keeps the table alive.
///
/// It holds no lock between items, so the loop may use the table and await. It yields once each
/// entry that is there throughout, as it is at that moment.
///
/// ```
/// # tokio_test::block_on(async {
/// let table = ebbcache::Table::new();
/// table.set("tide", 4).await;
/// for (key, entry) in table.iter() {
///     assert_eq!(table.delete(key).await, Some(entry.value));
/// }
/// assert!(table.is_empty());
/// # });
/// ```
pub struct Iter<K, V> {
    table: Table<K, V>,
    /// What is still to come: shards, the hashes of the shard at hand, and the keys of one hash.
    shards: Range<usize>,
    hashes: Vec<KeyHash>,
    keys: Vec<K>,
}

impl<K: Key, V: Value> Iterator for Iter<K, V> {
    type Item = (K, Entry<V>);

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            while let Some(key) = self.keys.pop() {
                if let Some(entry) = self.table.peek(&key) {
                    return Some((key, entry));
                }
            }
            match self.hashes.pop() {
                Some(hash) => self.table.engine.keys_with(hash, &mut self.keys),
                None => self.hashes = self.table.engine.hashes_in(self.shards.next()?),
            }
        }
    }
}

impl<K, V> fmt::Debug for Iter<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.table.debug_as("Iter", f)
    }
}
