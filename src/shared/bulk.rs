//! Writes to many keys, which go to the store a group at a time.

use scopeguard::{ScopeGuard, guard};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::change::Change;
use super::pacing::Group;
use super::store::{Action, EncodedKey, Reach};
use super::{SharedTable, codec};
use crate::catch_panic::catch_panic;
use crate::stats::Counter;
use crate::{Error, ErrorKind, Expiry, Key, Value};

impl<K, V> SharedTable<K, V>
where
    K: Key + Serialize + DeserializeOwned,
    V: Value + Serialize + DeserializeOwned,
{
    /// Stores many entries with the table's expiry, in few round trips. For a repeated key the
    /// last stands.
    ///
    /// It is atomic for each key, not as a whole. An entry that cannot be encoded fails the call
    /// once the others are stored. If the store fails or the call is cancelled, each entry that
    /// is left counts as a [`set`](Self::set) that failed.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// let table = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// table.set_many([(1, 4), (2, 5), (1, 6)]).await?;
    /// assert_eq!(table.get(&1).await?, Some(6));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn set_many(&self, entries: impl IntoIterator<Item = (K, V)>) -> Result<(), Error> {
        let entries = entries.into_iter().collect();
        let set = |key, value| self.put(Action::Set, key, value, Expiry::DEFAULT);
        let is_owed = |was_refused: bool| self.node.space.has_loader && !was_refused;
        self.apply_in_groups(entries, set, is_owed).await.map(drop)
    }

    /// Removes many keys in few round trips, and says how many were live.
    ///
    /// It is atomic for each key, not as a whole. If it fails or is cancelled, the node deletes the
    /// rest when it can.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// let table = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// table.set_many([(1, 4), (2, 5)]).await?;
    /// assert_eq!(table.delete_many([1, 2, 3]).await?, 2);
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn delete_many(&self, keys: impl IntoIterator<Item = K>) -> Result<u64, Error> {
        let keys = keys.into_iter().map(|key| (key, ())).collect();
        self.apply_in_groups(keys, |key, ()| self.change(key, Action::Delete(Reach::Any)), |_| true)
            .await
    }

    /// Deletes every entry of this table, on every node. It is not atomic. If it fails or is
    /// cancelled, the node clears the table when it can.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let store = ebbcache::Store::memory();
    /// let node = || ebbcache::Table::<u32, u32>::builder().name("tides").build_shared(&store);
    /// let (here, there) = (node().await?, node().await?);
    /// here.set(1, 4).await?;
    /// there.clear().await?;
    /// assert_eq!(here.get(&1).await?, None);
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    #[doc(alias("invalidate_all", "retain"))]
    pub async fn clear(&self) -> Result<(), Error> {
        let node = &*self.node;
        let unsettled = guard((), |()| {
            node.disown_writes();
            node.drop_copies();
        });
        let cleared = node.store.tier.clear(node.space.clone(), node.notice(None)).await;
        cleared.inspect_err(|_| node.count(Counter::StoreErrors, 1))?;
        node.pending.lock().clear();
        self.table.clear().await;
        ScopeGuard::into_inner(unsettled);
        Ok(())
    }

    /// Deletes every entry of this table that has this tag from
    /// [`tags_by`](crate::Builder::tags_by), on every node. A load that is running anywhere is not
    /// kept if its value turns out to have the tag.
    ///
    /// It is not atomic. If it fails or is cancelled, the node repeats it when it can, and until
    /// then takes such values for missing. It fails with `Config` on a table without `tags_by`.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Table::<u32, String>::builder().name("orders");
    /// let builder = builder.tags_by(|_, customer| [format!("customer:{customer}")]);
    /// let orders = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// orders.set_many([(1, "acme".into()), (2, "other".into())]).await?;
    /// orders.invalidate_tag("customer:acme").await?;
    /// assert_eq!(orders.get_many([1, 2]).await?.len(), 1);
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn invalidate_tag(&self, tag: &str) -> Result<(), Error> {
        let node = &*self.node;
        if !node.space.is_tagged {
            return Err(node.lacks("invalidate_tag", "tags_by"));
        }
        let invalidated = node.store.invalidate(node.space.clone(), tag).await;
        invalidated.inspect_err(|_| node.count(Counter::StoreErrors, 1))
    }

    /// It stops at the first group that fails. `is_owed` says whether the keys that are left are
    /// then to be deleted, given whether that group was refused as `Overloaded`.
    async fn apply_in_groups<T>(
        &self,
        items: Vec<(K, T)>,
        change: impl Fn(K, T) -> Result<Change<K, V>, Error>,
        is_owed: impl Fn(bool) -> bool,
    ) -> Result<u64, Error> {
        let mut progress = guard((items.into_iter(), false), |(left, was_refused)| {
            let keys = left.map(|(key, _)| key);
            catch_panic(&self.node.name, || self.forgo(keys, is_owed(was_refused)));
        });
        let (left, was_refused) = &mut *progress;
        let (mut done, mut unencodable) = (0, None);
        while left.len() > 0 {
            let mut group = Group::default();
            let full = left.find_map(|(key, item)| {
                let change = change(key, item).map_err(|error| unencodable.get_or_insert(error));
                change.ok().and_then(|change| group.push(change.request.bytes(), change))
            });
            let applied = self.apply(full.unwrap_or_else(|| group.take())).await;
            let responses = applied
                .inspect_err(|error| *was_refused = error.kind() == ErrorKind::Overloaded)?;
            done += responses.iter().filter(|response| response.is_done()).count() as u64;
        }
        unencodable.map_or(Ok(done), Err)
    }

    /// Leaves keys that were never sent as a failed write would.
    fn forgo(&self, keys: impl Iterator<Item = K>, is_owed: bool) {
        let node = &*self.node;
        for key in keys {
            let Ok(encoded) = codec::encode_key(&key).map(EncodedKey::from) else { continue };
            if is_owed {
                node.store.tier.owe(&node.space, encoded.clone());
            }
            node.drop_copy(&key, &encoded);
        }
    }
}
