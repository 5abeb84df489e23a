//! Writes under `max_bytes`, beside the same under `max_weight`.

use ebbcache::Table;

use crate::caches::{Cache, TTL};
use crate::rounds::compare;
use crate::speed::{KEYS, ROOM};
use crate::workload::{Work, Workload};

const ROUNDS: usize = 45;
/// Each value stands for about this much heap.
const SIZE: u64 = 1_000;

/// Each write gives its entry another size than it had, most likely.
#[derive(Clone)]
struct Resizing(Table<u64, u64>);

impl Cache<u64, u64> for Resizing {
    async fn read(&self, key: &u64) -> Option<u64> {
        self.0.get(key).await
    }

    async fn write(&self, key: u64, _: u64) {
        self.0.set(key, fastrand::u64(..64)).await;
    }
}

fn tables(room: u64) -> [(&'static str, Table<u64, u64>); 2] {
    let (builder, size) = (|| Table::builder().expiry(TTL), |value: &u64| SIZE + value % 64);
    [
        ("max_bytes", builder().max_bytes(room * SIZE, move |_, it| size(it) as usize).build()),
        ("max_weight", builder().max_weight(room * SIZE, move |_, it| size(it)).build()),
    ]
}

pub fn run() {
    println!("\nBounds in bytes, on two threads");
    let load = Workload::numbers(2, KEYS);
    let entrants = tables(ROOM).map(|(name, table)| load.entrant(name, table, Work::Overwrite));
    compare("millions of overwrites a second", ROUNDS, entrants.into());
    let entrants = tables(ROOM).map(|(name, it)| load.entrant(name, Resizing(it), Work::Overwrite));
    compare("the same, with new sizes", ROUNDS, entrants.into());

    let (load, tables) = (Workload::numbers(2, 4_000_000), tables(50_000));
    let entrants = tables.clone().map(|(name, table)| load.entrant(name, table, Work::Churn));
    compare("millions of requests, with churn", ROUNDS, entrants.into());
    for (name, table) in tables {
        let hit_ratio = table.stats().hit_ratio().unwrap_or(0.0);
        println!("{name} holds {} entries, and hits {hit_ratio:.3} of its reads", table.len());
    }
}
