//! Writes to many keys, which go to the store a group at a time.

use scopeguard::{ScopeGuard, guard};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::SharedTable;
use super::key_write::{IfFailed, KeyWrite, send_all};
use super::pacing::CallGroup;
use crate::catch_panic::catch_panic;
use crate::remote::Follower;
use crate::stats::Counter;
use crate::store::contract::{Operation, Set};
use crate::store::invalidate_tag_in;
use crate::{Error, Expiry, Key, Value};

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
        let set = |write: &mut KeyWrite<'_, K, V>, value| {
            let put = write.put(&self.copies.table.engine, value, Expiry::DEFAULT)?;
            Ok((put.value.bytes.len(), Set(put)))
        };
        self.write_in_groups(entries, IfFailed::RemoveReloadable, set, |()| true).await.map(drop)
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
        let delete = |write: &mut KeyWrite<'_, K, V>, ()| Ok((0, write.delete()));
        self.write_in_groups(keys, IfFailed::RepeatDelete, delete, |was_live| *was_live).await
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
        // It is dropped after the call below, so the next read already doubts what the store holds.
        let unfinished = guard((), |()| {
            node.disown_writes();
            Follower::drop_all([&node.follower]);
        });
        let cleared = node.store.clear(node.space.clone(), node.origin()).await;
        cleared.inspect_err(|_| node.count(Counter::StoreErrors, 1))?;
        node.end_all_writes();
        self.copies.table.clear().await;
        ScopeGuard::into_inner(unfinished);
        Ok(())
    }

    /// Deletes every entry of this table that has this tag from
    /// [`tags_by`](crate::Builder::tags_by), on every node. A load that runs anywhere during the
    /// call is not kept if its value turns out to have the tag.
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
        let invalidated =
            invalidate_tag_in(vec![(node.store.clone(), node.space.clone())], tag).await;
        invalidated.inspect_err(|_| node.count(Counter::StoreErrors, 1))
    }

    /// `prepare` gives the size of an item's value, and its operation. This counts the outputs that
    /// are `is_done`, and stops at the first group that fails.
    async fn write_in_groups<T, O: Operation>(
        &self,
        items: Vec<(K, T)>,
        if_failed: IfFailed,
        prepare: impl Fn(&mut KeyWrite<'_, K, V>, T) -> Result<(usize, O), Error>,
        is_done: fn(&O::Output) -> bool,
    ) -> Result<u64, Error> {
        let node = &*self.node;
        // Each key that is never sent counts as a write that failed.
        let mut left = guard(items.into_iter(), |left| {
            for (key, _) in left {
                catch_panic(&node.name, || drop(KeyWrite::begin(node, key, if_failed)));
            }
        });
        let mut done = 0;
        let mut unencodable = None;
        while left.len() > 0 {
            let mut group = CallGroup::default();
            while !group.is_full()
                && let Some((key, item)) = left.next()
            {
                let added = KeyWrite::begin(node, key, if_failed).and_then(|mut write| {
                    let (value_bytes, operation) = prepare(&mut write, item)?;
                    group.push(write.entry.key.len() + value_bytes, (write, operation));
                    Ok(())
                });
                if let Err(error) = added {
                    unencodable.get_or_insert(error);
                }
            }
            let outputs = send_all(&self.copies.table.engine, group.take(), is_done).await?;
            done += outputs.iter().filter(|output| is_done(output)).count() as u64;
        }
        unencodable.map_or(Ok(done), Err)
    }
}
