//! The longest waits that unusual loads cause, each at two sizes to show how it grows.

use std::collections::HashMap;
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ebbcache::{BatchLoader, BoxError, Table, async_trait};
use futures::executor::block_on;
use tokio::task::unconstrained;
use tokio::time::timeout;

use crate::caches::TTL;
use crate::rounds::{Entrant, compare};
use crate::workload::runtime;

type Size = (&'static str, u64);

pub fn run() {
    println!("\nMilliseconds");
    row("longest set among readers", [("8", 8), ("2", 2)], set_among_readers);
    row("dropping watches of one key", [("160,000", 160_000), ("16,000", 16_000)], drop_watches);
    let sizes = [("1M", 1_000_000), ("100,000", 100_000)];
    row("longest poll of a cold get_many", sizes, longest_poll_of_get_many);
    row("cancelling two queued batches", sizes, cancel_overlapping_batches);
    row("one set that evicts 90%", sizes, displace_most);
    row(
        "longest set while keys turn over",
        [("10M", 10_000_000), sizes[0]],
        longest_set_in_turnover,
    );
}

fn row(title: &str, sizes: [Size; 2], measure: fn(u64) -> Duration) {
    let entrant = |(name, size): Size| -> Entrant<'static> {
        (name, Box::new(move || measure(size).as_secs_f64() * 1e3))
    };
    compare(title, 3, sizes.map(entrant).into());
}

fn time<T>(work: impl FnOnce() -> T) -> Duration {
    let start = Instant::now();
    black_box(work());
    start.elapsed()
}

/// The readers clone a value of 100 KB. They stop after 3 s, in case the writer starves.
fn set_among_readers(readers: u64) -> Duration {
    let (table, value, is_done) = (Table::new(), vec![1_u8; 100_000], AtomicBool::new(false));
    block_on(table.set(1, value.clone()));
    let end = Instant::now() + Duration::from_secs(3);
    std::thread::scope(|scope| {
        for _ in 0..readers {
            scope.spawn(|| {
                while !is_done.load(Relaxed) && Instant::now() < end {
                    black_box(block_on(table.get(&1)));
                }
            });
        }
        let waits = (0..20).map(|_| {
            std::thread::sleep(Duration::from_millis(10));
            time(|| block_on(table.set(1, value.clone())))
        });
        let longest = waits.max().unwrap_or_default();
        is_done.store(true, Relaxed);
        longest
    })
}

fn drop_watches(count: u64) -> Duration {
    let table = Table::<u8, u8>::new();
    let watches = Vec::from_iter((0..count).map(|_| table.watch(&1)));
    time(|| drop(watches))
}

fn longest_poll_of_get_many(keys: u64) -> Duration {
    let table = Table::builder().loader_fn(|key: u64| async move { Ok(Some(key)) }).build();
    let (mut call, mut longest) = (Box::pin(table.get_many(0..keys)), Duration::ZERO);
    let found = runtime(2).block_on(std::future::poll_fn(|cx| {
        let (start, polled) = (Instant::now(), call.as_mut().poll(cx));
        longest = longest.max(start.elapsed());
        polled
    }));
    assert_eq!(found.expect("no load fails").len() as u64, keys);
    longest
}

struct Stalled;

#[async_trait]
impl BatchLoader<u64, ()> for Stalled {
    async fn load_many(&self, _: &[u64]) -> Result<HashMap<u64, ()>, BoxError> {
        std::future::pending().await
    }
}

/// The second batch waits for half of the first one's keys.
fn cancel_overlapping_batches(keys: u64) -> Duration {
    let table = Table::builder().max_concurrent_loads(1).batch_loader(Stalled).build();
    runtime(0).block_on(async {
        let mut calls =
            [keys..keys + 1, 0..keys, 0..keys / 2].map(|keys| Box::pin(table.get_many(keys)));
        for call in &mut calls {
            timeout(Duration::from_secs(1), call).await.expect_err("the loader never answers");
        }
        time(|| drop(calls))
    })
}

fn displace_most(entries: u64) -> Duration {
    let table = Table::builder().max_weight(entries, |_, weight| *weight).build();
    (0..entries).for_each(|key| _ = block_on(table.set(key, 1)));
    time(|| block_on(table.set(entries, entries * 9 / 10)))
}

/// A full table's keys are all replaced, so that the timers of those that left must be cleared.
fn longest_set_in_turnover(entries: u64) -> Duration {
    let (runtime, table) = (runtime(2), Table::builder().max_entries(entries).expiry(TTL).build());
    let _inside = runtime.enter();
    let set = |key| time(|| block_on(unconstrained(table.set(key, key))));
    (0..entries).for_each(|key| _ = set(key));
    (entries..2 * entries).map(set).max().unwrap_or_default()
}
