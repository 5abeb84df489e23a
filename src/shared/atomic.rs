//! Changes that depend on the stored value: read it, choose, and swap it if it is still the same.

use std::borrow::Borrow;
use std::hash::Hash;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::SharedTable;
use super::key_write::{IfFailed, KeyWrite, send};
use super::leases::Leases;
use super::limits::{describe, stored_expiry};
use crate::backoff::Backoff;
use crate::store::contract::{
    Create, EntryId, Lookup, NewValue, Put, ReadMode, Stored, StoredExpiry, Swap, Token, new_token,
};
use crate::{Entry, Error, Expiry, Key, Value};

/// A node that has lost this often takes the key's lock, or nearer nodes could beat it for ever.
const LOSSES_BEFORE_LOCKING: u32 = 2;
/// The waits for another node's lock.
const FIRST_LOCK_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_LOCK_PAUSE: Duration = Duration::from_millis(16);

/// What the store held when it was asked.
struct Seen<V> {
    asked: Instant,
    /// It is there even for a value that this node cannot read, or does not believe.
    stamp: Option<Token>,
    value: Option<V>,
    /// It is there if `value` is.
    stored: Option<Stored>,
}

/// What an atomic change makes of the value that it has seen.
pub(super) enum Choice<V> {
    Leave,
    Delete,
    /// A live entry keeps its limits, and a new one gets this expiry.
    Store(V, Expiry),
}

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
    /// ```
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Table::<u32, u32>::builder().name("seats");
    /// let seats = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// seats.set(1, 40).await?;
    /// assert_eq!(seats.update(&1, |left| left - 2).await?, Some(38));
    /// assert_eq!(seats.update(&2, |left| left - 2).await?, None);
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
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
        let stored = self.swap(key, choose).await?;
        whole_change.end();
        Ok(stored)
    }

    /// Gives the entry, if the last choice was to store one.
    pub(super) async fn swap(
        &self,
        key: K,
        mut choose: impl FnMut(Option<V>) -> Choice<V>,
    ) -> Result<Option<Entry<V>>, Error> {
        let node = &*self.node;
        let engine = &*self.table.engine;
        let entry = node.entry(&key)?;
        node.admit()?;
        let _waiting = node.space.admission.count_caller();
        let key_lock = engine.key_lock(&key);
        let _turn = key_lock.turn.lock().await;
        let mut losses = 0;
        loop {
            let lock = (losses >= LOSSES_BEFORE_LOCKING).then(|| Leases::for_lock(&node.leases));
            let seen = self.read_for_swap(&entry, lock.as_ref()).await?;
            let stamp = lock.as_ref().map_or_else(new_token, |lock| lock.token);
            let (value, new_entry) = match choose(seen.value) {
                Choice::Leave => return Ok(None),
                // A value that this node cannot read may be of use to others.
                Choice::Delete if seen.stored.is_none() && seen.stamp.is_some() => return Ok(None),
                Choice::Delete => {
                    (NewValue { bytes: Vec::new(), expiry: StoredExpiry::OVER, stamp }, None)
                }
                Choice::Store(value, if_new) => {
                    let (since, age, expiry) = match &seen.stored {
                        Some(stored) => (seen.asked, stored.age, stored.limits()),
                        None => {
                            let expiry = engine.rules.choose(if_new, Some((&key, &value)));
                            (Instant::now(), Duration::ZERO, stored_expiry(expiry))
                        }
                    };
                    let bytes = node.encode(&key, &value, false)?;
                    (NewValue { bytes, expiry, stamp }, Some(describe(value, since, age, expiry)))
                }
            };
            let keeps_limits = seen.stored.is_some() && new_entry.is_some();
            if self.send_swap(key.clone(), value, seen.stamp, keeps_limits).await? {
                // The swap has ended the lock.
                if let Some(lock) = lock {
                    lock.forget(&entry.key);
                }
                return Ok(new_entry);
            }
            losses += 1;
        }
    }

    async fn read_for_swap(
        &self,
        entry: &EntryId,
        lock: Option<&Leases>,
    ) -> Result<Seen<V>, Error> {
        let mut mode = ReadMode::Peek;
        if let Some(lock) = lock {
            // Before it is asked for, so that it is given up even if the answer is lost.
            lock.add(entry.key.clone(), 0);
            mode = ReadMode::Lock(lock.token);
        }
        let mut backoff = Backoff::starting_at(FIRST_LOCK_PAUSE);
        loop {
            let nothing = Seen { asked: Instant::now(), stamp: None, value: None, stored: None };
            match self.node.read_one(entry, mode).await? {
                Lookup::Busy => backoff.pause(LONGEST_LOCK_PAUSE).await,
                Lookup::Value(stored) => {
                    let stamp = Some(stored.stamp);
                    let value = self.node.decode(&stored.bytes);
                    let stored = value.is_some().then_some(stored);
                    return Ok(Seen { stamp, value, stored, ..nothing });
                }
                Lookup::Doubted(stamp) => return Ok(Seen { stamp: Some(stamp), ..nothing }),
                Lookup::Missing | Lookup::Leased(_) | Lookup::Again(_) => return Ok(nothing),
            }
        }
    }

    /// Says whether it won. It leaves no copy: an `expire` keeps the stamp, so the deadline that
    /// was read may be out of date.
    async fn send_swap(
        &self,
        key: K,
        value: NewValue,
        over: Option<Token>,
        keeps_limits: bool,
    ) -> Result<bool, Error> {
        let engine = &*self.table.engine;
        let write = KeyWrite::begin(&self.node, key, IfFailed::Nothing)?;
        let put = Put { entry: write.entry.clone(), value, notice: write.notice() };
        match over {
            Some(over) => send(engine, write, Swap { put, over, keeps_limits }, |_| false).await,
            None => send(engine, write, Create(put), |_| false).await,
        }
    }
}
