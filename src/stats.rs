//! Exact counters that cost a hit no locked instruction.
//!
//! Each live thread holds a distinct small number, and owns that stripe of every table.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use crate::sync::Padded;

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
    Removed,
    Expired,
    Evicted,
    Loads,
    LoadErrors,
    LoadMicros,
    StaleServed,
    StoreErrors,
}

type Stripe = Padded<[AtomicU64; Counter::StoreErrors as usize + 1]>;

/// Stripes for the threads that own none.
const SHARED_STRIPES: usize = 4;

pub(crate) struct Counters {
    owned: Box<[Stripe]>,
    shared: Box<[Stripe]>,
}

impl Counters {
    pub(crate) fn new(cores: usize) -> Self {
        let stripes = |count| (0..count).map(|_| Stripe::default()).collect();
        Self { owned: stripes(cores * 2 + 12), shared: stripes(SHARED_STRIPES) }
    }

    #[inline]
    pub(crate) fn add(&self, counter: Counter, amount: u64) {
        self.advance(counter, amount);
    }

    /// Gives the number of hits that this thread's stripe had before.
    #[inline]
    pub(crate) fn count_hit(&self) -> u64 {
        self.advance(Counter::Hits, 1)
    }

    #[inline]
    fn advance(&self, counter: Counter, amount: u64) -> u64 {
        match self.owned.get(THREAD_NUMBER.get()) {
            Some(stripe) => {
                let cell = &stripe.0[counter as usize];
                let before = cell.load(Relaxed);
                cell.store(before.wrapping_add(amount), Relaxed);
                before
            }
            None => self.advance_shared(counter, amount),
        }
    }

    #[inline(never)]
    fn advance_shared(&self, counter: Counter, amount: u64) -> u64 {
        // The first use takes a number. It fails only while the thread is ending.
        let number = NUMBER_LEASE.try_with(|lease| lease.0).unwrap_or(0);
        self.shared[number % SHARED_STRIPES].0[counter as usize].fetch_add(amount, Relaxed)
    }

    fn sum(&self, counter: Counter) -> u64 {
        let stripes = self.owned.iter().chain(&self.shared);
        stripes.fold(0, |sum, stripe| sum.wrapping_add(stripe.0[counter as usize].load(Relaxed)))
    }

    pub(crate) fn len(&self) -> usize {
        // In this order, writes in between make the result too low, never over the budget.
        let added = self.sum(Counter::Added);
        added.saturating_sub(self.sum(Counter::Removed)) as usize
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

const NO_NUMBER: usize = usize::MAX;

thread_local! {
    /// Apart from the lease, since a thread-local with no destructor is faster to read.
    static THREAD_NUMBER: Cell<usize> = const { Cell::new(NO_NUMBER) };
    static NUMBER_LEASE: NumberLease = NumberLease::take();
}

struct Numbers {
    issued: usize,
    returned: BTreeSet<usize>,
}

static NUMBERS: Mutex<Numbers> = Mutex::new(Numbers { issued: 0, returned: BTreeSet::new() });

struct NumberLease(usize);

impl NumberLease {
    fn take() -> Self {
        let mut numbers = NUMBERS.lock().unwrap_or_else(PoisonError::into_inner);
        let number = numbers.returned.pop_first().unwrap_or_else(|| {
            numbers.issued += 1;
            numbers.issued - 1
        });
        THREAD_NUMBER.set(number);
        Self(number)
    }
}

impl Drop for NumberLease {
    fn drop(&mut self) {
        THREAD_NUMBER.set(NO_NUMBER);
        NUMBERS.lock().unwrap_or_else(PoisonError::into_inner).returned.insert(self.0);
    }
}
