//! Writes to the whole table. They go shard by shard, and yield as they go.

use super::Table;
use crate::pace::run_in_slices;
use crate::{Key, Value};

impl<K: Key, V: Value> Table<K, V> {
    /// Deletes the entries that `keep` says no to, and revokes every running load.
    ///
    /// An entry that is written after `keep` saw it stays. `keep` holds up no read or write, and
    /// may call the table's looks. Two calls of `retain` take turns at each part of the table, and
    /// block meanwhile. Cancelling it leaves the entries that it has not reached.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// table.set("low", 1).await;
    /// table.set("high", 9).await;
    /// table.retain(|_, height| *height > 5).await;
    /// assert!(table.contains("high") && !table.contains("low"));
    /// # });
    /// ```
    #[doc(alias = "invalidate_entries_if")]
    pub async fn retain(&self, keep: impl FnMut(&K, &V) -> bool) {
        run_in_slices(self.engine.retain(keep)).await;
    }

    /// Deletes every entry, and revokes every running load.
    ///
    /// A table of more than 4,096 entries is cleared over several polls, and cancelling it then
    /// leaves the entries that it has not reached.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// table.set("tide", 4).await;
    /// table.clear().await;
    /// assert!(table.is_empty());
    /// # });
    /// ```
    #[doc(alias = "invalidate_all")]
    pub async fn clear(&self) {
        run_in_slices(self.engine.clear()).await;
        tracing::debug!(table = self.name(), "cleared");
    }

    /// Deletes every entry and stale value that has this tag from
    /// [`tags_by`](crate::Builder::tags_by), and forgets all remembered misses.
    ///
    /// A load that is running is not kept if its value turns out to have the tag, and reads that
    /// start after this call do not get that value. Cancelling it once it has begun finishes the
    /// work at once, without yielding.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let ports = ebbcache::Table::builder().tags_by(|_, country: &&str| [*country]).build();
    /// ports.set("dover", "uk").await;
    /// ports.set("calais", "fr").await;
    /// ports.invalidate_tag("uk").await;
    /// assert!(ports.contains("calais") && !ports.contains("dover"));
    /// # });
    /// ```
    pub async fn invalidate_tag(&self, tag: &str) {
        run_in_slices(self.engine.invalidate_own_tag(tag)).await;
    }

    /// Sets the budget, in entries or, with a weigher, in weight, and evicts until it is met. It
    /// also bounds a table that was built without one.
    ///
    /// Cancelling it once it has begun finishes the work at once, without yielding.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// for n in 0..100 {
    ///     table.set(n, n).await;
    /// }
    /// table.resize(10).await;
    /// assert_eq!(table.len(), 10);
    /// # });
    /// ```
    pub async fn resize(&self, max: u64) {
        run_in_slices(self.engine.resize(max)).await;
        tracing::debug!(table = self.name(), max, "resized");
    }
}
