//! Misses from many callers, with and without merging.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use ebbcache::{BatchLoader, BoxError, LoadingTable, Table, async_trait};

use crate::loading::time_reads;
use crate::rounds::{Entrant, compare};
use crate::speed::ROUNDS;
use crate::workload::runtime;

const WINDOW: Duration = Duration::from_millis(1);
const QUERY: Duration = Duration::from_millis(5);

struct Source {
    delay: Option<Duration>,
    queries: Arc<AtomicU64>,
}

#[async_trait]
impl BatchLoader<u64, u64> for Source {
    async fn load_many(&self, keys: &[u64]) -> Result<HashMap<u64, u64>, BoxError> {
        self.queries.fetch_add(1, Relaxed);
        if let Some(delay) = self.delay {
            tokio::time::sleep(delay).await;
        }
        Ok(keys.iter().map(|key| (*key, *key)).collect())
    }
}

fn table(window: Duration, delay: Option<Duration>) -> (LoadingTable<u64, u64>, Arc<AtomicU64>) {
    let queries = Arc::<AtomicU64>::default();
    let source = Source { delay, queries: queries.clone() };
    (Table::builder().batch_window(window).batch_loader(source).build(), queries)
}

fn with_and_without(title: &str, measure: impl Fn(Duration) -> f64) {
    let entrants: Vec<Entrant> = vec![
        ("merged", Box::new(|| measure(WINDOW))),
        ("unmerged", Box::new(|| measure(Duration::ZERO))),
    ];
    compare(title, ROUNDS, entrants);
}

pub fn run() {
    println!("\nA batch loader, on two threads");
    let (runtime, most) = (runtime(2), AtomicU64::new(0));
    with_and_without("queries for 1,000 callers", |window| {
        let (table, queries) = table(window, Some(QUERY));
        time_reads(&runtime, table, 1_000, 1, 1);
        most.fetch_max(if window.is_zero() { 0 } else { queries.load(Relaxed) }, Relaxed);
        queries.load(Relaxed) as f64
    });
    println!("at most {} merged queries in a round", most.load(Relaxed));
    with_and_without("ms for 1,000 callers, 5 ms query", |window| {
        1e3 * time_reads(&runtime, table(window, Some(QUERY)).0, 1_000, 1, 1)
    });
    with_and_without("µs for a lone miss, instant query", |window| {
        1e6 * time_reads(&runtime, table(window, None).0, 1, 10_000, 0) / 10_000.0
    });
}
