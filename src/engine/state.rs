//! What a table's handles share.

use std::hash::{BuildHasher, Hash};
use std::iter::from_fn;
use std::ops::{Deref, Range};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, OnceLock, Weak};

use dashmap::DashMap;
use foldhash::fast::RandomState;

use super::bytes;
use super::key_locks::{KeyLock, KeyLocks};
use super::peers::{Link, Peers};
use super::settings::{LoadSettings, Settings, ShareOf};
use super::shard::Shard;
use super::slot::Slot;
use super::sweeps::Sweeps;
use super::trust::Trust;
use super::waiting_loads::WaitingLoads;
use crate::clock::{Clock, NEVER};
use crate::events::{Host, Hub, Outbox, Reviewer};
use crate::eviction::{Budget, Share};
use crate::expiry::{Expirer, Limits, Metadata, Rules};
use crate::hash::KeyHash;
use crate::pace::{Steps, finishing};
use crate::stalls::Stalls;
use crate::stats::Counters;
use crate::sync::{AtomicBool, AtomicU64, AtomicUsize, LockGroup, Mutex, PerThread};
use crate::tags::{Invalidating, Label, Tagging};
use crate::tasks::Tasks;
use crate::{Entry, Expiry, Key, TableInfo, Value};

static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

/// A table that is built to hold no more than this has a quarter of the usual shards. That saves
/// 18 KB, and slows the hits of two busy threads by a tenth.
const SMALL_TABLE: u64 = 1_024;

/// Enough that threads rarely meet, and that growing one shard is a short pause. Each costs about
/// 600 B once it is in use, which is most of a small table's memory.
fn shards_for(max_entries: Option<u64>) -> usize {
    let usual = (*CORES * 16).next_power_of_two().clamp(128, 1_024);
    if max_entries.is_some_and(|max| max <= SMALL_TABLE) { usual / 4 } else { usual }
}

/// It is aligned to keep its fields off the cache line of its reference counts, which loads write.
#[repr(align(128))]
pub(crate) struct Engine<K, V> {
    pub(crate) name: Arc<str>,
    /// Searched shard by shard with our own hash, so its keyed methods would find nothing.
    pub(crate) map: DashMap<K, Slot<V>, RandomState>,
    pub(super) shards: Box<[Shard<K, V>]>,
    /// The locks of its shards and its events.
    pub(crate) locks: LockGroup,
    pub(super) retain_turns: LockGroup,
    /// While it is 0, a reader need not fetch its shard's turnstile from memory.
    pub(super) closed_turnstiles: AtomicUsize,
    pub(crate) trust: Trust,
    pub(crate) clock: Clock,
    pub(crate) counters: Counters,
    pub(crate) tracks_access: bool,
    pub(crate) rules: Rules<K, V>,
    pub(super) expirer: Arc<Expirer>,
    /// No later than the first shard is due, so that a writer can rule them all out at once.
    pub(super) earliest_due: AtomicU64,
    pub(crate) events: Arc<Hub<K, V>>,
    pub(super) budget: OnceLock<Box<Budget>>,
    share_of: Option<ShareOf<K, V>>,
    /// Its budget is in bytes.
    pub(super) counts_bytes: bool,
    pub(crate) tagging: Option<Tagging<K, V>>,
    /// The part of the budget that key states take, which `weight` shows only in bytes.
    pub(super) hidden_weight: AtomicU64,
    /// The table was built with no budget, and no `resize` has yet given all its entries
    /// reservations.
    pub(super) lacks_reservations: AtomicBool,
    pub(super) resizes_running: AtomicUsize,
    pub(super) sweeps: Sweeps,
    pub(crate) loading: LoadSettings,
    /// `None` if no load ever waits.
    pub(crate) load_queue: Option<Arc<dyn WaitingLoads>>,
    pub(crate) stalls: Arc<Stalls>,
    pub(crate) key_locks: KeyLocks<K>,
    /// It is there if the table is linked.
    pub(crate) peers: OnceLock<Box<Peers<K>>>,
    attached: Mutex<Vec<Arc<dyn Send + Sync>>>,
    pub(crate) tasks: Tasks,
    pub(crate) weak: Weak<Self>,
    tethers: PerThread<Arc<Tether<K, V>>>,
}

/// What a load keeps of its table, without keeping it alive. Each thread has its own, since they
/// would all contend for the engine's reference counts.
#[repr(align(128))]
pub(crate) struct Tether<K, V> {
    pub(crate) engine: Weak<Engine<K, V>>,
    pub(crate) name: Arc<str>,
    pub(crate) clock: Clock,
    pub(crate) counters: Counters,
}

impl<K: Key, V: Value> Engine<K, V> {
    pub(crate) fn new(
        mut settings: Settings<K, V>,
        stalls: Arc<Stalls>,
        load_queue: Option<Arc<dyn WaitingLoads>>,
    ) -> Arc<Self> {
        let shards = shards_for(settings.max_entries);
        #[cfg(test)]
        let shards = if crate::sync::explore::is_exploring() { 2 } else { shards };
        let budget = settings.budget().map(Box::new);
        let counts_bytes = settings.max_bytes.is_some();
        let share_of = settings.take_share_of();
        let name = Arc::<str>::from(settings.name);
        let clock = Clock::new();
        let locks = LockGroup::new();
        let max = budget.as_ref().map(|budget| budget.max());
        tracing::debug!(table = &*name, max, "table built");
        Arc::new_cyclic(|weak: &Weak<Self>| Self {
            map: DashMap::with_hasher_and_shard_amount(RandomState::default(), shards),
            shards: (0..shards).map(|_| Shard::new()).collect(),
            locks,
            retain_turns: LockGroup::new(),
            closed_turnstiles: AtomicUsize::new(0),
            trust: Trust::new(),
            counters: Counters::new(*CORES),
            tracks_access: settings.tracks_access,
            rules: settings.rules.prepared(&clock),
            clock,
            expirer: Expirer::new(name.clone(), clock, settings.expiry_workers),
            earliest_due: AtomicU64::new(NEVER),
            events: Hub::new(
                Host::new(name.clone(), clock, locks, weak.clone()),
                settings.event_buffer,
                shards,
            ),
            budget: budget.map_or_else(OnceLock::new, OnceLock::from),
            share_of,
            counts_bytes,
            tagging: settings.tags_by.map(|tags_of| Tagging { tags_of, log: Arc::default() }),
            hidden_weight: AtomicU64::new(0),
            lacks_reservations: AtomicBool::new(max.is_none()),
            resizes_running: AtomicUsize::new(0),
            sweeps: Sweeps::default(),
            loading: settings.loading,
            load_queue,
            stalls,
            key_locks: KeyLocks::new(),
            peers: OnceLock::new(),
            attached: Mutex::default(),
            tasks: Tasks::new(settings.runtime),
            weak: weak.clone(),
            tethers: PerThread::default(),
            name,
        })
    }

    /// Keeps a part of a higher layer for as long as any handle lives, plain ones included.
    pub(crate) fn attach(&self, part: Arc<dyn Send + Sync>) {
        self.attached.lock().push(part);
    }

    #[inline]
    pub(crate) fn hash(&self, key: impl Hash) -> KeyHash {
        KeyHash::fold(self.map.hasher().hash_one(key))
    }

    #[inline]
    pub(crate) fn shard_of(&self, hash: KeyHash) -> usize {
        self.map.determine_shard(hash.wide() as usize)
    }

    /// Its address, which a load's `Weak` keeps from being reused.
    pub(crate) fn id(&self) -> usize {
        self.weak.as_ptr().addr()
    }

    pub(crate) fn tether(&self) -> Arc<Tether<K, V>> {
        let Self { weak, name, clock, counters, .. } = self;
        let make = || Tether {
            engine: weak.clone(),
            name: name.clone(),
            clock: *clock,
            counters: counters.clone(),
        };
        self.tethers.get_or_init(|| Arc::new(make())).clone()
    }

    pub(crate) fn key_lock(&self, key: &K) -> impl Deref<Target = Arc<KeyLock>> + Send + Sync {
        self.key_locks.get(key, &self.name, self.locks)
    }

    pub(crate) fn shard_numbers(&self) -> Range<usize> {
        0..self.shards.len()
    }

    /// Serves the filtered subscriptions and watches with what is staged anywhere.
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

    #[inline]
    pub(crate) fn share(&self, key: &K, value: &V) -> Share {
        self.share_of.as_ref().map_or(Share::of(1), |share_of| share_of(key, value))
    }

    /// Adds what an entry's times and tags take, which are known only once it is being written.
    #[inline(always)]
    pub(super) fn full_share(&self, mut share: Share, meta: &Metadata, label: &Label<K>) -> Share {
        if self.counts_bytes {
            let tags = label.as_ref().map_or(0, |(key, tags)| bytes::of_tags(key, tags));
            share.weight = share.weight.saturating_add(tags + meta.heap_bytes() as u64);
        }
        share
    }

    pub(crate) fn weight(&self) -> u64 {
        match self.budget.get().filter(|budget| budget.is_weighted()) {
            Some(budget) if self.counts_bytes => budget.total(),
            Some(budget) => budget.total().saturating_sub(self.hidden_weight.load(Relaxed)),
            None => self.counters.len() as u64,
        }
    }

    pub(crate) fn bound(&self) -> Option<u64> {
        self.budget.get().map(|budget| budget.bound()).filter(|bound| *bound != u64::MAX)
    }

    pub(crate) fn describe(&self, slot: &Slot<V>) -> Entry<V> {
        slot.meta.describe(slot.value.clone(), &self.clock.timeline())
    }
}

impl<K: Key, V: Value> Reviewer for Engine<K, V> {
    fn plan_review(&self) {
        // With no runtime to start on, the expirer would have every later write try again.
        if self.expirer.is_running() || self.tasks.runtime().is_some() {
            self.expirer.wake(&self.weak, &self.tasks);
        }
    }
}

/// A table of any key and value types.
pub(crate) trait Measured: Send + Sync {
    fn info(&self, name: &str) -> TableInfo;

    /// `None` for a table with no tags.
    fn begin_tag(&self, tag: &str) -> Option<Invalidating>;

    fn remove_tagged(self: Arc<Self>, tag: &str) -> Steps;

    /// `None` unless other nodes are to be told of this tag.
    fn link_for_tag(&self, tag: &str) -> Option<Arc<dyn Link>>;

    fn counters(&self) -> &Counters;
}

/// One invalidation of a tag in all these tables. It is under way in each from now until the steps
/// have been run or dropped. Otherwise one could keep a value that was made from another's entry,
/// just before that left.
pub(crate) fn invalidate_together(tables: Vec<Arc<dyn Measured>>, tag: &str) -> Steps {
    let begin = |table: Arc<dyn Measured>| Some((table.begin_tag(tag)?, table));
    let (under_way, tagged): (Vec<_>, Vec<_>) = tables.into_iter().filter_map(begin).unzip();
    let jobs = Vec::from_iter(tagged.into_iter().map(|table| table.remove_tagged(tag)));
    let mut steps = jobs.into_iter().flatten();
    Box::new(finishing(from_fn(move || {
        let _under_way = &under_way;
        steps.next()
    })))
}

impl<K: Key, V: Value> Measured for Engine<K, V> {
    fn info(&self, name: &str) -> TableInfo {
        let (len, stats) = (self.counters.len(), self.counters.snapshot());
        TableInfo { name: name.into(), len, weight: self.weight(), budget: self.bound(), stats }
    }

    fn begin_tag(&self, tag: &str) -> Option<Invalidating> {
        self.begin_invalidation(tag)
    }

    fn remove_tagged(self: Arc<Self>, tag: &str) -> Steps {
        Box::new(finishing(Self::tag_removal(self, tag.to_string(), |_, _| {})))
    }

    fn link_for_tag(&self, tag: &str) -> Option<Arc<dyn Link>> {
        Engine::link_for_tag(self, tag).cloned()
    }

    fn counters(&self) -> &Counters {
        &self.counters
    }
}
