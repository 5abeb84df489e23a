//! Linked tables beside unlinked ones, on servers that it starts.

mod call_rate;
#[path = "../tests/support/heap.rs"]
mod heap;
#[path = "compare/rounds.rs"]
mod rounds;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/support"]
mod servers {
    pub mod pgbouncer;
    pub mod postgres;
    pub mod process;
    pub mod redis;
}

use std::hint::black_box;
use std::time::{Duration, Instant};

use call_rate::{HOT_KEYS, millis, rate};
use ebbcache::{Store, Table};
use rounds::{compare, percentile};
use servers::{pgbouncer, postgres, redis};
use tokio::runtime::Runtime;
use tokio::time::{sleep, timeout};

const ROUNDS: usize = 31;
const DELETES: usize = 1_000;
const BURST: u64 = 1_000_000;

type Node = Table<u64, u64>;

async fn node(url: &str, name: &str) -> (Store, Node) {
    let store = Store::connect(url).await.unwrap();
    let table = Table::builder().link(&store, name).build();
    (store, table)
}

/// Inits send nothing.
async fn fill(table: &Node, keys: u64) {
    for key in 0..keys {
        table.get_or_init(&key, || async { key }).await;
    }
    assert_eq!(table.len() as u64, keys);
}

fn calls(runtime: &Runtime, url: &str) {
    let ((_, linked), unlinked) = (runtime.block_on(node(url, "hits")), Node::new());
    let tables = [("linked", &linked), ("unlinked", &unlinked)];
    tables.iter().for_each(|(_, table)| runtime.block_on(fill(table, HOT_KEYS)));
    let hits = tables.map(|(name, table)| {
        rate(runtime, name, async |key| assert!(black_box(table.get(&key).await).is_some()))
    });
    compare("million hits a second", ROUNDS, hits.into());
    let sets =
        tables.map(|(name, table)| rate(runtime, name, async |key| _ = table.set(key, key).await));
    compare("million sets a second", ROUNDS, sets.into());
}

async fn delay(store: &str, url: &str) {
    let ((_, here), (_, there)) = tokio::join!(node(url, "delay"), node(url, "delay"));
    let (mut delays, mut lost) = (Vec::new(), 0);
    for _ in 0..DELETES {
        fill(&there, 1).await;
        let mut changes = there.watch(&0);
        // So that a poll is met at any point of its cycle.
        sleep(Duration::from_millis(fastrand::u64(..50))).await;
        let start = Instant::now();
        here.delete(&0).await;
        lost += usize::from(timeout(Duration::from_secs(3), changes.recv()).await.is_err());
        delays.push(millis(start));
    }
    let [median, p99] = [0.5, 0.99].map(|share| percentile(delays.clone(), share));
    println!("delete to drop, {store}: median {median:.2} ms, p99 {p99:.2} ms, {lost} lost");
}

async fn delete_all(table: &Node, is_sync: bool) {
    if is_sync {
        let table = table.clone();
        let thread = std::thread::spawn(move || {
            (0..BURST).for_each(|key| _ = table.sync().delete(&key));
        });
        return tokio::task::spawn_blocking(|| thread.join().unwrap()).await.unwrap();
    }
    for key in 0..BURST {
        table.delete(&key).await;
    }
}

async fn burst(store: &str, url: &str, is_sync: bool) {
    let ((sender, here), unlinked) = (node(url, "burst").await, Node::new());
    let others = futures::future::join_all([(); 3].map(|()| node(url, "burst"))).await;
    for table in others.iter().map(|(_, table)| table).chain([&here, &unlinked]) {
        fill(table, BURST).await;
    }
    let start = Instant::now();
    delete_all(&unlinked, is_sync).await;
    let (unlinked_time, start) = (millis(start), Instant::now());
    delete_all(&here, is_sync).await;
    let returned = millis(start);
    sender.flush().await.unwrap();
    for (store, _) in &others {
        store.catch_up().await.unwrap();
    }
    let heard = millis(start);
    let served = |(_, table): &(_, Node)| (0..BURST).filter(|key| table.contains(key)).count();
    let left: usize = others.iter().map(served).sum();
    let form = if is_sync { "sync" } else { "async" };
    println!(
        "{BURST} {form} deletes, {store}: {returned:.0} ms ({:.1}x unlinked), everywhere after \
         {heard:.0} ms, {left} old entries left",
        returned / unlinked_time
    );
}

/// The table is empty and alone, so that no entry that is freed hides what the burst takes.
fn peak_of_burst(what: &str, table: &Node) {
    let (before, mut peak) = (heap::live(), 0);
    for key in 0..BURST {
        table.sync().delete(&key);
        peak = peak.max(heap::live() - before);
    }
    println!("{BURST} deletes, {what}: peak {:.1} MB", peak as f64 / 1e6);
}

fn main() {
    let runtime = Runtime::new().unwrap();
    let (mut redis_server, database) = (redis::server(&[]), postgres::server(&[], &[]));
    let pooler = pgbouncer::before(&database);
    let redis_url = redis::url(&redis_server);
    calls(&runtime, &redis_url);

    let stores = [
        ("Redis", redis_url.clone()),
        ("PostgreSQL", postgres::url(&database)),
        ("PgBouncer", postgres::url(&pooler)),
    ];
    for (store, url) in &stores {
        runtime.block_on(delay(store, url));
        runtime.block_on(burst(store, url, false));
        runtime.block_on(burst(store, url, true));
        // The other nodes' memory is freed in the background.
        std::thread::sleep(Duration::from_secs(2));
        peak_of_burst(store, &runtime.block_on(node(url, "peak")).1);
    }
    let (_, table) = runtime.block_on(node(&redis_url, "outage"));
    redis_server.stop();
    std::thread::sleep(Duration::from_secs(2));
    peak_of_burst("in an outage", &table);
}
