//! Exact counters, in stripes so that threads rarely write to the same cache line.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crossbeam_utils::CachePadded;

/// A table's counters since it was built. They are exact.
///
/// ```
/// # tokio_test::block_on(async {
/// let table = ebbcache::Table::new();
/// table.set(1, "one").await;
/// table.get(&1).await;
/// table.get(&2).await;
/// let stats = table.stats();
/// assert_eq!((stats.hits, stats.misses, stats.hit_ratio()), (1, 1, Some(0.5)));
/// # });
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Reads and touches that found a live entry.
    pub hits: u64,
    /// Reads and touches that did not.
    pub misses: u64,
    /// Keys handed to a loader.
    pub loads: u64,
    /// Keys whose load failed, panicked or timed out.
    pub load_errors: u64,
    /// Reads answered with a value past its deadline.
    pub stale_served: u64,
    /// Entries that left at their deadline.
    pub expired: u64,
    /// Entries that left to meet the budget.
    pub evicted: u64,
    /// The time that finished loads took, summed over their keys.
    pub load_time: Duration,
    /// Calls to the shared store that failed.
    pub store_errors: u64,
}

impl Stats {
    /// The share of reads that hit, or `None` before the first. [`Stats`] has an example.
    pub fn hit_ratio(&self) -> Option<f64> {
        let reads = self.hits as f64 + self.misses as f64;
        (reads > 0.0).then(|| self.hits as f64 / reads)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Counter {
    Hits,
    Misses,
    Added,
    Deleted,
    Expired,
    Evicted,
    Loads,
    LoadErrors,
    LoadMicros,
    StaleServed,
    StoreErrors,
}

type Stripe = CachePadded<[AtomicU64; Counter::StoreErrors as usize + 1]>;

static THREADS: AtomicUsize = AtomicUsize::new(0);

// It has no destructor, so a table still counts while its thread is ending.
thread_local!(static THREAD_NUMBER: usize = THREADS.fetch_add(1, Relaxed));

/// The number of stripes is a power of two.
pub(crate) struct Counters(Box<[Stripe]>);

impl Counters {
    pub(crate) fn new(cores: usize) -> Self {
        let count = (cores * 2 + 12).next_power_of_two();
        Self((0..count).map(|_| Stripe::default()).collect())
    }

    /// Gives the count that this thread's stripe had before.
    #[inline]
    pub(crate) fn add(&self, counter: Counter, amount: u64) -> u64 {
        let stripe = THREAD_NUMBER.with(|number| number & (self.0.len() - 1));
        self.0[stripe][counter as usize].fetch_add(amount, Relaxed)
    }

    fn sum(&self, counter: Counter) -> u64 {
        let counts = self.0.iter().map(|stripe| stripe[counter as usize].load(Relaxed));
        counts.fold(0, u64::wrapping_add)
    }

    pub(crate) fn len(&self) -> usize {
        // In this order, writes in between make the result too low, never over the budget.
        let added = self.sum(Counter::Added);
        let removed = [Counter::Deleted, Counter::Expired, Counter::Evicted].map(|of| self.sum(of));
        added.saturating_sub(removed.iter().sum()) as usize
    }

    pub(crate) fn snapshot(&self) -> Stats {
        Stats {
            hits: self.sum(Counter::Hits),
            misses: self.sum(Counter::Misses),
            loads: self.sum(Counter::Loads),
            load_errors: self.sum(Counter::LoadErrors),
            stale_served: self.sum(Counter::StaleServed),
            expired: self.sum(Counter::Expired),
            evicted: self.sum(Counter::Evicted),
            load_time: Duration::from_micros(self.sum(Counter::LoadMicros)),
            store_errors: self.sum(Counter::StoreErrors),
        }
    }
}

/// A named table's size and counters. [`Cache`](crate::Cache) has an example.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableInfo {
    /// The name that the cache knows it by.
    pub name: String,
    /// See [`Table::len`](crate::Table::len).
    pub len: usize,
    /// See [`Table::weight`](crate::Table::weight).
    pub weight: u64,
    /// See [`Table::stats`](crate::Table::stats).
    pub stats: Stats,
}
