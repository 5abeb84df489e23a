//! Loads that run in the caller, and calls that are not async, beside `get` and moka.

use std::future::ready;

use ebbcache::Table;
use foldhash::fast::RandomState;

use crate::caches::{Cache, Moka, TTL, moka, ours};
use crate::loading::time_reads;
use crate::rounds::{Entrant, compare};
use crate::speed::{KEYS, ROOM};
use crate::workload::{Work, Workload};

type Ours = Table<u64, u64>;
type SyncMoka = moka::sync::Cache<u64, u64, RandomState>;

/// More than usual, since the differences are small.
const ROUNDS: usize = 45;
const MISSES: u64 = 50_000;

macro_rules! reads {
    ($name:ident($cache:ty), |$this:ident, $key:ident| $read:expr, $write:expr) => {
        #[derive(Clone)]
        struct $name($cache);

        impl Cache<u64, u64> for $name {
            #[inline]
            async fn read(&self, $key: &u64) -> Option<u64> {
                let $this = &self.0;
                $read
            }

            async fn write(&self, $key: u64, _: u64) {
                let $this = &self.0;
                $write;
            }
        }
    };
}

reads!(Get(Ours), |c, key| c.get(key).await, c.set(key, key).await);
reads!(Init(Ours), |c, key| Some(c.get_or_init(key, || ready(*key)).await), c.set(key, key).await);
reads!(
    TryInit(Ours),
    |c, key| c.get_or_try_init(key, || ready(Ok::<_, String>(*key))).await.ok(),
    c.set(key, key).await
);
reads!(GetOrClaim(Ours), |c, key| c.get_or_claim(key).await.ok(), c.set(key, key).await);
reads!(SyncGet(Ours), |c, key| c.sync().get(key), c.sync().set(key, key));
reads!(
    MokaInit(Moka<u64, u64>),
    |c, key| Some(c.get_with(*key, ready(*key)).await),
    c.insert(key, key).await
);
reads!(MokaSyncGet(SyncMoka), |c, key| c.get(key), c.insert(key, key));

fn sync_moka() -> SyncMoka {
    let builder = moka::sync::Cache::builder().max_capacity(ROOM).time_to_live(TTL);
    builder.build_with_hasher(RandomState::default())
}

pub fn run() {
    println!("\nInits and sync calls, on two threads");
    let (load, table) = (Workload::numbers(2, KEYS), ours(ROOM, TTL));
    let entrants = vec![
        load.entrant("get", Get(table.clone()), Work::Get),
        load.entrant("get_or_init", Init(table.clone()), Work::Get),
        load.entrant("get_or_try_init", TryInit(table.clone()), Work::Get),
        load.entrant("get_or_claim", GetOrClaim(table.clone()), Work::Get),
        load.entrant("moka", MokaInit(moka(ROOM, false)), Work::Get),
    ];
    compare("millions of hits a second", ROUNDS, entrants);

    let entrants = vec![
        load.entrant("sync get", SyncGet(table.clone()), Work::Get),
        load.entrant("get", Get(table), Work::Get),
        load.entrant("moka::sync", MokaSyncGet(sync_moka()), Work::Get),
    ];
    compare("millions of sync hits a second", ROUNDS, entrants);

    for tasks in [1, 2] {
        let (runtime, millions) = (&load.runtime, (tasks * MISSES) as f64 / 1e6);
        let ours = || time_reads(runtime, Init(ours(ROOM, TTL)), tasks, MISSES, MISSES);
        let moka = || time_reads(runtime, MokaInit(moka(ROOM, false)), tasks, MISSES, MISSES);
        let entrants: Vec<Entrant> = vec![
            ("get_or_init", Box::new(|| millions / ours())),
            ("moka", Box::new(|| millions / moka())),
        ];
        compare(&format!("millions of misses a second, {tasks} task"), ROUNDS, entrants);
    }
}
