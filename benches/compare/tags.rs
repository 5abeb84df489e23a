//! What tags cost a local table.

use std::time::Instant;

use ebbcache::Table;

use crate::caches::{TTL, ours};
use crate::rounds::{Entrant, compare};
use crate::speed::{KEYS, ROOM};
use crate::workload::{Work, Workload};

const ROUNDS: usize = 45;
const ENTRIES_PER_TAG: u64 = 100;

fn tagged(room: u64, tags: u64) -> Table<u64, u64> {
    let builder = Table::builder().max_entries(room).expiry(TTL);
    builder.tags_by(move |key: &u64, _| [(key % tags).to_string()]).build()
}

fn among(name: &'static str, size: u64) -> Entrant<'static> {
    let tags = size / ENTRIES_PER_TAG;
    let (table, mut turns) = (tagged(size, tags), 0..tags);
    (0..size).for_each(|key| _ = table.sync().set(key, key));
    let round = move || {
        let (tag, began) = (turns.next().unwrap(), Instant::now());
        table.sync().invalidate_tag(&tag.to_string());
        let took = began.elapsed();
        assert_eq!(table.len() as u64, size - ENTRIES_PER_TAG);
        (tag..size).step_by(tags as usize).for_each(|key| _ = table.sync().set(key, key));
        took.as_secs_f64() * 1e6
    };
    (name, Box::new(round))
}

pub fn run() {
    println!("\nTags, on two threads");
    let load = Workload::numbers(2, KEYS);
    for (title, work) in [
        ("millions of hits a second", Work::Get),
        ("millions of overwrites a second", Work::Overwrite),
    ] {
        let entrants = vec![
            load.entrant("no tags", ours(ROOM, TTL), work),
            load.entrant("a tag each", tagged(ROOM, 1_000), work),
        ];
        compare(title, ROUNDS, entrants);
    }
    let entrants = vec![among("among a million", 1_000_000), among("among 10,000", 10_000)];
    compare("microseconds to invalidate 100", ROUNDS, entrants);
}
