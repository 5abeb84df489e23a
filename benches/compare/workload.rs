//! Streams of requests, and the loop that times a cache on them.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbcache::{Key, Value};
use futures::future::try_join_all;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use rand_distr::Zipf;
use tokio::runtime::{Builder, Runtime};

use crate::caches::Cache;
use crate::rounds::Entrant;

const REQUESTS_PER_THREAD: usize = 1 << 21;
const REQUESTS_PER_CLOCK_READ: usize = 1 << 12;
const ROUND: Duration = Duration::from_millis(120);

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Get,
    /// One request in ten is a write.
    Mix,
    Overwrite,
    /// Get, and set on a miss.
    Churn,
}

pub struct Workload<K, V> {
    pub runtime: Runtime,
    pub all_keys: Vec<K>,
    streams: Vec<Arc<[K]>>,
    value: fn(usize) -> V,
}

/// With 0 threads it is a current-thread runtime.
pub fn runtime(threads: usize) -> Runtime {
    let mut builder =
        if threads == 0 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    builder.worker_threads(threads.max(1)).enable_all().build().expect("a runtime")
}

impl Workload<u64, u64> {
    pub fn numbers(threads: usize, keys: u64) -> Self {
        Self::new(threads, keys, |rank| rank, |n| n as u64)
    }
}

impl<K: Key, V: Value> Workload<K, V> {
    /// Each thread draws from `keys` keys, by Zipf's law with exponent 0.99.
    pub fn new(threads: usize, keys: u64, key: fn(u64) -> K, value: fn(usize) -> V) -> Self {
        let zipf = Zipf::new(keys as f64, 0.99).expect("at least one key");
        let stream = |seed| {
            let mut rng = SmallRng::seed_from_u64(seed);
            (0..REQUESTS_PER_THREAD).map(|_| key(rng.sample(zipf) as u64)).collect()
        };
        let streams = (0..threads.max(1) as u64).map(stream).collect();
        Self { runtime: runtime(threads), all_keys: (1..=keys).map(key).collect(), streams, value }
    }

    /// Warms `cache` up. The entrant then gives millions of requests a second.
    pub fn entrant(&self, name: &'static str, cache: impl Cache<K, V>, work: Work) -> Entrant<'_> {
        self.runtime.block_on(async {
            let keys =
                if work == Work::Churn { &self.streams[0][..400_000] } else { &self.all_keys };
            for (n, key) in keys.iter().enumerate() {
                if cache.read(key).await.is_none() {
                    cache.write(key.clone(), (self.value)(n)).await;
                }
            }
        });
        let mut positions = vec![0; self.streams.len()];
        let round = move || {
            let start = Instant::now();
            let tasks = self.streams.iter().zip(&positions).map(|(keys, position)| {
                let value = (self.value)(0);
                self.runtime.spawn(drive(
                    cache.clone(),
                    keys.clone(),
                    value,
                    *position,
                    work,
                    start,
                ))
            });
            let reached = self.runtime.block_on(try_join_all(tasks)).expect("no panic");
            let requests = reached.iter().sum::<usize>() - positions.iter().sum::<usize>();
            positions = reached;
            requests as f64 / start.elapsed().as_secs_f64() / 1e6
        };
        (name, Box::new(round))
    }
}

/// Gives where it stopped.
async fn drive<K: Key, V: Value>(
    cache: impl Cache<K, V>,
    keys: Arc<[K]>,
    value: V,
    from: usize,
    work: Work,
    start: Instant,
) -> usize {
    let mut position = from;
    while start.elapsed() < ROUND {
        let chunk = &keys[position % keys.len()..][..REQUESTS_PER_CLOCK_READ];
        for (n, key) in chunk.iter().enumerate() {
            let writes = work == Work::Overwrite || work == Work::Mix && n % 10 == 0;
            if writes || black_box(cache.read(key).await).is_none() && work == Work::Churn {
                cache.write(key.clone(), value.clone()).await;
            }
        }
        position += chunk.len();
        // A cache that never yields could keep two tasks on one worker.
        tokio::task::yield_now().await;
    }
    position
}
