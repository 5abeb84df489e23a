//! Writes to the whole table. They go shard by shard, and yield as they go. One that is cancelled
//! finishes as it is dropped.

use super::Table;
use crate::pace::run_in_slices;
use crate::{Key, Value};

impl<K: Key, V: Value> Table<K, V> {
    /// Deletes the entries that `keep` says no to. No load that overlaps the call is kept, so
    /// [`retain_keys`](Self::retain_keys) is better if the key is enough.
    ///
    /// An entry that is set anew after `keep` saw it stays, and one that is updated is shown again.
    /// `keep` holds up no read or write, and may make any call on the table but `retain`. Two calls
    /// of `retain` take turns at each part of the table, and block meanwhile. Cancelling it once it
    /// has begun finishes the work at once, without yielding.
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

    /// A [`retain`](Self::retain) that needs no value. It revokes the loads, and forgets the stale
    /// values and remembered misses, of only the keys that `keep` says no to.
    ///
    /// `keep` also sees keys that are only loading, and may see a key again if it is loaded
    /// meanwhile. It holds up no other call, and may make any. Cancelling it once it has begun
    /// finishes the work at once, without yielding.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let pages = ebbcache::Table::<String, u32>::new();
    /// pages.set("/ports/dover".into(), 1).await;
    /// let loading = pages.get_or_claim("/tides").await.unwrap_err();
    /// pages.retain_keys(|path| !path.starts_with("/ports/")).await;
    /// loading.fill(2).await;
    /// assert!(pages.contains("/tides") && !pages.contains("/ports/dover"));
    /// # });
    /// ```
    pub async fn retain_keys(&self, keep: impl FnMut(&K) -> bool) {
        run_in_slices(self.engine.retain_keys(keep)).await;
    }

    /// Deletes every entry. No load that overlaps the call is kept.
    ///
    /// Cancelling it once it has begun finishes the work at once, without yielding.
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
    /// A load or a write that overlaps the call is not kept if its value has the tag, and reads
    /// that start after the call do not get that value. Cancelling it once it has begun finishes
    /// the work at once, without yielding.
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

    /// Sets the [`budget`](Self::budget), and evicts until it is met. It also bounds a table that
    /// was built without one. Beside a budget in bytes or weight, `max_entries` still holds.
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
