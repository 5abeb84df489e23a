//! Growth and size.

use std::time::Instant;

use crate::caches::{Cache, TTL, bare, moka, ours, quick};
use crate::rounds::{Entrant, compare, percentile};
use crate::workload::{Work, Workload, runtime};

const MILLION: u64 = 1_000_000;

pub fn run() {
    println!("\nMicroseconds for a set while a million entries arrive");
    for (title, share) in [("p99.9", 0.999), ("longest", 1.0)] {
        let entrants: Vec<Entrant> = vec![
            ("ebbcache", Box::new(|| growth(ours(2 * MILLION, TTL), share))),
            ("moka", Box::new(|| growth(moka(2 * MILLION, false), share))),
            ("quick_cache", Box::new(|| growth(quick(2 * MILLION), share))),
            ("DashMap", Box::new(|| growth(bare(), share))),
        ];
        compare(title, 5, entrants);
    }

    println!("\nMillions of requests a second, with a million entries and with ten million");
    let (small, large) = (Workload::numbers(2, MILLION), Workload::numbers(2, 10 * MILLION));
    for (title, work) in [("get", Work::Get), ("overwrite", Work::Overwrite)] {
        let table = || ours(20 * MILLION, TTL);
        let entrants =
            vec![small.entrant("1M", table(), work), large.entrant("10M", table(), work)];
        compare(&format!("ebbcache, {title}"), 15, entrants);
        let entrants = vec![small.entrant("1M", bare(), work), large.entrant("10M", bare(), work)];
        compare(&format!("DashMap, {title}"), 15, entrants);
    }
}

fn growth(cache: impl Cache<u64, u64>, share: f64) -> f64 {
    let mut times = Vec::with_capacity(MILLION as usize);
    runtime(2).block_on(async {
        for key in 0..MILLION {
            let start = Instant::now();
            // The time that a task chooses to give away is not the cache's.
            tokio::task::unconstrained(cache.write(key, key)).await;
            times.push(start.elapsed().as_secs_f64() * 1e6);
        }
    });
    percentile(times, share)
}
