//! Requests a second.

use std::path::Path;
use std::sync::Arc;

use ebbcache::{BoxError, Event, Events, Expiry, Key, Table, Value};
use futures::future::try_join_all;

use crate::caches::{TTL, TimedQuick, bare, foyer, moka, ours, quick, untracked};
use crate::chart;
use crate::rounds::compare;
use crate::workload::{Work, Workload};

pub const KEYS: u64 = 100_000;
/// Enough that no peer's shard fills up.
pub const ROOM: u64 = 2 * KEYS;
pub const ROUNDS: usize = 15;

const WORKS: [(&str, Work); 3] =
    [("get", Work::Get), ("10% writes", Work::Mix), ("overwrite", Work::Overwrite)];

fn row<K: Key, V: Value>(title: &str, load: &Workload<K, V>, work: Work, idle: bool) -> chart::Row {
    let capacity = if work == Work::Churn { 50_000 } else { ROOM };
    let expiry = if idle { Expiry::idle(TTL) } else { Expiry::ttl(TTL) };
    let mut entrants = vec![
        load.entrant("ebbcache", ours(capacity, expiry), work),
        load.entrant("moka", moka(capacity, idle), work),
        load.entrant("quick_cache", quick(capacity), work),
        load.entrant("quick_cache, timed", TimedQuick(quick(capacity)), work),
        load.entrant("foyer", foyer(capacity), work),
    ];
    if work != Work::Churn {
        entrants.push(load.entrant("DashMap", bare(), work));
    }
    (title.into(), compare(title, ROUNDS, entrants))
}

pub fn headline(chart: Option<&Path>) -> Result<(), BoxError> {
    println!("\nMillions of requests a second, on two threads");
    let load = Workload::numbers(2, KEYS);
    let mut rows = Vec::from(WORKS.map(|(title, work)| row(title, &load, work, false)));
    rows.push(row("churn", &Workload::numbers(2, 4_000_000), Work::Churn, false));
    for (title, work) in WORKS {
        let entrants = vec![
            load.entrant("untracked", untracked(ROOM, TTL.into()), work),
            load.entrant("quick_cache", quick(ROOM), work),
            load.entrant("moka", moka(ROOM, false), work),
        ];
        compare(title, ROUNDS, entrants);
        let entrants = vec![
            load.entrant("bounded", ours(ROOM, TTL), work),
            load.entrant("unbounded", Table::builder().expiry(TTL).build(), work),
        ];
        compare(title, ROUNDS, entrants);
    }
    chart.map_or(Ok(()), |path| {
        chart::draw(path, "Millions of requests a second, two threads", &rows)
    })
}

pub fn variants() {
    fn rows<K: Key, V: Value>(variant: &str, load: &Workload<K, V>, idle: bool) {
        for (title, work) in [WORKS[0], WORKS[2]] {
            row(&format!("{variant}, {title}"), load, work, idle);
        }
    }
    println!("\nMillions of requests a second");
    rows("one thread", &Workload::numbers(1, KEYS), false);
    rows("eight threads", &Workload::numbers(8, KEYS), false);
    rows("current-thread", &Workload::numbers(0, KEYS), false);
    rows("one hot key", &Workload::numbers(2, 1), false);
    rows("idle limit", &Workload::numbers(2, KEYS), true);
    rows("String to Arc", &Workload::new(2, KEYS, |n| format!("user:{n:012}"), Arc::new), false);
}

pub fn listeners() {
    println!("\nMillions of overwrites a second, on two threads that the subscribers share");
    let load = Workload::numbers(2, KEYS);
    let mut tallies = Vec::new();
    let entrants = [("none", 0), ("one", 1), ("eight", 8)].map(|(name, subscribers)| {
        let table = ours(ROOM, TTL);
        let entrant = load.entrant(name, table.clone(), Work::Overwrite);
        let counts = (0..subscribers).map(|_| load.runtime.spawn(tally(table.subscribe())));
        tallies.push((name, Vec::from_iter(counts)));
        entrant
    });
    compare("subscribers", ROUNDS, entrants.into());
    for (name, counts) in tallies.into_iter().filter(|(_, counts)| !counts.is_empty()) {
        let counts = load.runtime.block_on(try_join_all(counts)).expect("no panic");
        let lost: u64 = counts.iter().map(|(_, lost)| lost).sum();
        let sent: u64 = counts.iter().map(|(heard, lost)| heard + lost).sum();
        println!("  {name}: {:.3}% of {sent} events lost", lost as f64 / sent as f64 * 100.0);
    }

    let mut watches = Vec::new();
    let entrants = [("none", 0), ("one", 1), ("100,000", 100_000)].map(|(name, watchers)| {
        let table = ours(ROOM, TTL);
        watches.extend((1..=watchers).map(|n| table.watch(&(KEYS + n))));
        load.entrant(name, table, Work::Overwrite)
    });
    compare("watchers of other keys", ROUNDS, entrants.into());
}

/// Gives the events that were heard and those that were lost, once the table is dropped.
async fn tally(mut events: Events<u64, u64>) -> (u64, u64) {
    let (mut heard, mut lost) = (0, 0);
    while let Some(event) = events.recv().await {
        match event {
            Event::Lagged { missed, .. } => lost += missed,
            _ => heard += 1,
        }
    }
    (heard, lost)
}
