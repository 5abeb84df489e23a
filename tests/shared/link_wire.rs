//! What linked tables put on the wire.

use std::time::Duration;

use ebbcache::Table;

use crate::faults::connect;
use crate::fleet::*;
use crate::servers::proxy::Proxy;
use crate::servers::{postgres, redis};

/// The values have serde, so that nothing but the design keeps them off the wire.
async fn carries_keys_and_no_value(proxy: &Proxy, url: &str) {
    proxy.record();
    let fleet = connect([url; 3], 5_000).await;
    let node = |node| {
        let builder = fleet.linking::<String, String>(node).tags_by(|_, _| ["a-known-tag"]);
        builder.loader_fn(|_| async { Ok(Some("hush: loaded".into())) }).build()
    };
    let (here, there) = (node(0), node(1));
    there.get("a-known-key").await.unwrap();
    here.set("a-known-key".into(), "hush: set".into()).await;
    here.update("a-known-key", |_| "hush: updated".into()).await;
    here.refresh("another-key").await.unwrap();
    here.invalidate_tag("a-known-tag").await;
    here.clear().await;
    fleet.settle().await;

    assert!(there.is_empty());
    assert!(proxy.has_carried("a-known-key") && proxy.has_carried("a-known-tag"));
    assert!(!proxy.has_carried("hush"));
}

#[tokio::test(flavor = "multi_thread")]
async fn redis_sees_no_value_and_stores_nothing() {
    let server = redis::server(&[]);
    let proxy = Proxy::new(server.port, Duration::ZERO);
    carries_keys_and_no_value(&proxy, &format!("redis://127.0.0.1:{}", proxy.port)).await;
    assert_eq!(redis::run::<u32>(&server, "DBSIZE"), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn postgres_sees_no_value() {
    let server = postgres::server(&[], &[]);
    let proxy = Proxy::new(server.port, Duration::ZERO);
    let url = format!("postgres://postgres@127.0.0.1:{}/postgres?sslmode=disable", proxy.port);
    carries_keys_and_no_value(&proxy, &url).await;
}

/// The fixture never changes. Its one notice has the keys `dover` and `42` of `tides`, the tag
/// `uk` in `tides` and `ports` together, and then the whole of `charts`.
#[tokio::test(flavor = "multi_thread")]
async fn a_notice_of_format_5_is_understood() {
    let server = redis::server(&[]);
    let fleet = connect([&redis::url(&server); 3], 5_000).await;
    let tables = ["tides", "ports", "charts"].map(|name| {
        let builder = Table::<String, &str>::builder().link(&fleet.stores[0], name);
        builder.tags_by(|_, land| [land.to_string()]).build()
    });
    for table in &tables {
        for (key, land) in [("dover", "-"), ("42", "-"), ("hull", "uk"), ("calais", "fr")] {
            fill(table, key.into(), land).await;
        }
    }
    let notice = hex::decode(include_str!("../fixtures/format-5.notice").trim()).unwrap();
    let mut publish = ::redis::cmd("PUBLISH");
    publish.arg("ebbcache:feed:0").arg(notice).exec(&mut redis::connection(&server)).unwrap();
    fleet.settle().await;

    assert_eq!(tables.each_ref().map(Table::len), [1, 3, 0]);
    assert!(tables[0].contains("calais") && !tables[1].contains("hull"));
}
