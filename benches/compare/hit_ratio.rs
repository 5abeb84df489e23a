//! Hit ratios on trace files: one thread, a cold start, get, and set on a miss.

use std::collections::BTreeSet;
use std::path::Path;

use ebbcache::{BoxError, Expiry};

use crate::caches::{Cache, moka, ours, quick};
use crate::workload::runtime;
use crate::{chart, trace};

const NAMES: [&str; 5] = ["ebbcache", "moka", "quick_cache", "LRU", "optimum"];
/// Capacities, in percent of a trace's distinct keys.
pub const SIZES: [u64; 3] = [1, 5, 20];

type Ratios = [f64; NAMES.len()];

/// Shows `visit` each trace's name, its requests and its number of distinct keys.
pub fn each_trace(folder: &Path, mut visit: impl FnMut(&str, &[u64], u64)) -> Result<(), BoxError> {
    let listing =
        folder.read_dir().map_err(|error| format!("cannot read {}: {error}", folder.display()))?;
    let mut paths = listing.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(|path| {
        path.extension()
            .is_some_and(|end| end.eq_ignore_ascii_case("gz") || end.eq_ignore_ascii_case("txt"))
    });
    paths.sort();
    if paths.is_empty() {
        return Err(format!("{} has no .txt or .gz file", folder.display()).into());
    }

    for path in &paths {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let requests = trace::read(path)?;
        let distinct = requests.iter().max().map_or(0, |last| last + 1);
        visit(name.trim_end_matches(".gz").trim_end_matches(".txt"), &requests, distinct);
    }
    Ok(())
}

pub fn run(folder: &Path, chart: Option<&Path>) -> Result<(), BoxError> {
    println!(
        "{:<22}{:>9}{}",
        "trace",
        "capacity",
        NAMES.map(|name| format!("{name:>13}")).concat()
    );
    let print = |name: &str, capacity: &str, ratios: Ratios| {
        println!(
            "{name:<22}{capacity:>9}{}",
            ratios.map(|ratio| format!("{ratio:>13.2}")).concat()
        );
    };
    let (mut rows, mut all) = (Vec::new(), Vec::new());
    each_trace(folder, |name, requests, distinct| {
        let cells = SIZES.map(|percent| {
            let capacity = (distinct * percent / 100).max(100);
            let ratios = runtime(0).block_on(measure(requests, distinct as usize, capacity));
            print(name, &capacity.to_string(), ratios);
            ratios
        });
        rows.push((name.into(), NAMES.into_iter().zip(mean(&cells)).collect()));
        all.extend(cells);
    })?;
    print("mean", "", mean(&all));
    rows.push(("mean".into(), NAMES.into_iter().zip(mean(&all)).collect()));
    chart.map_or(Ok(()), |path| {
        chart::draw(path, "Hit ratio in percent, mean of three capacities", &rows)
    })
}

fn mean(cells: &[Ratios]) -> Ratios {
    std::array::from_fn(|column| {
        cells.iter().map(|cell| cell[column]).sum::<f64>() / cells.len() as f64
    })
}

async fn measure(requests: &[u64], distinct: usize, capacity: u64) -> Ratios {
    let (moka, next_uses) = (moka(capacity, false), next_uses(requests, distinct));
    let hits = [
        replay(&ours(capacity, Expiry::NEVER), requests, capacity, async || {}).await,
        replay(&moka, requests, capacity, async || moka.run_pending_tasks().await).await,
        replay(&quick(capacity), requests, capacity, async || {}).await,
        simulate(requests, distinct, capacity, |time| time),
        simulate(requests, distinct, capacity, |time| usize::MAX - next_uses[time]),
    ];
    hits.map(|hits| hits as f64 * 100.0 / requests.len() as f64)
}

/// moka holds more than its capacity until its upkeep runs, so that runs at each 1% of inserts.
async fn replay(
    cache: &impl Cache<u64, ()>,
    requests: &[u64],
    capacity: u64,
    upkeep: impl AsyncFn(),
) -> usize {
    let mut misses = 0;
    for key in requests {
        if cache.read(key).await.is_none() {
            cache.write(*key, ()).await;
            misses += 1;
            if misses % (capacity as usize / 100) == 0 {
                upkeep().await;
            }
        }
    }
    requests.len() - misses
}

/// The hits of a policy that ranks a key at each request, and evicts the lowest rank.
fn simulate(
    requests: &[u64],
    distinct: usize,
    capacity: u64,
    rank_at: impl Fn(usize) -> usize,
) -> usize {
    let (mut held, mut ranks, mut hits) = (BTreeSet::new(), vec![0; distinct], 0);
    for (time, key) in requests.iter().map(|key| *key as usize).enumerate() {
        if held.remove(&(ranks[key], key)) {
            hits += 1;
        } else if held.len() as u64 == capacity {
            held.pop_first();
        }
        ranks[key] = rank_at(time);
        held.insert((ranks[key], key));
    }
    hits
}

/// For each request, when its key is next asked for.
fn next_uses(requests: &[u64], distinct: usize) -> Vec<usize> {
    let (mut upcoming, mut next) = (vec![usize::MAX; distinct], vec![0; requests.len()]);
    for (time, key) in requests.iter().enumerate().rev() {
        next[time] = std::mem::replace(&mut upcoming[*key as usize], time);
    }
    next
}
