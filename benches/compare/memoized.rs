//! Hits of a memoized function, beside `get` and the macros of `cached`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cached::{cached, concurrent_cached};

use crate::caches::{Cache, TTL};
use crate::rounds::compare;
use crate::speed::{KEYS, ROOM};
use crate::workload::{Work, Workload};

const ROUNDS: usize = 45;

/// The runs of all three bodies.
static RUNS: AtomicU64 = AtomicU64::new(0);

fn body(key: u64) -> u64 {
    RUNS.fetch_add(1, Relaxed);
    key
}

#[ebbcache::memoize(max_entries = ROOM, expiry = TTL)]
async fn ours(key: u64) -> u64 {
    body(key)
}

#[cached(max_size = 200_000, ttl_secs = 600)]
async fn with_one_lock(key: u64) -> u64 {
    body(key)
}

#[concurrent_cached(max_size = 200_000, ttl_secs = 600)]
async fn with_shards(key: u64) -> u64 {
    body(key)
}

macro_rules! calls {
    ($name:ident, $function:ident) => {
        #[derive(Clone)]
        struct $name;

        impl Cache<u64, u64> for $name {
            #[inline]
            async fn read(&self, key: &u64) -> Option<u64> {
                Some($function(*key).await)
            }

            async fn write(&self, _: u64, _: u64) {
                unreachable!("every read finds a value");
            }
        }
    };
}

calls!(Memoize, ours);
calls!(Cached, with_one_lock);
calls!(ConcurrentCached, with_shards);

pub fn run() {
    println!("\nMemoized functions, on two threads");
    let load = Workload::numbers(2, KEYS);
    let entrants = vec![
        load.entrant("memoize", Memoize, Work::Get),
        load.entrant("get", ours::table().clone(), Work::Get),
        load.entrant("cached", Cached, Work::Get),
        load.entrant("concurrent_cached", ConcurrentCached, Work::Get),
    ];
    let warming = RUNS.load(Relaxed);
    compare("millions of hits a second", ROUNDS, entrants);
    println!("{} of those calls missed", RUNS.load(Relaxed) - warming);
}
