//! What only a million failed calls would reach through the public API, on real servers.

#[expect(dead_code, reason = "the tests of the public API use the rest")]
#[path = "../../tests/support"]
mod servers {
    pub mod postgres;
    pub mod process;
    pub mod redis;
}

use std::time::Duration;

use super::contract::{Invalidation, PAGE, Reach, Space, Target};
use crate::{SharedTable, Store, Table};
use servers::{postgres, redis};

const HOUR: Duration = Duration::from_secs(3_600);
/// More than one step of a clear takes.
const LOADED_KEYS: u32 = PAGE as u32 + 100;
const WRITTEN_KEY: u32 = u32::MAX;

async fn connect(url: &str, prefix: &str) -> Store {
    Store::builder(url).prefix(prefix).timeout(Duration::from_secs(10)).connect().await.unwrap()
}

async fn tables(store: &Store) -> [SharedTable<u32, u32>; 2] {
    let builder = |name: &str| Table::builder().name(name).expiry(HOUR).local_ttl(Duration::ZERO);
    let indexed = builder("indexed").tags_by(|_, _| ["tag"]).report_expirations(HOUR);
    [
        builder("plain").build_shared(store).await.unwrap(),
        indexed.build_shared(store).await.unwrap(),
    ]
}

async fn filled(store: &Store) -> [SharedTable<u32, u32>; 2] {
    let tables = tables(store).await;
    for table in &tables {
        table.set(WRITTEN_KEY, 1).await.unwrap();
        let load = async |key| table.get_or_load(&key, || async { Ok(1) }).await;
        futures::future::try_join_all((0..LOADED_KEYS).map(load)).await.unwrap();
    }
    tables
}

async fn stored_keys(table: &SharedTable<u32, u32>) -> Vec<u32> {
    table.get_many((0..LOADED_KEYS).chain([WRITTEN_KEY])).await.unwrap().into_keys().collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repeat_for_every_table_removes_the_loaded_values_of_its_prefix_alone() {
    let servers = [redis::server(&[]), postgres::server(&["fsync=off"], &[])];
    for url in [redis::url(&servers[0]), postgres::url(&servers[1])] {
        let own = filled(&connect(&url, "shop").await).await;
        let neighbours = filled(&connect(&url, "shop:live").await).await;

        let store = connect(&url, "shop").await;
        let space = Space { path: "shop:".into(), is_tagged: true, ..Space::default() }.into();
        store.invalidate_later(
            Invalidation { space, target: Target::WholeTable },
            Reach::Reloadable,
        );
        store.close().await.unwrap();

        for (own, neighbour) in own.iter().zip(&neighbours) {
            assert_eq!(stored_keys(own).await, [WRITTEN_KEY]);
            assert_eq!(stored_keys(neighbour).await.len(), LOADED_KEYS as usize + 1);
        }
    }
}
