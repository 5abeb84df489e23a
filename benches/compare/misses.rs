//! Cold misses, with a load that yields once.

use std::convert::Infallible;
use std::sync::Arc;

use ebbcache::{LoadingTable, Table};
use tokio::runtime::Runtime;

use crate::caches::{Cache, Moka, TTL, moka, ours};
use crate::loading::{Source, time_reads};
use crate::rounds::{Entrant, compare};
use crate::speed::{ROOM, ROUNDS, name_of};

/// Reads through `get_or_load`.
#[derive(Clone)]
struct PerCall(Table<u64, u64>, Source);

impl Cache<u64, u64> for PerCall {
    async fn read(&self, &key: &u64) -> Option<u64> {
        let source = self.1.clone();
        self.0.get_or_load(&key, || async move { Ok(source.query(key).await) }).await.ok()
    }

    async fn write(&self, key: u64, value: u64) {
        self.0.set(key, value).await;
    }
}

/// The least that a load in a task can cost: no sharing, no timeout, and no write can revoke it.
#[derive(Clone)]
struct BareTask(Table<u64, u64>, Source);

impl Cache<u64, u64> for BareTask {
    async fn read(&self, &key: &u64) -> Option<u64> {
        if let Some(value) = self.0.get(&key).await {
            return Some(value);
        }
        let source = self.1.clone();
        let value = tokio::spawn(async move { source.query(key).await }).await.ok()?;
        self.write(key, value).await;
        Some(value)
    }

    async fn write(&self, key: u64, value: u64) {
        self.0.set(key, value).await;
    }
}

/// Has `String` keys and `Arc` values.
#[derive(Clone)]
struct ByName<C>(C);

async fn query_by_name(name: &str) -> Arc<u64> {
    tokio::task::yield_now().await;
    Arc::new(name["user:".len()..].parse().expect("a number"))
}

impl Cache<u64, u64> for ByName<LoadingTable<String, Arc<u64>>> {
    async fn read(&self, key: &u64) -> Option<u64> {
        Some(*self.0.get(&name_of(*key)).await.ok()??)
    }

    async fn write(&self, key: u64, value: u64) {
        self.0.set(name_of(key), value.into()).await;
    }
}

impl Cache<u64, u64> for ByName<Moka<String, Arc<u64>>> {
    async fn read(&self, key: &u64) -> Option<u64> {
        let name = name_of(*key);
        let load = async { Ok::<_, Infallible>(query_by_name(&name).await) };
        Some(*self.0.try_get_with_by_ref(&name, load).await.ok()?)
    }

    async fn write(&self, key: u64, value: u64) {
        self.0.insert(name_of(key), value.into()).await;
    }
}

/// Millions of misses a second, from 100 callers with keys of their own.
fn cold<'a, C: Cache<u64, u64>>(
    name: &'static str,
    runtime: &'a Runtime,
    new: impl Fn() -> C + 'a,
) -> Entrant<'a> {
    (name, Box::new(move || 0.1 / time_reads(runtime, new(), 100, 1_000, 1_000)))
}

pub fn run() {
    println!("\nMillions of cold misses a second, on two threads");
    let (runtime, source) = (&crate::workload::runtime(2), Source::default());
    let entrants = vec![
        cold("moka", runtime, || source.behind_moka()),
        cold("ebbcache", runtime, || source.behind_ours()),
        cold("tagged", runtime, || source.behind(Table::builder().tags_by(|_, _| ["all"]))),
        cold("limited", runtime, || source.behind(Table::builder().max_concurrent_loads(50))),
        cold("get_or_load", runtime, || PerCall(ours(ROOM, TTL), source.clone())),
        cold("a bare task", runtime, || BareTask(ours(ROOM, TTL), source.clone())),
    ];
    compare("u64", ROUNDS, entrants);

    let by_name = || {
        let load = |name: String| async move { Ok(Some(query_by_name(&name).await)) };
        ByName(Table::builder().max_entries(ROOM).expiry(TTL).loader_fn(load).build())
    };
    let entrants = vec![
        cold("moka", runtime, || ByName(moka::<String, Arc<u64>>(ROOM, false))),
        cold("ebbcache", runtime, by_name),
    ];
    compare("String to Arc", ROUNDS, entrants);
}
