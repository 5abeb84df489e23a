//! Calls that a busy key or a slow store could hold up for ever.

use ebbcache::{ErrorKind, Store};
use futures::future::join_all;
use tokio::time::timeout;

use crate::MACHINE;
use crate::fleet::*;
use crate::servers::site::{Kind, Site};

async fn connect(url: &str) -> Store {
    Store::builder(url).timeout(ms(400)).connect().await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn updates_past_what_one_key_can_take_are_refused_for_that_key_alone() {
    let _machine = MACHINE.write().await;
    let site = Site::new(Kind::Redis, ms(20));
    let node = Fleet::new(vec![Store::connect(&site.url).await.unwrap()]).node(0).await;
    node.set(1, 0).await.unwrap();
    // More than a table's whole queue, and an hour of round trips.
    let mut updates = Vec::new();
    for _ in 0..70_000 {
        let node = node.clone();
        updates.push(tokio::spawn(async move { node.update(&1, |count| count + 1).await }));
        tokio::task::coop::consume_budget().await;
    }
    let last = timeout(ms(30_000), updates.pop().unwrap()).await.unwrap().unwrap();
    assert_eq!(node.upsert(2, HOUR, |_| 1).await.unwrap().value, 1);

    let results = timeout(ms(60_000), join_all(updates)).await.unwrap();
    let mut done = 0;
    for result in results.into_iter().map(Result::unwrap).chain([last]) {
        match result {
            Ok(_) => done += 1,
            Err(error) => assert_eq!(error.kind(), ErrorKind::Overloaded, "{error}"),
        }
    }
    assert!(done > 0);
    assert_eq!(node.get(&1).await.unwrap(), Some(done));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upsert_that_sets_keep_beating_ends() {
    let _machine = MACHINE.read().await;
    let run = async |kind: Kind| {
        let site = Site::new(kind, ms(40));
        let stores = vec![connect(&kind.url(site.server.port)).await, connect(&site.url).await];
        let (near, far) = Fleet::new(stores).pair().await;
        near.set(1, 1).await.unwrap();
        let sets = async {
            loop {
                _ = near.set(1, 1).await;
                tokio::time::sleep(ms(2)).await;
            }
        };
        let upserted = tokio::select! {
            upserted = timeout(ms(20_000), far.upsert(1, HOUR, |_| 2)) => upserted.unwrap(),
            never = sets => never,
        };
        // It may win while the other node is held up.
        assert!(upserted.err().is_none_or(|error| error.kind() == ErrorKind::Overloaded));
    };
    join_all(Kind::BOTH.map(run)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_that_has_loaded_is_answered_although_its_fill_outlasts_load_timeout() {
    let _machine = MACHINE.read().await;
    let site = Site::new(Kind::Redis, ms(0));
    let store = Store::builder(&site.url).timeout(ms(20_000)).connect().await.unwrap();
    let builder = Fleet::new(Vec::new()).builder::<u32, String>().load_timeout(ms(1_500));
    let builder = builder.loader_fn(|_| async { Ok(Some("the loaded row".into())) });
    let node = builder.build_shared(&store).await.unwrap();
    site.proxy.hold_from("the loaded row");
    assert_eq!(node.get(&1).await.unwrap().unwrap(), "the loaded row");
    assert!(site.proxy.is_holding() && node.local().is_empty());
}
