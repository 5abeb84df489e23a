//! Reads through a loader, beside moka's `try_get_with`.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ebbcache::{Builder, Table};
use futures::future::try_join_all;
use tokio::runtime::Runtime;

use crate::caches::{Cache, Moka, TTL, moka, ours};
use crate::rounds::{Entrant, compare};
use crate::speed::{KEYS, ROOM, ROUNDS};
use crate::workload::{Work, Workload};

#[derive(Clone, Default)]
pub struct Source {
    delay: Option<Duration>,
    queries: Arc<AtomicU64>,
}

impl Source {
    pub async fn query(&self, key: u64) -> u64 {
        self.queries.fetch_add(1, Relaxed);
        match self.delay {
            Some(delay) => tokio::time::sleep(delay).await,
            None => tokio::task::yield_now().await,
        }
        key
    }

    pub fn behind_ours(&self) -> impl Cache<u64, u64> + use<> {
        self.behind(Table::builder())
    }

    pub fn behind(&self, builder: Builder<u64, u64>) -> impl Cache<u64, u64> + use<> {
        let source = self.clone();
        let load = move |key| {
            let source = source.clone();
            async move { Ok(Some(source.query(key).await)) }
        };
        builder.max_entries(ROOM).expiry(TTL).loader_fn(load).build()
    }

    pub fn behind_moka(&self) -> impl Cache<u64, u64> + use<> {
        LoadingMoka(moka(ROOM, false), self.clone())
    }
}

#[derive(Clone)]
struct LoadingMoka(Moka<u64, u64>, Source);

impl Cache<u64, u64> for LoadingMoka {
    async fn read(&self, key: &u64) -> Option<u64> {
        self.0
            .try_get_with(*key, async { Ok::<_, Infallible>(self.1.query(*key).await) })
            .await
            .ok()
    }

    async fn write(&self, key: u64, value: u64) {
        self.0.insert(key, value).await;
    }
}

/// The seconds that `callers` tasks take to read `each` keys apiece, `stride` apart.
pub fn time_reads(
    runtime: &Runtime,
    cache: impl Cache<u64, u64>,
    callers: u64,
    each: u64,
    stride: u64,
) -> f64 {
    let start = Instant::now();
    let tasks = (0..callers).map(|caller| {
        let cache = cache.clone();
        runtime.spawn(async move {
            for key in (caller * stride..).take(each as usize) {
                assert_eq!(cache.read(&key).await, Some(key));
            }
        })
    });
    runtime.block_on(try_join_all(tasks)).expect("no panic");
    start.elapsed().as_secs_f64()
}

pub fn run() {
    println!("\nThrough a loader, on two threads");
    let (load, source) = (Workload::numbers(2, KEYS), Source::default());
    let entrants = vec![
        load.entrant("plain get", ours(ROOM, TTL), Work::Get),
        load.entrant("ebbcache", source.behind_ours(), Work::Get),
        load.entrant("moka", source.behind_moka(), Work::Get),
    ];
    compare("millions of hits a second", ROUNDS, entrants);

    let runtime = &load.runtime;
    let slow = Source { delay: Some(Duration::from_millis(10)), ..Source::default() };
    let entrants: Vec<Entrant> = vec![
        ("ebbcache", Box::new(|| 1e3 * time_reads(runtime, slow.behind_ours(), 1_000, 1, 0))),
        ("moka", Box::new(|| 1e3 * time_reads(runtime, slow.behind_moka(), 1_000, 1, 0))),
    ];
    compare("ms for 1,000 callers, 10 ms load", ROUNDS, entrants);
    println!("{} queries in {} stampedes", slow.queries.load(Relaxed), 2 * ROUNDS);
}
