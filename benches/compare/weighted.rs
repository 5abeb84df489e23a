//! Hit ratios of caches that are bounded by weight, by count and by bytes.

use std::path::Path;
use std::sync::Arc;

use ebbcache::{BoxError, Table};
use foldhash::fast::RandomState;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use rand_distr::Pareto;

use crate::caches::{Cache, Moka};
use crate::hit_ratio::{SIZES, each_trace};
use crate::workload::runtime;

const NAMES: [&str; 3] = ["ebbcache", "moka", "quick_cache"];
/// Sizes follow Pareto's law with this least size and shape, up to the largest.
const LEAST_BYTES: f64 = 256.0;
const SHAPE: f64 = 1.2;
const LARGEST_BYTES: f64 = (1 << 20) as f64;

const HOT_KEYS: u64 = 200_000;
const HOT_BYTES: u32 = 100;
/// The hot keys fill a fifth of it.
const HOT_BUDGET: u64 = 5 * HOT_KEYS * HOT_BYTES as u64;
const HOT_READS: u64 = 3_000_000;
const READS_PER_LARGE_ENTRY: u64 = 1_000;
/// The large entries' sizes, in percent of the budget.
const LARGE_SIZES: [f64; 8] = [0.001, 0.01, 0.05, 0.1, 0.5, 1.0, 2.0, 5.0];

/// Each cache's hit ratios in percent: by count, and by bytes.
type Ratios = [[f64; 2]; NAMES.len()];

#[derive(Clone, Copy)]
enum Request {
    /// A get of a key of this size, and a set on a miss.
    Read(u64, u32),
    Set(u64, u32),
}

pub fn run(folder: &Path) -> Result<(), BoxError> {
    println!(
        "{:<22}{:>12}{}",
        "by count / by bytes",
        "budget",
        NAMES.map(|name| format!("{name:>17}")).concat()
    );
    let mut all = Vec::new();
    each_trace(folder, |name, keys, distinct| {
        let (mut rng, law) =
            (SmallRng::seed_from_u64(1), Pareto::new(LEAST_BYTES, SHAPE).expect("a valid law"));
        let sizes =
            Vec::from_iter((0..distinct).map(|_| rng.sample(law).min(LARGEST_BYTES) as u32));
        let requests =
            Vec::from_iter(keys.iter().map(|key| Request::Read(*key, sizes[*key as usize])));
        let mean_size = sizes.iter().map(|size| u64::from(*size)).sum::<u64>() / distinct;
        for entries in SIZES.map(|percent| (distinct * percent / 100).max(100)) {
            let ratios = measure(&requests, entries * mean_size, entries);
            print(name, &(entries * mean_size).to_string(), ratios);
            all.push(ratios);
        }
    })?;
    let mean = |cache: usize, by: usize| {
        all.iter().map(|cell| cell[cache][by]).sum::<f64>() / all.len() as f64
    };
    print("mean", "", std::array::from_fn(|cache| [mean(cache, 0), mean(cache, 1)]));

    println!(
        "\nA hot set, and once in {READS_PER_LARGE_ENTRY} reads a large entry that nobody reads"
    );
    for percent in LARGE_SIZES {
        let requests = hot_set((HOT_BUDGET as f64 * percent / 100.0) as u32);
        print(
            &format!("{percent}% of the budget"),
            &HOT_BUDGET.to_string(),
            measure(&requests, HOT_BUDGET, HOT_KEYS),
        );
    }
    Ok(())
}

fn hot_set(large_bytes: u32) -> Vec<Request> {
    let mut rng = SmallRng::seed_from_u64(1);
    let mut requests = Vec::from_iter((0..HOT_KEYS).map(|key| Request::Set(key, HOT_BYTES)));
    for read in 0..HOT_READS {
        if read % READS_PER_LARGE_ENTRY == 0 {
            requests.push(Request::Set(HOT_KEYS + read, large_bytes));
        }
        requests.push(Request::Read(rng.random_range(..HOT_KEYS), HOT_BYTES));
    }
    requests
}

fn print(name: &str, budget: &str, ratios: Ratios) {
    let cells = ratios.map(|[count, bytes]| format!("{count:>9.2} /{bytes:>6.2}"));
    println!("{name:<22}{budget:>12}{}", cells.concat());
}

/// A value is its own size. About `entries` are expected to fit.
fn measure(requests: &[Request], budget: u64, entries: u64) -> Ratios {
    let ours = Table::builder().max_weight(budget, |_, size: &u32| u64::from(*size)).build();
    let moka = moka::future::Cache::builder().max_capacity(budget).weigher(|_, size: &u32| *size);
    let moka: Moka<u64, u32> = moka.build_with_hasher(RandomState::default());
    let quick = Arc::new(quick_cache::sync::Cache::with_weighter(entries as usize, budget, BySize));
    runtime(0).block_on(async {
        [
            replay(&ours, requests, budget, async || {}).await,
            replay(&moka, requests, budget, async || moka.run_pending_tasks().await).await,
            replay(&quick, requests, budget, async || {}).await,
        ]
    })
}

/// moka holds more than its budget until its upkeep runs, so that runs at each 1% of it.
async fn replay(
    cache: &impl Cache<u64, u32>,
    requests: &[Request],
    budget: u64,
    upkeep: impl AsyncFn(),
) -> [f64; 2] {
    let (mut reads, mut hits, mut written) = ([0.0; 2], [0.0; 2], 0);
    let count = |sums: &mut [f64; 2], size: u32| *sums = [sums[0] + 1.0, sums[1] + f64::from(size)];
    for request in requests {
        let (Request::Read(key, size) | Request::Set(key, size)) = *request;
        if matches!(request, Request::Read(..)) {
            count(&mut reads, size);
            if cache.read(&key).await.is_some() {
                count(&mut hits, size);
                continue;
            }
        }
        cache.write(key, size).await;
        written += u64::from(size);
        if written >= budget / 100 {
            written = 0;
            upkeep().await;
        }
    }
    [0, 1].map(|by| hits[by] * 100.0 / reads[by])
}

#[derive(Clone)]
struct BySize;

impl quick_cache::Weighter<u64, u32> for BySize {
    fn weight(&self, _: &u64, size: &u32) -> u64 {
        u64::from(*size)
    }
}

impl Cache<u64, u32> for Arc<quick_cache::sync::Cache<u64, u32, BySize>> {
    async fn read(&self, key: &u64) -> Option<u32> {
        self.get(key)
    }

    async fn write(&self, key: u64, size: u32) {
        self.insert(key, size);
    }
}
