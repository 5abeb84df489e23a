//! A shared table's other handles, and its place in a `Cache`.

use ebbcache::{Builder, Cache, ErrorKind, Store, Table};
use futures::FutureExt;
use futures::future::join_all;

use crate::fleet::*;

fn fleet() -> Fleet {
    Fleet::new(vec![Store::memory(); 3])
}

#[tokio::test]
async fn a_cache_gives_no_plain_handle_of_a_shared_table() {
    let (node, cache) = (fleet().node(0).await, Cache::new());
    cache.add(&node).unwrap();
    cache.add(&node).unwrap();
    let errors =
        [cache.table::<u32, u64>("rows").unwrap_err(), cache.find::<u32, u64>("rows").unwrap_err()];
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::TypeMismatch);
        assert!(error.to_string().contains("is a SharedTable<u32, u64>"), "{error}");
    }
    let found = cache.table_with("rows", |_: Builder<u32, u64>| -> Node { unreachable!() });
    found.unwrap().set(1, 1).await.unwrap();
    assert_eq!((node.name(), cache.tables()[0].len), ("rows", 1));
}

#[tokio::test]
async fn a_caches_tag_reaches_its_shared_tables_on_every_node_and_no_others() {
    let (fleet, cache) = (fleet(), Cache::new());
    let named = |name: &str| Fleet { name: name.into(), ..fleet.clone() };
    let mut far = Vec::new();
    for name in ["rows", "pages", "outside"] {
        let (near, other) = (named(name).tagged(0).await, named(name).tagged(1).await);
        other.set_many([(1, 7), (2, 8)]).await.unwrap();
        if name != "outside" {
            cache.add(&near).unwrap();
        }
        far.push(other);
    }
    cache.add(&named("untagged").node(0).await).unwrap();
    let local: Table<u32, u64> = named("local").tagging().build();
    cache.add(&local).unwrap();
    local.set(1, 7).await;

    cache.invalidate_tag("7").await.unwrap();
    let left = join_all(far.iter().map(|table| found(table, 1..=2))).await;
    assert_eq!((left, local.len()), (vec![vec![2], vec![2], vec![1, 2]], 0));

    fleet.stores[0].close().await.unwrap();
    local.set(1, 7).await;
    assert_eq!(cache.invalidate_tag("7").await.unwrap_err().kind(), ErrorKind::Store);
    assert!(local.is_empty());
}

#[tokio::test]
async fn a_caches_tag_that_is_cancelled_among_its_local_tables_still_reaches_the_store() {
    let (fleet, cache) = (fleet(), Cache::new());
    let (node, local) = (fleet.tagged(0).await, fleet.tagging().name("local").build());
    cache.add(&node).and(cache.add(&local)).unwrap();
    node.set(1, 7).await.unwrap();
    (0..20_000).for_each(|key| _ = local.sync().set(key, 7));
    assert!(cache.invalidate_tag("7").now_or_never().is_none());
    assert_eq!((fleet.stored(1).await, local.len()), (None, 0));
}

#[tokio::test]
async fn each_read_that_the_store_answers_counts_as_a_hit() {
    let (writer, reader) = fleet().pair().await;
    writer.set_many([(1, 1), (2, 2)]).await.unwrap();
    join_all((0..5).map(|_| reader.get(&1))).await;
    reader.get_or_init(&2, || async { 0 }).await;
    for key in [1, 2, 3, 4] {
        reader.get(&key).await.unwrap();
    }
    let stats = reader.stats();
    assert_eq!((stats.store_hits, stats.store_served), (2, 6));
    assert_eq!((stats.hit_ratio(), stats.local_hit_ratio()), (Some(0.8), Some(0.2)));
}

#[cfg(all(feature = "redis", feature = "postgres"))]
#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_catches_up_reads_another_nodes_write() {
    use crate::faults::{PATIENT_MS, connect};
    use crate::servers::{pgbouncer, postgres, proxy::Proxy, redis};

    let (single, (_nodes, cluster)) = (redis::server(&[]), redis::cluster());
    let database = postgres::server(&[], &[]);
    let (pooler, far) = (pgbouncer::before(&database), Proxy::new(single.port, ms(20)));
    for [near, far] in [
        [redis::url(&single), format!("redis://127.0.0.1:{}", far.port)],
        [cluster.clone(), cluster],
        [postgres::url(&database), postgres::url(&pooler)],
    ] {
        let fleet = connect([&near, &far, &near], PATIENT_MS).await;
        let (writer, reader) = fleet.pair().await;
        for version in 0..30 {
            writer.set(version as u32 % 3, version).await.unwrap();
            fleet.stores[1].catch_up().await.unwrap();
            assert_eq!(reader.get(&(version as u32 % 3)).await.unwrap(), Some(version));
        }
    }
}
