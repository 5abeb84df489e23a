//! Requests a second.

use std::path::Path;
use std::sync::Arc;

use ebbcache::{BoxError, Expiry, Key, Table, Value};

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
    rows("String to Arc", &strings(), false);
    idle_beside_plain("get", &Workload::numbers(2, KEYS));
    idle_beside_plain("get, String to Arc", &strings());
}

pub fn name_of(number: u64) -> String {
    format!("user:{number:012}")
}

/// `String` keys and `Arc` values.
pub fn strings() -> Workload<String, Arc<usize>> {
    Workload::new(2, KEYS, name_of, Arc::new)
}

fn idle_beside_plain<K: Key, V: Value>(title: &str, load: &Workload<K, V>) {
    let entrants = vec![
        load.entrant("idle limit", ours(ROOM, Expiry::idle(TTL)), Work::Get),
        load.entrant("TTL", ours(ROOM, TTL), Work::Get),
    ];
    compare(title, 2 * ROUNDS + 1, entrants);
}
