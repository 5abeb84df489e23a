//! What shared tables send to `tracing`.

use std::sync::Arc;

use ebbcache::{Store, Table};
use tracing::Level;

use crate::log::Log;

#[tokio::test]
async fn a_value_of_another_type_is_logged_with_the_type_that_was_expected() {
    let (store, log) = (Store::memory(), Log::start(Level::WARN));
    let old = Table::<u32, Arc<str>>::builder().name("tides").build_shared(&store).await.unwrap();
    let new = Table::<u32, bool>::builder().name("tides").build_shared(&store).await.unwrap();
    old.set(1, "secret".into()).await.unwrap();
    assert_eq!(new.get(&1).await.unwrap(), None);
    let log = log.text();
    assert!(log.contains(r#"expected="bool""#) && !log.contains("secret"), "{log}");
}

#[tokio::test]
async fn an_init_whose_value_is_not_shared_logs_the_limit_that_it_passed() {
    let (store, log) = (Store::memory(), Log::start(Level::WARN));
    let builder = Table::<u32, u32>::builder().name("lists");
    let lists = builder.tags_by(|_, length| (0..*length).map(|n| format!("secret {n}")));
    let lists = lists.build_shared(&store).await.unwrap();
    assert_eq!(lists.get_or_init(&1, || async { 70 }).await, 70);
    let log = log.text();
    assert!(log.contains("over 64 tags") && !log.contains("secret"), "{log}");
}

#[cfg(all(feature = "redis", feature = "postgres"))]
#[tokio::test]
async fn closing_warns_only_of_what_it_could_not_send() {
    use crate::servers::{postgres, redis};
    let (mut redis_server, postgres_server) = (redis::server(&[]), postgres::server(&[], &[]));
    let open = async |store: &Store| {
        let table = Table::<u32, u32>::builder().name("tides").build_shared(store).await.unwrap();
        table.set(1, 4).await.unwrap();
        table
    };
    let connect = async |url: String| Store::connect(&url).await.unwrap();
    let (log, on_redis) = (Log::start(Level::WARN), redis::url(&redis_server));
    let on_servers =
        [connect(on_redis.clone()).await, connect(postgres::url(&postgres_server)).await];
    for store in on_servers.into_iter().chain([Store::memory()]) {
        let table = open(&store).await;
        store.close().await.unwrap();
        assert!(!table.local().contains(&1));
        assert_eq!(log.text(), "");
    }

    let store = connect(on_redis).await;
    let table = open(&store).await;
    redis_server.stop();
    table.delete(&1).await.unwrap_err();
    store.close().await.unwrap_err();
    let log = log.text();
    assert!(log.contains(r#"could send every invalidation tables={"tides"}"#), "{log}");
}
