//! Changes that depend on the stored value.

use std::borrow::Borrow;
use std::hash::Hash;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::SharedTable;
use super::key_write::{IfFailed, KeyWrite};
use super::swap::{Choice, IfUnreadable};
use crate::{Entry, Error, Expiry, Key, Value};

impl<K, V> SharedTable<K, V>
where
    K: Key + Serialize + DeserializeOwned,
    V: Value + Serialize + DeserializeOwned,
{
    /// Replaces a live value with what `f` makes of it, and gives the new value. The entry keeps
    /// its fixed deadline, and its idle time restarts.
    ///
    /// It is atomic across the fleet. It reads the store, never a copy or the loader, and runs `f`
    /// again if another write comes first. A call that returns `Ok` took effect once. One that
    /// fails or is cancelled may have, and the node then removes a value that can be loaded again.
    ///
    /// It keeps the stored fields that this version of `V` lacks. It fails with `Codec` on a value
    /// that does not decode, and with `Overloaded` on a key that is too busy.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Table::<u32, u32>::builder().name("seats");
    /// let seats = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// seats.set(1, 40).await?;
    /// assert_eq!(seats.update(&1, |left| left - 2).await?, Some(38));
    /// assert_eq!(seats.update(&2, |left| left - 2).await?, None);
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    ///
    /// It costs two round trips, and leaves no copy in memory. A key is too busy once a change has
    /// waited five timeouts, or 65,536 callers wait, or other writes have kept coming first for
    /// five timeouts and 3 s. A node that has lost two races makes the others wait for its next
    /// try, so a distant node is not starved. If it dies then, they wait up to 3 s.
    ///
    /// When an atomic change edits a list, unknown fields stay with their items, whether those are
    /// moved or are changed in place. If one change removes an item with unknown fields and adds
    /// another elsewhere, that could be the same item, so the call fails with `Codec`. A part that
    /// the closure moves to another field, or to another key of a map, counts as new.
    pub async fn update<Q>(&self, key: &Q, mut f: impl FnMut(&V) -> V) -> Result<Option<V>, Error>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let choose = |old: Option<V>| match old {
            Some(old) => Choice::Store(f(&old), Expiry::DEFAULT),
            None => Choice::Delete,
        };
        let key = key.to_owned().into();
        Ok(self.replace(key, choose).await?.map(|entry| entry.value))
    }

    /// An [`update`](Self::update) that also creates the entry, with the expiry `if_new`. The
    /// result has the deadlines of the entry in the store.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// use ebbcache::{Expiry, Store, Table};
    /// let best = Table::<u32, u32>::builder().name("bids").build_shared(&Store::memory()).await?;
    /// let bid = |new: u32| best.upsert(1, Expiry::NEVER, move |old| new.max(*old.unwrap_or(&0)));
    /// assert_eq!((bid(30).await?.value, bid(20).await?.value), (30, 30));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn upsert(
        &self,
        key: K,
        if_new: impl Into<Expiry>,
        mut f: impl FnMut(Option<&V>) -> V,
    ) -> Result<Entry<V>, Error> {
        let if_new = if_new.into();
        let stored = self.replace(key, |old| Choice::Store(f(old.as_ref()), if_new)).await?;
        Ok(stored.expect("each choice was to store"))
    }

    /// Removes a live entry if `f` says so of its value, and gives that value. It is atomic as
    /// [`update`](Self::update) is.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Table::<u32, String>::builder().name("locks");
    /// let locks = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// locks.set(1, "north".into()).await?;
    /// assert_eq!(locks.delete_if(&1, |owner| owner == "south").await?, None);
    /// assert_eq!(locks.delete_if(&1, |owner| owner == "north").await?, Some("north".into()));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn delete_if<Q>(
        &self,
        key: &Q,
        mut f: impl FnMut(&V) -> bool,
    ) -> Result<Option<V>, Error>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let key = key.to_owned().into();
        let mut deleted = None;
        let choose = |old: Option<V>| {
            let stays = old.as_ref().is_some_and(|old| !f(old));
            deleted = old.filter(|_| !stays);
            if stays { Choice::Leave } else { Choice::Delete }
        };
        self.replace(key, choose).await?;
        Ok(deleted)
    }

    /// A `swap` whose caller has found the old value wrong, and so must not leave it by failing.
    async fn replace(
        &self,
        key: K,
        choose: impl FnMut(Option<V>) -> Choice<V>,
    ) -> Result<Option<Entry<V>>, Error> {
        let whole_change = KeyWrite::begin(&self.node, key.clone(), IfFailed::RemoveReloadable)?;
        let stored = self.swap(key, IfUnreadable::Fail, choose).await?;
        whole_change.end();
        Ok(stored)
    }
}
