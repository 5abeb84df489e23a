//! Exact counters, in stripes so that threads rarely write to the same cache line.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use crate::sync::{known_thread_number, thread_number};

/// A table's counters since it was built. They are exact. With the `shared` feature they are
/// `Serialize`.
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
#[cfg_attr(feature = "shared", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// Reads and touches that found a live entry.
    pub hits: u64,
    /// Reads and touches that did not.
    pub misses: u64,
    /// Keys handed to a loader or an init.
    pub loads: u64,
    /// Keys whose load failed, panicked or timed out.
    pub load_errors: u64,
    /// Reads answered with a value past its deadline.
    pub stale_served: u64,
    /// Entries that left at their deadline.
    pub expired: u64,
    /// Entries that left to meet the budget.
    pub evicted: u64,
    /// The time that finished loads took, summed over their keys. Each is timed to 0.1 ms.
    pub load_time: Duration,
    /// Calls to the shared store that failed, and loaded values that it could not take.
    pub store_errors: u64,
    /// Keys that missed in memory, and that the shared store had a value for.
    pub store_hits: u64,
    /// Reads that missed in memory, and that the shared store answered. Several may share a key.
    pub store_served: u64,
    /// Keys that the shared store had no usable value for.
    pub store_misses: u64,
    /// Values in the shared store that did not decode as this table's type.
    pub decode_errors: u64,
    /// Calls on a linked table that invalidated a key, a tag or the table on the other nodes.
    pub invalidations_sent: u64,
    /// Invalidations that a linked table has had from other nodes, where several may arrive as
    /// one, and changed rows that a following table has heard of.
    pub invalidations_heard: u64,
}

impl Stats {
    /// The share of reads that needed no load and found a value, in memory or in a shared table's
    /// store. It is `None` before the first read.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// assert_eq!(table.stats().hit_ratio(), None);
    /// table.set("tide", 4).await;
    /// table.get("tide").await;
    /// table.get("wind").await;
    /// assert_eq!(table.stats().hit_ratio(), Some(0.5));
    /// # });
    /// ```
    pub fn hit_ratio(&self) -> Option<f64> {
        // The counters are not read at one instant.
        self.share_of_reads(self.hits as f64 + self.store_served.min(self.misses) as f64)
    }

    /// The share of reads that hit in memory. Only on a shared table does it differ from
    /// [`hit_ratio`](Self::hit_ratio).
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::new();
    /// table.set("tide", 4).await;
    /// table.get("tide").await;
    /// assert_eq!(table.stats().local_hit_ratio(), Some(1.0));
    /// # });
    /// ```
    pub fn local_hit_ratio(&self) -> Option<f64> {
        self.share_of_reads(self.hits as f64)
    }

    fn share_of_reads(&self, count: f64) -> Option<f64> {
        let reads = self.hits as f64 + self.misses as f64;
        (reads > 0.0).then(|| count / reads)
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
    /// It and those below count work with a store, which is too slow to need stripes.
    StoreErrors,
    StoreHits,
    StoreServed,
    StoreMisses,
    /// Keys that callers have put in the store's queue, and those that they no longer wait for.
    #[cfg(any(feature = "shared", feature = "metrics"))]
    Queued,
    #[cfg(any(feature = "shared", feature = "metrics"))]
    Dequeued,
    InvalidationsSent,
    InvalidationsHeard,
    DecodeErrors,
}

const STRIPED: usize = Counter::StoreErrors as usize;
const UNSTRIPED: usize = Counter::DecodeErrors as usize + 1 - STRIPED;

/// Past 16 counters it would double in size, which a small table feels.
type Stripe = CachePadded<[AtomicU64; STRIPED]>;

/// They serve threads that are ending, or too many to have one each.
const SHARED_STRIPES: usize = 4;

/// A clone counts in the same place.
#[derive(Clone)]
pub(crate) struct Counters {
    /// By the number of the thread that owns each.
    owned: Arc<[Stripe]>,
    shared: Arc<[Stripe; SHARED_STRIPES]>,
    unstriped: Arc<CachePadded<[AtomicU64; UNSTRIPED]>>,
}

impl Counters {
    pub(crate) fn new(cores: usize) -> Self {
        let owned = (0..cores * 2 + 12).map(|_| Stripe::default()).collect();
        Self { owned, shared: Arc::default(), unstriped: Arc::default() }
    }

    #[inline(always)]
    fn unstriped(&self, counter: Counter) -> Option<&AtomicU64> {
        self.unstriped.get((counter as usize).checked_sub(STRIPED)?)
    }

    /// Gives the count that this thread's stripe had before.
    #[inline(always)]
    pub(crate) fn add(&self, counter: Counter, amount: u64) -> u64 {
        if let Some(count) = self.unstriped(counter) {
            return count.fetch_add(amount, Relaxed);
        }
        let Some(stripe) = self.owned.get(known_thread_number()) else {
            return self.add_to_shared(counter, amount);
        };
        // No other thread writes here, and an atomic addition would slow a hot key's hits by 5%.
        let before = stripe[counter as usize].load(Relaxed);
        stripe[counter as usize].store(before.wrapping_add(amount), Relaxed);
        before
    }

    /// On a thread's first count, it also finds the thread a number.
    #[cold]
    fn add_to_shared(&self, counter: Counter, amount: u64) -> u64 {
        self.shared[thread_number() % SHARED_STRIPES][counter as usize].fetch_add(amount, Relaxed)
    }

    fn sum(&self, counter: Counter) -> u64 {
        if let Some(count) = self.unstriped(counter) {
            return count.load(Relaxed);
        }
        let stripes = self.owned.iter().chain(&*self.shared);
        let counts = stripes.map(|stripe| stripe[counter as usize].load(Relaxed));
        counts.fold(0, u64::wrapping_add)
    }

    pub(crate) fn len(&self) -> usize {
        // In this order, writes in between make the result too low, never over the budget.
        let added = self.sum(Counter::Added);
        let removed = [Counter::Deleted, Counter::Expired, Counter::Evicted].map(|of| self.sum(of));
        added.saturating_sub(removed.iter().sum()) as usize
    }

    #[cfg(feature = "metrics")]
    pub(crate) fn queue_depth(&self) -> u64 {
        self.sum(Counter::Queued).saturating_sub(self.sum(Counter::Dequeued))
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
            store_hits: self.sum(Counter::StoreHits),
            store_served: self.sum(Counter::StoreServed),
            store_misses: self.sum(Counter::StoreMisses),
            decode_errors: self.sum(Counter::DecodeErrors),
            invalidations_sent: self.sum(Counter::InvalidationsSent),
            invalidations_heard: self.sum(Counter::InvalidationsHeard),
        }
    }
}

/// A named table's size and counters.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "shared", derive(serde::Serialize))]
#[non_exhaustive]
pub struct TableInfo {
    /// The name that the cache knows it by.
    pub name: String,
    /// See [`Table::len`](crate::Table::len).
    pub len: usize,
    /// See [`Table::weight`](crate::Table::weight).
    pub weight: u64,
    /// See [`Table::budget`](crate::Table::budget).
    pub budget: Option<u64>,
    /// See [`Table::stats`](crate::Table::stats).
    pub stats: Stats,
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::sync::Barrier;

    use scopeguard::{ScopeGuard, guard};

    use super::*;

    #[test]
    fn counts_are_exact_with_more_threads_than_stripes_and_while_threads_end() {
        const THREADS: u64 = 48;
        const EACH: u64 = 100_000;
        type Farewell = ScopeGuard<Arc<Counters>, fn(Arc<Counters>)>;
        thread_local!(static FAREWELL: RefCell<Option<Farewell>> = const { RefCell::new(None) });

        let counters = Arc::new(Counters::new(1));
        let all_alive = Arc::new(Barrier::new(THREADS as usize));
        let threads = Vec::from_iter((0..THREADS).map(|_| {
            let (counters, all_alive) = (counters.clone(), all_alive.clone());
            std::thread::spawn(move || {
                // Set before the first count, so that it outlives the thread's own stripe.
                FAREWELL
                    .set(Some(guard(counters.clone(), |last| _ = last.add(Counter::Misses, 1))));
                counters.add(Counter::Loads, 1);
                all_alive.wait();
                (0..EACH).for_each(|_| _ = counters.add(Counter::Hits, 1));
            })
        }));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        let Stats { hits, misses, loads, .. } = counters.snapshot();
        assert_eq!((hits, misses, loads), (THREADS * EACH, THREADS, THREADS));
    }
}
