//! Many threads on one table.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use ebbcache::{Event, Expiry, Table};
use fastrand::Rng;
use futures::future::try_join_all;

use crate::support::*;

async fn on_eight_tasks<F: Future<Output = ()> + Send + 'static>(task: impl Fn(Rng) -> F) {
    try_join_all((0..8).map(|seed| tokio::spawn(task(Rng::with_seed(seed))))).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 8)]
async fn upserts_and_statistics_lose_nothing() {
    let table = Table::new();
    on_eight_tasks(|_| {
        let table = table.clone();
        async move {
            for _ in 0..1_000 {
                table.upsert(1, HOUR, |n| n.map_or(1, |n| n + 1)).await;
                table.touch(&1).await;
            }
        }
    })
    .await;
    assert_eq!((table.stats().hits, table.get(&1).await), (8_000, Some(8_000)));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 8)]
async fn a_subscribers_mirror_equals_the_table() {
    let table = Table::builder().max_entries(150).event_buffer(1 << 19).build();
    let streams = [table.subscribe(), table.subscribe_filtered(usize::MAX, |_| true)];
    on_eight_tasks(|mut rng| {
        let table = table.clone();
        async move {
            for _ in 0..10_000 {
                let (key, value) = (rng.u8(..), rng.u64(..));
                match rng.u16(..1_000) {
                    0 => table.clear().await,
                    1 => table.retain(|_, value| value % 2 == 0).await,
                    2..300 => _ = table.set(key, value).await,
                    300..500 => _ = table.set_with(key, value, ms(value % 3)).await,
                    500..600 => _ = table.expire(&key, Expiry::idle(ms(1))).await,
                    600..700 => _ = table.upsert(key, ms(1), |_| value).await,
                    700..800 => _ = table.delete(&key).await,
                    _ => _ = table.get_or_load(&key, move || async move { Ok(value) }).await,
                }
            }
        }
    })
    .await;
    table.retain(|key, _| table.ttl(key) == Some(ebbcache::Ttl::Never)).await;
    let held: HashMap<_, _> = table.iter().map(|(key, entry)| (key, entry.value)).collect();
    drop(table);
    for mut events in streams {
        let mut mirror = HashMap::new();
        while let Some(event) = events.recv().await {
            let (key, value) = (*event.key().unwrap(), *event.value().unwrap());
            match event {
                Event::Added { .. } => assert_eq!(mirror.insert(key, value), None),
                Event::Replaced { old, .. } => assert_eq!(mirror.insert(key, value), Some(old)),
                _ => assert_eq!(mirror.remove(&key), Some(value)),
            }
        }
        assert_eq!(mirror, held);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 8)]
async fn writers_overshoot_the_budget_by_one_entry_each_at_most() {
    for max in [1_000, 5_000] {
        let table = Table::builder().max_entries(max as u64).expiry(HOUR).build();
        on_eight_tasks(|mut rng| {
            let table = table.clone();
            async move {
                for _ in 0..15_000 {
                    table.set(rng.u16(..10_000), ()).await;
                    assert!(table.len() <= max + 8);
                }
            }
        })
        .await;
        assert_eq!((table.len(), table.iter().count()), (max, max));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 8)]
async fn no_read_after_an_invalidation_sees_an_older_version() {
    let [committed, invalidated] = [(); 2].map(|()| Arc::new([const { AtomicU64::new(0) }; 4]));
    let source = committed.clone();
    let load = move |key: usize| {
        let source = source.clone();
        async move {
            let version = source[key].load(SeqCst);
            tokio::task::yield_now().await;
            Ok(Some(version))
        }
    };
    let table = Table::builder().refresh_after(ms(1)).loader_fn(load).build();
    on_eight_tasks(|mut rng| {
        let (table, committed, invalidated) =
            (table.clone(), committed.clone(), invalidated.clone());
        async move {
            for _ in 0..10_000 {
                let key = rng.usize(..4);
                if rng.u8(..4) == 0 {
                    let version = committed[key].fetch_add(1, SeqCst) + 1;
                    table.delete(&key).await;
                    invalidated[key].fetch_max(version, SeqCst);
                }
                let floor = invalidated[key].load(SeqCst);
                assert!(table.get(&key).await.unwrap() >= Some(floor));
            }
        }
    })
    .await;
}
