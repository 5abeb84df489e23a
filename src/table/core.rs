//! The state that a table's handles share, and the read path.
//!
//! Lock order: a shard of the map, then its side data, then an outbox or an eviction lane. No
//! thread holds two shards. Events are sent, values dropped and tasks woken after unlocking.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, OnceLock, Weak};

use dashmap::{DashMap, RwLock, SharedValue};
use foldhash::fast::RandomState;
use hashbrown::raw::RawTable;
use tokio::sync::Semaphore;

use super::settings::{LoadSettings, Settings, Weigher};
use super::side::SideCell;
use crate::clock::{Clock, Tick};
use crate::events::Hub;
use crate::eviction::{Budget, Seat};
use crate::expiry::{Expirer, Limits, Metadata, Rules};
use crate::hash::KeyHash;
use crate::stats::{Counter, Counters};
use crate::sync::{self, AtomicBool, AtomicU64};
use crate::tasks::Tasks;
use crate::{Entry, Expiry, Key, Value};

static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

#[derive(Clone)]
pub(crate) struct Slot<V> {
    pub(crate) value: V,
    pub(crate) meta: Metadata,
    pub(super) hash: KeyHash,
    pub(super) seat: Seat,
}

impl<V: Clone> Slot<V> {
    pub(crate) fn entry(&self, clock: &Clock) -> Entry<V> {
        self.meta.describe(self.value.clone(), clock)
    }
}

pub(super) type Pair<K, V> = (K, SharedValue<Slot<V>>);
pub(super) type Shard<K, V> = RawTable<Pair<K, V>>;

pub(crate) struct Core<K, V> {
    pub(crate) name: Arc<str>,
    /// Searched shard by shard with our own hash, so its keyed methods would find nothing.
    pub(super) map: DashMap<K, Slot<V>, RandomState>,
    pub(super) sides: Box<[SideCell<K, V>]>,
    pub(crate) clock: Clock,
    pub(crate) counters: Counters,
    pub(crate) rules: Rules<K, V>,
    pub(super) expirer: Expirer,
    pub(super) events: Arc<Hub<K, V>>,
    pub(super) budget: OnceLock<Box<Budget>>,
    pub(super) weigher: Option<Weigher<K, V>>,
    /// The part of the budget's total that looks must not show.
    pub(super) shadow_weight: AtomicU64,
    /// `retain` and `resize` take turns.
    pub(super) bulk_turn: tokio::sync::Mutex<()>,
    pub(super) resizing: AtomicBool,
    pub(crate) loading: LoadSettings,
    pub(crate) load_permits: Option<Arc<Semaphore>>,
    /// What a higher layer keeps for as long as any handle lives, plain ones included.
    pub(crate) attached: OnceLock<Arc<dyn Send + Sync>>,
    pub(crate) tasks: Tasks,
    pub(crate) weak: Weak<Self>,
}

impl<K: Key, V: Value> Core<K, V> {
    pub(crate) fn new(settings: Settings<K, V>) -> Arc<Self> {
        // Enough that threads rarely meet, and that growing one shard is a short pause.
        let shards = (*CORES * 16).next_power_of_two().clamp(128, 1_024);
        #[cfg(test)]
        let shards = if sync::explore::is_exploring() { 2 } else { shards };
        let name = Arc::<str>::from(settings.name);
        let clock = Clock::new();
        let weighted = settings.weigher.is_some();
        let budget = settings.max.map(|max| Box::new(Budget::new(max, weighted)));
        tracing::debug!(table = &*name, max = settings.max, "table built");
        Arc::new_cyclic(|weak| Self {
            map: DashMap::with_hasher_and_shard_amount(RandomState::default(), shards),
            sides: (0..shards).map(|_| SideCell::default()).collect(),
            counters: Counters::new(*CORES),
            rules: Rules::new(
                settings.expiry,
                settings.expiry_by,
                settings.jitter,
                settings.longest_life,
                &clock,
            ),
            clock,
            expirer: Expirer::new(shards, settings.expiry_workers),
            events: Arc::new(Hub::new(name.clone(), shards, settings.event_buffer)),
            budget: budget.map_or_else(OnceLock::new, OnceLock::from),
            weigher: settings.weigher,
            shadow_weight: AtomicU64::new(0),
            bulk_turn: tokio::sync::Mutex::new(()),
            resizing: AtomicBool::new(false),
            loading: settings.loading,
            load_permits: settings.max_concurrent_loads.map(|n| Arc::new(Semaphore::new(n))),
            attached: OnceLock::new(),
            tasks: Tasks::new(settings.runtime),
            weak: weak.clone(),
            name,
        })
    }

    #[inline]
    pub(crate) fn hash<Q: Hash + ?Sized>(&self, key: &Q) -> KeyHash {
        KeyHash::fold(self.map.hasher().hash_one(key))
    }

    #[inline]
    pub(super) fn shard_of(&self, hash: KeyHash) -> usize {
        self.map.determine_shard(hash.wide() as usize)
    }

    #[inline]
    pub(super) fn shard(&self, shard: usize) -> &RwLock<Shard<K, V>> {
        &self.map.shards()[shard]
    }

    pub(super) fn shard_count(&self) -> usize {
        self.sides.len()
    }

    #[inline]
    pub(crate) fn limits(&self, expiry: Expiry, key: &K, value: &V) -> Limits {
        self.rules.limits(expiry, key, value, &self.clock)
    }

    #[inline]
    pub(crate) fn weigh(&self, key: &K, value: &V) -> u64 {
        self.weigher.as_ref().map_or(1, |weigher| weigher(key, value))
    }

    pub(crate) fn weight(&self) -> u64 {
        match self.budget.get().filter(|_| self.weigher.is_some()) {
            Some(budget) => budget.total().saturating_sub(self.shadow_weight.load(Relaxed)),
            None => self.counters.len() as u64,
        }
    }

    /// Reads a live entry, and counts a hit or a miss.
    #[inline]
    pub(crate) fn access<Q, R>(&self, key: &Q, read: impl FnOnce(&Slot<V>, Tick) -> R) -> Option<R>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.hash(key);
        let shard = sync::read(self.shard(self.shard_of(hash)));
        if let Some((_, slot)) = shard.get(hash.wide(), is_key(hash, key)) {
            let slot = slot.get();
            let now = self.clock.now_against(slot.meta.deadline());
            if slot.meta.is_live(now) {
                // The policy counts only to three, so it can miss most hits on a hot entry too.
                if slot.meta.hit(now, self.counters.add(Counter::Hits, 1))
                    && let Some(budget) = self.budget.get()
                {
                    budget.touch(slot.seat);
                }
                return Some(read(slot, now));
            }
            drop(shard);
            self.reap_hash(hash);
        }
        self.counters.add(Counter::Misses, 1);
        None
    }

    /// Reads a live entry, and changes nothing.
    pub(crate) fn look<Q, R>(&self, key: &Q, read: impl FnOnce(&Slot<V>, Tick) -> R) -> Option<R>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.hash(key);
        let shard = sync::read(self.shard(self.shard_of(hash)));
        let slot = shard.get(hash.wide(), is_key(hash, key))?.1.get();
        let now = self.clock.now();
        slot.meta.is_live(now).then(|| read(slot, now))
    }
}

#[inline]
pub(super) fn is_key<K: Borrow<Q>, V, Q: Eq + ?Sized>(
    hash: KeyHash,
    key: &Q,
) -> impl Fn(&Pair<K, V>) -> bool {
    move |(stored, slot)| slot.get().hash == hash && stored.borrow() == key
}

/// Growing a shard uses the stored hash, so no user code can interrupt it.
pub(super) fn rehash<K, V>((_, slot): &Pair<K, V>) -> u64 {
    slot.get().hash.wide()
}

/// Shows `visit` every slot with this hash.
#[inline]
pub(super) fn each_with_hash<K, V>(
    shard: &Shard<K, V>,
    hash: KeyHash,
    mut visit: impl FnMut(&Slot<V>),
) {
    shard.get(hash.wide(), |(_, slot)| {
        if slot.get().hash == hash {
            visit(slot.get());
        }
        false
    });
}
