//! Changes that depend on the stored value: read it, decide, and swap it if it is still the same.

use std::borrow::Borrow;
use std::hash::Hash;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use super::store::{
    Access, Action, EncodedKey, Leases, NewValue, Response, StoredExpiry, Swap, new_token,
};
use super::{SharedTable, codec};
use crate::{Entry, Error, Expiry, Key, Value};

/// A node that has lost this often takes a turn, or nearer nodes could beat it for ever.
const LOSSES_BEFORE_A_TURN: u32 = 2;
/// The wait for another node's turn doubles from the first of these to the second.
const TURN_PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(16)];

pub(super) enum Verdict<V> {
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
    /// fails or is cancelled may have.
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
        let decide = |old: Option<V>| match old {
            Some(old) => Verdict::Store(f(&old), Expiry::DEFAULT),
            None => Verdict::Delete,
        };
        let key = key.to_owned().into();
        Ok(self.swap(key, decide).await?.map(|entry| entry.value))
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
        let stored = self.swap(key, |old| Verdict::Store(f(old.as_ref()), if_new)).await?;
        Ok(stored.expect("each verdict was to store"))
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
        let (key, mut deleted) = (key.to_owned().into(), None);
        let decide = |old: Option<V>| {
            let stays = old.as_ref().is_some_and(|old| !f(old));
            deleted = old.filter(|_| !stays);
            if stays { Verdict::Leave } else { Verdict::Delete }
        };
        self.swap(key, decide).await?;
        Ok(deleted)
    }

    /// Gives the entry, if the last verdict was to store one.
    pub(super) async fn swap(
        &self,
        key: K,
        mut decide: impl FnMut(Option<V>) -> Verdict<V>,
    ) -> Result<Option<Entry<V>>, Error> {
        let (node, engine) = (&*self.node, &*self.table.engine);
        let encoded = EncodedKey::from(codec::encode_key(&key)?);
        node.admit()?;
        let _under_way = node.admission.enter();
        let key_lock = engine.key_lock(&key);
        let _local_turn = key_lock.turn.lock().await;
        let mut losses = 0;
        loop {
            let turn = (losses >= LOSSES_BEFORE_A_TURN)
                .then(|| Leases::for_turn(&node.store, &node.space));
            let (asked, found) = self.read_for_swap(&encoded, turn.as_ref()).await?;
            let (over, stored) = match found {
                Response::Value(stored) => (Some(stored.stamp), Some(stored)),
                Response::Doubted(stamp) => (Some(stamp), None),
                _ => (None, None),
            };
            let (old, stored) = stored.and_then(|it| Some((node.decode(&it.bytes)?, it))).unzip();
            let (bytes, expiry, entry) = match (decide(old), &stored) {
                (Verdict::Leave, _) => return Ok(None),
                // A value that this node cannot read may be of use to others.
                (Verdict::Delete, None) if over.is_some() => return Ok(None),
                (Verdict::Delete, _) => (Vec::new(), StoredExpiry::OVER, None),
                (Verdict::Store(value, if_new), stored) => {
                    let (since, age, limits) = match stored {
                        Some(stored) => (asked, stored.age, stored.limits()),
                        None => {
                            let expiry = engine.rules.choose(if_new, Some((&key, &value)));
                            (Instant::now(), Duration::ZERO, StoredExpiry::of(expiry))
                        }
                    };
                    let bytes = node.encode(&key, &value, false)?;
                    (bytes, limits, Some(describe(value, since, age, limits)))
                }
            };
            let stamp = turn.as_ref().map_or_else(new_token, |turn| turn.token);
            let (value, keeps_limits) =
                (NewValue { bytes, expiry, stamp, mark: 0 }, stored.is_some() && entry.is_some());
            let swap = Action::Swap(Swap { value, over, keeps_limits });
            if self.write(self.change(key.clone(), swap)).await? {
                turn.map(|turn| turn.forget(&encoded));
                return Ok(entry);
            }
            losses += 1;
        }
    }

    /// Gives the time of asking too.
    async fn read_for_swap(
        &self,
        key: &EncodedKey,
        turn: Option<&Leases>,
    ) -> Result<(Instant, Response), Error> {
        turn.inspect(|turn| turn.add(key.clone(), 0));
        let (access, mut pause) =
            (turn.map_or(Access::Peek, |it| Access::Turn(it.token)), TURN_PAUSES[0]);
        loop {
            let (asked, found) = (Instant::now(), self.node.look(key, access).await?);
            if !matches!(found, Response::Busy) {
                return Ok((asked, found));
            }
            sleep(pause.mul_f64(fastrand::f64())).await;
            pause = TURN_PAUSES[1].min(pause * 2);
        }
    }
}

/// An entry that had this age and these limits left at `asked`, and has just been written.
pub(super) fn describe<V>(value: V, asked: Instant, age: Duration, left: StoredExpiry) -> Entry<V> {
    let (accessed, deadline) = (Instant::now(), left.ttl.map(|ttl| asked + ttl));
    let expires_at = deadline.into_iter().chain(left.idle.map(|idle| accessed + idle)).min();
    let created = asked.checked_sub(age).unwrap_or(asked);
    Entry { value, created, accessed, hits: 0, idle: left.idle, deadline, expires_at, stale: false }
}
