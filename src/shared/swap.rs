//! The loop behind every atomic change: read the stored value, choose, and swap it if it is still
//! the same.
//!
//! Calls for one key take turns within a node. A distant node could lose to a near one for ever. So
//! after two losses it takes the key's *lock*: a lease with an even token, under which other swaps
//! lose. Plain writes ignore locks, so the attempts have a time limit.
//!
//! A swap leaves no copy: an `expire` keeps the stamp, so the deadline that was read may be out of
//! date.

use std::any::type_name;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::MutexGuard;
use tokio::time::Instant;

use super::SharedTable;
use super::key_write::{IfFailed, KeyWrite, send};
use super::leases::Leases;
use super::limits::{describe, stored_expiry};
use super::values::{Decoded, Usable};
use crate::backoff::Backoff;
use crate::clock::{self, Waited, within};
use crate::engine::KeyLock;
use crate::stats::Counter;
use crate::store::codec::Encoded;
use crate::store::contract::{
    Create, Doubted, EntryId, LEASE, Lookup, NewValue, Put, ReadMode, Stored, StoredExpiry, Swap,
    Token, new_token, overloaded,
};
use crate::{Entry, Error, ErrorKind, Expiry, Key, Value};

/// A node that has lost this often takes the key's lock, or nearer nodes could beat it for ever.
const LOSSES_BEFORE_LOCKING: u32 = 2;
/// The waits for another node's lock.
const FIRST_LOCK_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_LOCK_PAUSE: Duration = Duration::from_millis(16);

/// A key with this many callers waiting for their turn refuses more at once.
const MOST_WAITING: usize = 65_536;

/// What the store held when it was asked.
enum Seen<V> {
    Nothing,
    Live {
        asked: Instant,
        stored: Stored,
        old: Usable<V>,
    },
    /// It counts as missing here.
    Doubted(Doubted),
    Unreadable,
}

/// What an atomic change does about a value that it cannot decode. It never overwrites one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfUnreadable {
    Fail,
    Leave,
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
    /// Gives the entry, if the last choice was to store one.
    pub(super) async fn swap(
        &self,
        key: K,
        if_unreadable: IfUnreadable,
        mut choose: impl FnMut(Option<V>) -> Choice<V>,
    ) -> Result<Option<Entry<V>>, Error> {
        let node = &*self.node;
        let engine = &*self.copies.table.engine;
        let entry = node.entry(&key)?;
        node.admit()?;
        let key_lock = engine.key_lock(&key);
        let _turn = self.take_turn(&key_lock).await?;
        // A lock whose node has died takes this much longer to lapse.
        let deadline = Instant::now() + node.store.longest_wait() + LEASE;
        let mut losses = 0;
        loop {
            let lock = (losses >= LOSSES_BEFORE_LOCKING).then(|| Leases::for_lock(&node.leases));
            let seen = self.read_for_swap((&key, &entry), lock.as_ref(), deadline).await?;
            let (over, old) = match &seen {
                Seen::Nothing => (None, None),
                Seen::Live { stored, old, .. } => (Some(stored.stamp), Some(old.value.clone())),
                Seen::Doubted(doubted) => (Some(doubted.stamp), None),
                Seen::Unreadable if if_unreadable == IfUnreadable::Leave => return Ok(None),
                Seen::Unreadable => return Err(unreadable::<V>()),
            };
            let stamp = lock.as_ref().map_or_else(new_token, |lock| lock.token);
            let (value, new_entry) = match (choose(old), &seen) {
                (Choice::Leave, _) => return Ok(None),
                // Other nodes may still have a use for it.
                (Choice::Delete, Seen::Doubted(doubted)) if !doubted.is_reloadable => {
                    return Ok(None);
                }
                (Choice::Delete, _) => {
                    (NewValue { bytes: Vec::new(), expiry: StoredExpiry::OVER, stamp }, None)
                }
                (Choice::Store(value, _), Seen::Live { asked, stored, old }) => {
                    let Encoded { bytes, read_back } =
                        node.encode_over(&key, &value, (stored, old))?;
                    let expiry = stored.limits();
                    let new_entry = describe(read_back, *asked, stored.age, expiry);
                    (NewValue { bytes, expiry, stamp }, Some(new_entry))
                }
                (Choice::Store(value, if_new), _) => {
                    let Encoded { bytes, read_back } = node.encode(&key, &value, false)?;
                    let expiry = stored_expiry(engine.rules.choose(if_new, Some((&key, &value))));
                    let new_entry = describe(read_back, Instant::now(), Duration::ZERO, expiry);
                    (NewValue { bytes, expiry, stamp }, Some(new_entry))
                }
            };
            let keeps_limits = matches!(seen, Seen::Live { .. }) && new_entry.is_some();
            if self.send_swap(key.clone(), value, over, keeps_limits).await? {
                // The swap has ended the lock.
                if let Some(lock) = lock {
                    lock.forget(&entry.key);
                }
                return Ok(new_entry);
            }
            losses += 1;
        }
    }

    /// Those who wait here count against their own key alone, and not against the table.
    async fn take_turn<'a>(&self, lock: &'a Arc<KeyLock>) -> Result<MutexGuard<'a, ()>, Error> {
        if let Ok(turn) = lock.turn.try_lock() {
            return Ok(turn);
        }
        let clock = self.node.clock;
        let deadline = clock::after(clock.now(), clock::span(self.node.store.longest_wait()));
        let mut turn = pin!(lock.turn.lock());
        let is_admitted = Arc::strong_count(lock) <= MOST_WAITING;
        while is_admitted && clock.now() < deadline {
            if let Waited::Done(turn) =
                within(deadline.saturating_sub(clock.now()), &mut turn).await
            {
                return Ok(turn);
            }
        }
        Err(self.refuse("this key has more changes waiting than it can take"))
    }

    fn refuse(&self, cause: &str) -> Error {
        self.node.count(Counter::StoreErrors, 1);
        overloaded(cause)
    }

    async fn read_for_swap(
        &self,
        (key, entry): (&K, &EntryId),
        lock: Option<&Leases>,
        deadline: Instant,
    ) -> Result<Seen<V>, Error> {
        let mut mode = ReadMode::Peek;
        if let Some(lock) = lock {
            // Before it is asked for, so that it is given up even if the answer is lost.
            lock.add(entry.key.clone(), 0);
            mode = ReadMode::Lock(lock.token);
        }
        let mut backoff = Backoff::starting_at(FIRST_LOCK_PAUSE);
        loop {
            let asked = Instant::now();
            // Plain writes ignore locks, so they can beat every attempt.
            if asked >= deadline {
                return Err(self.refuse("other writes to this key keep coming first"));
            }
            match self.node.read_one(entry, mode).await? {
                Lookup::Busy => backoff.pause(LONGEST_LOCK_PAUSE).await,
                Lookup::Value(stored) => {
                    return Ok(match self.node.decode(key, &stored) {
                        Decoded::Usable(old) => Seen::Live { asked, stored, old },
                        Decoded::Incomplete(doubted) => Seen::Doubted(doubted),
                        Decoded::Unreadable => Seen::Unreadable,
                    });
                }
                Lookup::Doubted(doubted) => return Ok(Seen::Doubted(doubted)),
                Lookup::Missing | Lookup::Leased(_) | Lookup::Again(_) => return Ok(Seen::Nothing),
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
        let engine = &*self.copies.table.engine;
        let write = KeyWrite::begin(&self.node, key, IfFailed::Nothing)?;
        let put = Put { entry: write.entry.clone(), value, notice: write.notice() };
        match over {
            Some(over) => send(engine, write, Swap { put, over, keeps_limits }, |_| false).await,
            None => send(engine, write, Create(put), |_| false).await,
        }
    }
}

fn unreadable<V>() -> Error {
    let cause = format!("the stored value is no `{}`, so it is not changed", type_name::<V>());
    Error::new(ErrorKind::Codec, cause)
}
