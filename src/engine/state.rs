//! What a table's handles share, and the reads that need no write lock.

use std::any::Any;
use std::hash::{BuildHasher, Hash};
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::time::Duration;

use dashmap::{DashMap, RwLockReadGuard};
use foldhash::fast::RandomState;

use super::settings::{LoadSettings, Settings, Weigher};
use super::shard::{Entries, Shard, is_key};
use super::slot::Slot;
use crate::clock::{Clock, NEVER, Tick};
use crate::events::{Hub, Outbox};
use crate::eviction::Budget;
use crate::expiry::{Expirer, Limits, Rules};
use crate::hash::{KeyHash, Query};
use crate::load_queue::LoadQueue;
use crate::pace::Steps;
use crate::stats::{Counter, Counters};
use crate::sync::{AtomicBool, AtomicU64, AtomicUsize};
use crate::tags::Tagging;
use crate::tasks::Tasks;
use crate::{Entry, Expiry, Key, TableInfo, Value};

/// A reader is held back no longer, since it may hold the very lock that the writer waits for.
const READER_PATIENCE: Duration = Duration::from_secs(1);

static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

pub(crate) struct Engine<K, V> {
    pub(crate) name: Arc<str>,
    /// Searched shard by shard with our own hash, so its keyed methods would find nothing.
    pub(crate) map: DashMap<K, Slot<V>, RandomState>,
    pub(super) shards: Box<[Shard<K, V>]>,
    /// While it is 0, a reader need not fetch its shard's turnstile from memory.
    pub(super) closed_turnstiles: AtomicUsize,
    pub(crate) clock: Clock,
    pub(crate) counters: Counters,
    pub(crate) rules: Rules<K, V>,
    pub(super) expirer: Arc<Expirer>,
    /// No later than the first shard is due, so that a writer can rule them all out at once.
    pub(super) earliest_due: AtomicU64,
    pub(crate) events: Arc<Hub<K, V>>,
    pub(super) budget: OnceLock<Box<Budget>>,
    pub(super) weigher: Option<Weigher<K, V>>,
    pub(crate) tagging: Option<Tagging<K, V>>,
    /// The part of the budget that key states take, which `weight` must not show.
    pub(super) hidden_weight: AtomicU64,
    /// The table was built with no budget, and no `resize` has yet given all its entries seats.
    pub(super) has_unseated: AtomicBool,
    pub(super) resizes_running: AtomicUsize,
    is_shared: bool,
    pub(crate) loading: LoadSettings,
    pub(crate) load_queue: Option<Arc<LoadQueue>>,
    /// A lock for each key that calls of `compute` are using or waiting for.
    pub(crate) compute_turns: OnceLock<DashMap<K, Arc<tokio::sync::Mutex<()>>, RandomState>>,
    /// What a higher layer keeps for as long as any handle lives, plain ones included.
    pub(crate) attached: OnceLock<Arc<dyn Send + Sync>>,
    pub(crate) tasks: Tasks,
    pub(crate) weak: Weak<Self>,
}

impl<K: Key, V: Value> Engine<K, V> {
    pub(crate) fn new(settings: Settings<K, V>) -> Arc<Self> {
        // Enough that threads rarely meet, and that growing one shard is a short pause.
        let shards = (*CORES * 16).next_power_of_two().clamp(128, 1_024);
        #[cfg(test)]
        let shards = if crate::sync::explore::is_exploring() { 2 } else { shards };
        let load_queue = settings.load_queue();
        let Settings { rules, max, weigher, .. } = settings;
        let name = Arc::<str>::from(settings.name);
        let clock = Clock::new();
        let budget = max.map(|max| Box::new(Budget::new(max, weigher.is_some())));
        tracing::debug!(table = &*name, max, "table built");
        Arc::new_cyclic(|weak| Self {
            map: DashMap::with_hasher_and_shard_amount(RandomState::default(), shards),
            shards: (0..shards).map(|_| Shard::new()).collect(),
            closed_turnstiles: AtomicUsize::new(0),
            counters: Counters::new(*CORES),
            rules: rules.prepared(&clock),
            clock,
            expirer: Expirer::new(name.clone(), clock, settings.expiry_workers),
            earliest_due: AtomicU64::new(NEVER),
            events: Hub::new(name.clone(), settings.event_buffer),
            budget: budget.map_or_else(OnceLock::new, OnceLock::from),
            weigher,
            tagging: settings.tags_by.map(|tags_of| Tagging { tags_of, log: Arc::default() }),
            hidden_weight: AtomicU64::new(0),
            has_unseated: AtomicBool::new(max.is_none()),
            resizes_running: AtomicUsize::new(0),
            is_shared: settings.is_shared,
            loading: settings.loading,
            load_queue,
            compute_turns: OnceLock::new(),
            attached: OnceLock::new(),
            tasks: Tasks::new(settings.runtime),
            weak: weak.clone(),
            name,
        })
    }

    #[inline]
    pub(crate) fn hash(&self, key: impl Hash) -> KeyHash {
        KeyHash::fold(self.map.hasher().hash_one(key))
    }

    #[inline]
    pub(super) fn shard_of(&self, hash: KeyHash) -> usize {
        self.map.determine_shard(hash.wide() as usize)
    }

    /// Its address, which a load's `Weak` keeps from being reused.
    pub(crate) fn id(&self) -> usize {
        self.weak.as_ptr().addr()
    }

    pub(crate) fn shard_numbers(&self) -> Range<usize> {
        0..self.shards.len()
    }

    #[inline(always)]
    pub(super) fn read_shard(&self, shard: usize) -> RwLockReadGuard<'_, Entries<K, V>> {
        if self.closed_turnstiles.load(Relaxed) != 0 && self.shards[shard].turnstile.is_locked() {
            drop(self.shards[shard].turnstile.try_lock_for(READER_PATIENCE));
        }
        #[cfg(test)]
        crate::sync::explore::wait_while(|| self.map.shards()[shard].is_locked_exclusive());
        self.map.shards()[shard].read()
    }

    /// Sends the events that are staged anywhere.
    pub(crate) fn flush_events(&self) {
        let outboxes = self.shards.iter().filter_map(|shard| shard.outbox.get());
        outboxes.for_each(|outbox| self.events.flush(outbox));
    }

    pub(crate) fn outbox_of(&self, hash: KeyHash) -> &Outbox<K, V> {
        self.shards[self.shard_of(hash)].outbox()
    }

    #[inline]
    pub(crate) fn limits(&self, expiry: Expiry, key: &K, value: &V) -> Limits {
        self.rules.limits(expiry, key, value, &self.clock)
    }

    pub(crate) fn weigh(&self, key: &K, value: &V) -> u64 {
        self.weigher.as_ref().map_or(1, |weigher| weigher(key, value))
    }

    pub(crate) fn weight(&self) -> u64 {
        match self.budget.get().filter(|_| self.weigher.is_some()) {
            Some(budget) => budget.total().saturating_sub(self.hidden_weight.load(Relaxed)),
            None => self.counters.len() as u64,
        }
    }

    pub(crate) fn describe(&self, slot: &Slot<V>) -> Entry<V> {
        slot.meta.describe(slot.value.clone(), &self.clock)
    }

    /// Reads a live entry, and counts a hit or a miss.
    #[inline]
    pub(crate) fn access<R>(
        &self,
        key: impl Query<K>,
        read: impl FnOnce(&Slot<V>, Tick) -> R,
    ) -> Option<R> {
        let hash = self.hash(key);
        let entries = self.read_shard(self.shard_of(hash));
        if let Some((_, slot)) = entries.get(hash.wide(), is_key(hash, key)) {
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
            drop(entries);
            self.reap_hash(hash);
        }
        self.counters.add(Counter::Misses, 1);
        None
    }

    /// Reads a live entry, and changes nothing.
    pub(crate) fn look<R>(
        &self,
        key: impl Query<K>,
        read: impl FnOnce(&Slot<V>, Tick) -> R,
    ) -> Option<R> {
        let hash = self.hash(key);
        let entries = self.read_shard(self.shard_of(hash));
        let slot = entries.get(hash.wide(), is_key(hash, key))?.1.get();
        let now = self.clock.now();
        slot.meta.is_live(now).then(|| read(slot, now))
    }

    #[inline]
    pub(crate) fn is_old(&self, slot: &Slot<V>, now: Tick) -> bool {
        slot.meta.created() + self.loading.refresh_after <= now
    }

    /// Whether a hit should try to start a refresh. A key state means that one is running or
    /// paused, and a pause that has ended makes its shard due.
    #[inline]
    pub(crate) fn wants_refresh(&self, slot: &Slot<V>, now: Tick) -> bool {
        let is_shard_due = || self.shards[self.shard_of(slot.hash)].due.load(SeqCst) <= now;
        self.is_old(slot, now) && (!slot.meta.has_key_state() || is_shard_due())
    }
}

/// A table of any key and value types.
pub(crate) trait Measured: Any + Send + Sync {
    fn info(&self, name: &str) -> TableInfo;

    /// No steps for a shared table's copies, which the store would only give again.
    fn invalidate_local_tag(self: Arc<Self>, tag: &str) -> Steps;

    #[cfg(feature = "metrics")]
    fn counters(&self) -> &Counters;
}

impl<K: Key, V: Value> Measured for Engine<K, V> {
    fn info(&self, name: &str) -> TableInfo {
        let (len, stats) = (self.counters.len(), self.counters.snapshot());
        TableInfo { name: name.into(), len, weight: self.weight(), stats }
    }

    fn invalidate_local_tag(self: Arc<Self>, tag: &str) -> Steps {
        match self.is_shared {
            true => Box::new(std::iter::empty()),
            false => Box::new(Self::invalidate_tag(self, tag.to_string(), |_, _| {})),
        }
    }

    #[cfg(feature = "metrics")]
    fn counters(&self) -> &Counters {
        &self.counters
    }
}
