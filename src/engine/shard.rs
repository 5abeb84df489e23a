//! One shard: its entries, which live in the `DashMap`, and all that it keeps beside them.

use std::collections::HashSet;
use std::sync::OnceLock;

use dashmap::SharedValue;
use hashbrown::raw::RawTable;

use super::key_state::KeyState;
use super::slot::Slot;
use crate::clock::{NEVER, Tick};
use crate::events::Outbox;
use crate::expiry::Timers;
use crate::hash::{KeyHash, Query};
use crate::sync::{AtomicBool, AtomicU32, AtomicU64, Mutex, MutexGuard};
use crate::tags::TagIndex;

pub(super) type Pair<K, V> = (K, SharedValue<Slot<V>>);
pub(super) type Entries<K, V> = RawTable<Pair<K, V>>;

pub(super) type States<K, V> = RawTable<KeyState<K, V>>;

/// The data that only writers use.
pub(super) struct Side<K, V> {
    pub(super) timers: Timers,
    pub(super) states: States<K, V>,
    /// What the budget was last told of this shard's spare room.
    pub(super) reported_spare: usize,
    pub(super) tags: Option<Box<TagIndex<K>>>,
    /// It is there while a `retain` is at this shard: see `writer::updates`.
    #[expect(clippy::box_collection, reason = "most shards never have one")]
    pub(super) updated: Option<Box<HashSet<KeyHash>>>,
}

/// The larger parts are made on first use, so that an empty table is small.
pub(super) struct Shard<K, V> {
    /// When the expirer must next look here. It changes only under the write lock.
    pub(super) due: AtomicU64,
    /// Deadlines from this one on have no timers yet. It is `NEVER` while all have.
    pub(super) unfiled_from: AtomicU64,
    /// There may be key states. While there are none, a write needs no side data to know that.
    pub(super) has_states: AtomicBool,
    /// The number of the last wipe that it has had. It changes only under the write lock.
    pub(super) wiped: AtomicU32,
    /// The write lock keeps its mutex uncontended.
    side: OnceLock<Box<Mutex<Side<K, V>>>>,
    pub(super) outbox: OnceLock<Box<Outbox<K, V>>>,
    /// `DashMap` lets readers pass a waiting writer for ever. One that holds this stops them.
    pub(super) turnstile: parking_lot::Mutex<()>,
    /// Calls of `retain` take turns, since an entry has one mark for having been seen.
    pub(super) retain_turn: Mutex<()>,
}

impl<K, V> Shard<K, V> {
    pub(super) fn new() -> Self {
        let (has_states, wiped, side, outbox, turnstile, retain_turn) = Default::default();
        let [due, unfiled_from] = [NEVER; 2].map(AtomicU64::new);
        Self { due, unfiled_from, has_states, wiped, side, outbox, turnstile, retain_turn }
    }

    #[inline]
    pub(super) fn lock_side(&self) -> MutexGuard<'_, Side<K, V>> {
        let empty = || Side {
            timers: Timers::default(),
            states: RawTable::new(),
            reported_spare: 0,
            tags: None,
            updated: None,
        };
        self.side.get_or_init(|| Box::new(Mutex::new(empty()))).lock()
    }

    pub(super) fn outbox(&self) -> &Outbox<K, V> {
        self.outbox.get_or_init(Box::default)
    }
}

pub(super) fn is_key<K, V>(hash: KeyHash, key: impl Query<K>) -> impl Fn(&Pair<K, V>) -> bool {
    move |(stored, slot)| slot.get().hash == hash && key.is(stored)
}

/// Growing a shard uses the stored hash, so no user code can interrupt it.
pub(super) fn rehash<K, V>((_, slot): &Pair<K, V>) -> u64 {
    slot.get().hash.wide()
}

/// Shows `visit` every entry with this hash.
pub(super) fn each_with_hash<K, V>(
    entries: &Entries<K, V>,
    hash: KeyHash,
    mut visit: impl FnMut(&K, &Slot<V>),
) {
    entries.get(hash.wide(), |(key, slot)| {
        if slot.get().hash == hash {
            visit(key, slot.get());
        }
        false
    });
}

/// The first deadline among the entries and key states under `hash`.
#[inline]
pub(super) fn first_deadline<K, V>(
    entries: &Entries<K, V>,
    states: &States<K, V>,
    hash: KeyHash,
) -> Tick {
    let mut first = NEVER;
    each_with_hash(entries, hash, |_, slot| first = first.min(slot.meta.deadline()));
    states.get(hash.wide(), |state| {
        first = first.min(if state.hash == hash { state.deadline() } else { NEVER });
        false
    });
    first
}
