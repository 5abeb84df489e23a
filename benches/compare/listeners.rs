//! What subscribers and watchers cost a write, and what they hear.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ebbcache::{Event, Events, Key, Table, Value};
use futures::future::try_join_all;
use rustix::time::{ClockId, clock_gettime};
use tokio::task::JoinHandle;

use crate::caches::{TTL, ours, quick};
use crate::rounds::{Entrant, compare, percentile};
use crate::speed::{KEYS, ROOM, ROUNDS, strings};
use crate::workload::{Work, Workload, runtime};

/// Each gives the events that it heard and those that it lost, once its table is dropped.
type Tallies = Vec<JoinHandle<(u64, u64)>>;

pub fn run() {
    println!("\nMillions of overwrites a second, on two threads that the subscribers share");
    let load = Workload::numbers(2, KEYS);
    subscribers("u64", &load);
    subscribers("String to Arc", &strings());
    watchers(&load);
    println!("\nOne writing task and one subscriber, on two threads");
    lone_writer();
    sparse_events();
}

async fn tally<K: Key, V: Value>(mut events: Events<K, V>) -> (u64, u64) {
    let (mut heard, mut lost) = (0, 0);
    while let Some(event) = events.recv().await {
        match black_box(event) {
            Event::Lagged { missed, .. } => lost += missed,
            _ => heard += 1,
        }
    }
    (heard, lost)
}

/// Overwrites of a table that has these subscriptions.
fn heard<'a, K: Key, V: Value>(
    name: &'static str,
    load: &'a Workload<K, V>,
    count: usize,
    subscribe: fn(&Table<K, V>) -> Events<K, V>,
) -> (Entrant<'a>, Tallies) {
    let table = ours(ROOM, TTL);
    let entrant = load.entrant(name, table.clone(), Work::Overwrite);
    let tallies = (0..count).map(|_| load.runtime.spawn(tally(subscribe(&table)))).collect();
    // A subscriber has only its buffer until it first waits.
    std::thread::sleep(Duration::from_millis(50));
    (entrant, tallies)
}

fn print_losses<K, V>(name: &str, load: &Workload<K, V>, tallies: Tallies) {
    let counts = load.runtime.block_on(try_join_all(tallies)).expect("no panic");
    let lost: u64 = counts.iter().map(|(_, lost)| lost).sum();
    let sent: u64 = counts.iter().map(|(heard, lost)| heard + lost).sum();
    println!("  {name}: {:.3}% of {sent} events lost", lost as f64 / sent as f64 * 100.0);
}

fn subscribers<K: Key, V: Value>(title: &str, load: &Workload<K, V>) {
    let mut entrants = vec![
        load.entrant("quick_cache", quick(ROOM), Work::Overwrite),
        load.entrant("none", ours(ROOM, TTL), Work::Overwrite),
    ];
    let audiences = [
        heard("one", load, 1, Table::subscribe),
        heard("eight", load, 8, Table::subscribe),
        heard("one filtered", load, 1, |table| table.subscribe_filtered(65_536, |_| true)),
    ];
    let tallies = audiences.map(|(entrant, tallies)| {
        let name = entrant.0;
        entrants.push(entrant);
        (name, tallies)
    });
    compare(title, ROUNDS, entrants);
    tallies.into_iter().for_each(|(name, tallies)| print_losses(name, load, tallies));
}

fn watchers(load: &Workload<u64, u64>) {
    let mut watches = Vec::new();
    let entrants = [("none", 0), ("one", 1), ("100,000", 100_000)].map(|(name, watchers)| {
        let table = ours(ROOM, TTL);
        watches.extend((1..=watchers).map(|n| table.watch(&(KEYS + n))));
        load.entrant(name, table, Work::Overwrite)
    });
    compare("watchers of other keys", ROUNDS, entrants.into());
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().expect("a time that is not negative")
}

fn lone_writer() {
    let mut load = Workload::numbers(1, KEYS);
    load.runtime = runtime(2);
    let write = |title| {
        let (entrant, tallies) = heard("one", &load, 1, Table::subscribe);
        let (start, used) = (Instant::now(), processor_time());
        compare(title, ROUNDS, vec![entrant]);
        let cores = (processor_time() - used).div_duration_f64(start.elapsed());
        print_losses("one", &load, tallies);
        cores
    };
    println!("  {:.2} cores busy", write("millions of overwrites a second"));

    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| while !black_box(&is_done).load(Relaxed) {});
        write("beside a thread that takes a core");
        is_done.store(true, Relaxed);
    });
}

/// A write each millisecond or so, whose value is the time at which it began.
fn sparse_events() {
    const WRITES: usize = 2_000;
    let (runtime, table) = (runtime(2), ours::<u8, Instant>(ROOM, TTL));
    let mut events = table.subscribe();
    runtime.spawn(async move {
        for _ in 0..WRITES {
            tokio::time::sleep(Duration::from_micros(100)).await;
            table.set(0, Instant::now()).await;
        }
    });
    let reader = runtime.spawn(async move {
        let mut delays = Vec::new();
        while let Some(event) = events.recv().await {
            delays.extend(event.value().map(|written| written.elapsed().as_secs_f64() * 1e6));
        }
        delays
    });
    let delays = runtime.block_on(reader).expect("no panic");
    let [median, p99] = [0.5, 0.99].map(|share| percentile(delays.clone(), share));
    let lost = WRITES - delays.len();
    println!("sparse events: heard after {median:.1} µs, p99 {p99:.1} µs; {lost} of {WRITES} lost");
}
