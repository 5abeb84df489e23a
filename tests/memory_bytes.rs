//! `max_bytes` against the heap. It is one test, since the heap is shared by the whole program.

#[path = "support/heap.rs"]
mod heap;

use std::time::{Duration, SystemTime};

use ebbcache::{Builder, Expiry, Key, Table, Value};
use tokio::time::sleep;

const MIB: u64 = 1 << 20;
const TTL: Duration = Duration::from_secs(600);

/// A shard's table doubles at least once between the first and the last, whatever it holds. For
/// more, set `EBBCACHE_BYTES_MIB` to a list such as `4,5,6,7,8,64`.
fn bounds() -> Vec<u64> {
    let list = std::env::var("EBBCACHE_BYTES_MIB").unwrap_or("4,5.5,8".into());
    list.split(',').map(|mib| (mib.parse::<f64>().unwrap() * MIB as f64) as u64).collect()
}

#[tokio::test(start_paused = true)]
async fn a_full_tables_heap_is_near_its_bound() {
    for bound in bounds() {
        values_that_own_nothing(bound).await;
        for (value_bytes, tags) in [(0, 0), (0, 1), (0, 3), (100, 0), (100, 2), (20_000, 3)] {
            strings(bound, value_bytes, tags).await;
        }
        stale_values(bound).await;
        remembered_misses_and_errors(bound).await;
    }
    times_that_do_not_pack(4 * MIB).await;
    values_that_change_size_and_a_resize(8 * MIB).await;
}

/// The least and the most of the heap that is seen, as parts of the bound.
struct Gauge {
    case: String,
    base: isize,
    bound: u64,
    least: f64,
    most: f64,
}

impl Gauge {
    /// The last case's tasks end first, so that what they free is not counted here.
    async fn new(case: impl Into<String>, bound: u64) -> Self {
        sleep(TTL).await;
        Self { case: case.into(), base: heap::live(), bound, least: f64::MAX, most: 0.0 }
    }

    fn read(&mut self, is_full: bool) {
        let share = (heap::live() - self.base) as f64 / self.bound as f64;
        self.most = self.most.max(share);
        if is_full {
            self.least = self.least.min(share);
        }
    }

    /// Adds keys until ten tables' worth have come. It reads the heap after each, and takes the
    /// table for full once it has begun to evict.
    async fn fill<K: Key, V: Value>(&mut self, table: &Table<K, V>, add: impl AsyncFn(u64)) {
        let mut to_fill = None;
        for n in 0.. {
            add(n).await;
            if to_fill.is_none() && n % 16 == 0 && table.weight() > self.bound / 20 * 19 {
                to_fill = Some(n);
            }
            self.read(to_fill.is_some());
            assert!(self.most < 2.0, "{}: it never fills", self.case);
            if to_fill.is_some_and(|to_fill| n > 10 * to_fill) {
                break;
            }
        }
        assert!(table.weight() <= self.bound, "{}: {}", self.case, table.weight());
    }

    fn check(self) {
        let Self { case, bound, least, most, .. } = self;
        println!("{:.1} MiB, {case}: {least:.2} to {most:.2}", bound as f64 / MIB as f64);
        assert!(0.70 <= least && least <= most && most <= 1.15);
    }
}

fn key(n: u64) -> String {
    format!("/ports/{n:024}")
}

fn of_strings(bound: u64) -> Builder<String, Vec<u8>> {
    let heap = |key: &String, value: &Vec<u8>| key.capacity() + value.capacity();
    Table::builder().max_bytes(bound, heap).expiry(TTL)
}

/// All their memory is in hash tables, which double.
async fn values_that_own_nothing(bound: u64) {
    async fn of_size<const BYTES: usize>(bound: u64) {
        let mut gauge = Gauge::new(format!("{BYTES} bytes in place"), bound).await;
        let table = Table::builder().max_bytes(bound, |_, _| 0).expiry(TTL).build();
        gauge.fill(&table, async |n| _ = table.sync().set(n, [0_u8; BYTES])).await;
        gauge.check();
    }
    of_size::<0>(bound).await;
    of_size::<256>(bound).await;
    of_size::<4_096>(bound).await;
}

/// The first tag is the entry's own, the second is shared with a few, and the third with all.
async fn strings(bound: u64, value_bytes: usize, tags: usize) {
    let mut gauge = Gauge::new(format!("{value_bytes}-byte values, {tags} tags"), bound).await;
    let tags_of = move |key: &String, _: &Vec<u8>| {
        [&key[..], &key[..key.len() - 3], "all"].map(String::from).into_iter().take(tags)
    };
    let builder = of_strings(bound);
    let table = if tags == 0 { builder.build() } else { builder.tags_by(tags_of).build() };
    gauge.fill(&table, async |n| _ = table.sync().set(key(n), vec![0; value_bytes])).await;
    gauge.check();
}

async fn stale_values(bound: u64) {
    let mut gauge = Gauge::new("stale values, then their errors", bound).await;
    let builder = of_strings(bound).stale_if_error(100 * TTL).error_backoff(TTL);
    let builder = builder.tags_by(|_, _| ["all"]);
    let table = builder.loader_fn(|_| async { Err("e".repeat(500).into()) }).build();
    let keys = bound / 100;
    for n in 0..keys {
        table.sync().set(key(n), vec![0; 20]);
    }
    sleep(TTL + Duration::from_secs(1)).await;
    assert!(table.is_empty());
    gauge.read(true);
    // The newest first, since those are likely to have been kept.
    for n in (keys - bound / 2_000..keys).rev() {
        _ = table.get(&key(n)).await;
        gauge.read(true);
    }
    assert!(table.stats().stale_served > 100);
    gauge.check();
}

async fn remembered_misses_and_errors(bound: u64) {
    let mut gauge = Gauge::new("remembered misses and errors", bound).await;
    let load = |key: String| async move {
        if key.ends_with('0') { Err("e".repeat(500).into()) } else { Ok(None) }
    };
    let table = of_strings(bound).not_found_ttl(TTL).error_backoff(TTL).loader_fn(load).build();
    gauge.fill(&table, async |n| _ = table.get(&key(n)).await).await;
    gauge.check();
}

async fn times_that_do_not_pack(bound: u64) {
    let mut gauge = Gauge::new("wall-clock deadlines", bound).await;
    let table = Table::builder().max_bytes(bound, |_, _| 0).build();
    let expiry = Expiry::at_system_time(SystemTime::now() + 100 * TTL);
    let add = async |n: u64| {
        if n.is_multiple_of(2) {
            table.sync().set_with(n, n, expiry);
        } else {
            table.sync().set(n, n);
            table.sync().expire(&n, expiry);
        }
    };
    gauge.fill(&table, add).await;
    gauge.check();
}

async fn values_that_change_size_and_a_resize(bound: u64) {
    let mut gauge = Gauge::new("values that change size, and a resize", bound).await;
    let (table, mut keys) = (of_strings(bound).build(), 0..);
    for (round, value_bytes) in [0, 50_000, 0, 500].into_iter().enumerate() {
        for n in keys.by_ref().take(2 * bound as usize / (100 + value_bytes)) {
            table.sync().set(key(n), vec![0; value_bytes]);
            gauge.read(round > 0);
        }
    }
    table.resize(bound / 2).await;
    gauge.bound = bound / 2;
    gauge.read(true);
    gauge.check();
}
