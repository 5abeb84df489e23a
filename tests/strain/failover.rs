//! Servers that stop, or stop being the primary, and nodes that come and go meanwhile.

use std::sync::atomic::Ordering::SeqCst;

use ebbcache::{ErrorKind, Store};
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep, timeout};

use crate::fleet::*;
use crate::log::Log;
use crate::servers::pair::Pair;
use crate::servers::proxy::Proxy;
use crate::servers::redis;
use crate::servers::site::{Kind, Site};
use crate::{MACHINE, connect};

/// The manual's bound.
async fn within_three_seconds(what: &str, holds: impl AsyncFnMut() -> bool) {
    timeout(ms(3_000), eventually(holds)).await.expect(what);
}

/// A pair, the address of its primary, and nodes that dial it.
async fn behind_an_address(kind: Kind) -> (Pair, Proxy, Fleet) {
    let pair = block_in_place(|| Pair::new(kind));
    let address = Proxy::new(pair.primary.port, ms(1));
    let fleet = connect(&kind.url(address.port), 2).await;
    (pair, address, fleet)
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_switchover_writes_work_and_a_node_that_only_reads_hears_them() {
    let _machine = MACHINE.read().await;
    for kind in Kind::BOTH {
        let (mut pair, address, fleet) = behind_an_address(kind).await;
        let (writer, reader) = fleet.pair().await;
        writer.set(1, 1).await.unwrap();
        assert_eq!(copy(&reader, 1).await, Some(1));
        block_in_place(|| pair.switch_over());
        address.point_at(pair.primary.port);
        let has_moved = async || {
            writer.set(1, 2).await.is_ok() && reader.get(&1).await.is_ok_and(|it| it == Some(2))
        };
        within_three_seconds(&format!("{kind:?}"), has_moved).await;
        eventually(async || fleet.stores.iter().all(|store| store.health().is_ok())).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_redis_that_is_demoted_after_the_write_is_left() {
    let _machine = MACHINE.read().await;
    let (pair, address, fleet) = behind_an_address(Kind::Redis).await;
    let (writer, reader) = fleet.pair().await;
    writer.set(1, 1).await.unwrap();
    assert_eq!(copy(&reader, 1).await, Some(1));
    redis::run::<()>(&pair.standby, "REPLICAOF NO ONE");
    address.point_at(pair.standby.port);
    connect(&Kind::Redis.url(address.port), 1).await.node(0).await.set(1, 2).await.unwrap();
    let demote = async {
        sleep(ms(1_000)).await;
        redis::run::<()>(&pair.primary, &format!("REPLICAOF 127.0.0.1 {}", pair.standby.port));
    };
    let hears = async || reader.get(&1).await.is_ok_and(|it| it == Some(2));
    tokio::join!(demote, within_three_seconds("the new value", hears));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_address_that_points_at_the_standby_for_a_while_does_no_lasting_harm() {
    let _machine = MACHINE.read().await;
    for kind in Kind::BOTH {
        let (pair, address, fleet) = behind_an_address(kind).await;
        let node = fleet.node(0).await;
        let reads = async {
            loop {
                futures::future::join_all((0..8).map(async |key| node.get(&key).await)).await;
                sleep(ms(5)).await;
            }
        };
        let stray = async {
            address.point_at(pair.standby.port);
            address.cut();
            sleep(ms(2_000)).await;
            assert!(node.set(9, 1).await.is_err() && fleet.stores[0].health().is_err());
            address.point_at(pair.primary.port);
            within_three_seconds(&format!("{kind:?}"), async || node.set(9, 1).await.is_ok()).await;
        };
        tokio::select! {
            () = stray => {}
            () = reads => {}
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_delete_that_fails_does_not_let_the_old_value_back() {
    let _machine = MACHINE.read().await;
    for kind in Kind::BOTH {
        let ((mut pair, _address, fleet), source) =
            (behind_an_address(kind).await, Source::new(true));
        let (deleter, other) = (fleet.loading(0, &source).await, fleet.loading(1, &source).await);
        assert_eq!(deleter.get_many([1, 2]).await.unwrap().len(), 2);
        pair.primary.stop();
        source.version.store(2, SeqCst);
        assert_eq!(deleter.delete_many([1, 2]).await.unwrap_err().kind(), ErrorKind::Store);
        block_in_place(|| pair.restart_primary());
        let is_back = async || {
            assert_eq!(deleter.get(&1).await.unwrap(), Some(2), "{kind:?}");
            fleet.stores.iter().all(|store| store.health().is_ok())
        };
        eventually(is_back).await;
        within_three_seconds("the repeat", async || other.get(&2).await.unwrap() == Some(2)).await;
        assert_eq!(deleter.get(&1).await.unwrap(), Some(2), "{kind:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_service_starts_while_its_store_is_down() {
    let _machine = MACHINE.read().await;
    for kind in Kind::BOTH {
        let mut site = Site::new(kind, ms(1));
        site.server.stop();
        let fleet = Fleet::new(vec![Store::builder(&site.url).connect_lazy().unwrap()]);
        let node = fleet.loading(0, &Source::new(true)).await;
        assert_eq!(node.get(&1).await.unwrap(), Some(1));
        assert_eq!(node.set(1, 2).await.unwrap_err().kind(), ErrorKind::Store);
        assert_eq!(fleet.stores[0].health().unwrap_err().kind(), ErrorKind::Store);
        site.server.restart();
        eventually(async || fleet.stores[0].health().is_ok()).await;
        node.set(1, 3).await.unwrap();
        assert_eq!(connect(&site.url, 1).await.node(0).await.get(&1).await.unwrap(), Some(3));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pool_never_writes_to_the_new_primary_and_reads_from_the_old() {
    let _machine = MACHINE.read().await;
    let mut pair = block_in_place(|| Pair::new(Kind::Postgres));
    let address = Proxy::new(pair.primary.port, ms(5));
    let fleet = connect(&Kind::Postgres.url(address.port), 1).await;
    let builder = fleet.builder().local_ttl(ms(0));
    let node: Node = builder.build_shared(&fleet.stores[0]).await.unwrap();
    node.set(1, 0).await.unwrap();
    block_in_place(|| pair.switch_over());
    // Long enough for the feed to wait most of a second between its attempts.
    sleep(ms(2_000)).await;
    let attempts = address.opened();
    eventually(async || address.opened() > attempts).await;
    sleep(ms(150)).await;
    assert_eq!(node.get(&1).await.unwrap(), Some(0));
    address.point_at(pair.primary.port);
    let mut writes = 0;
    for version in 1..=30 {
        let written = node.set_many((0..3).map(|key| (key, version))).await;
        // They overlap, so each takes another connection.
        let read = async |key| {
            sleep(ms(2 * u64::from(key))).await;
            node.get(&key).await
        };
        let found = futures::future::join_all((0..3).map(read)).await;
        let has_all = found.iter().all(|found| matches!(found, Ok(Some(it)) if *it == version));
        assert!(written.is_err() || has_all, "{version}: {found:?}");
        writes += u32::from(written.is_ok());
    }
    assert!(writes > 0, "no write reached the new primary");
}

/// On one thread, so that the store's tasks log to this test's subscriber.
#[tokio::test]
async fn a_changed_password_is_named_in_the_log_and_tried_seldom() {
    let _machine = MACHINE.read().await;
    let log = Log::start(tracing::Level::INFO);
    let server = redis::server(&[]);
    redis::run::<()>(&server, "ACL SETUSER app on >old-secret ~* &* +@all");
    let address = Proxy::new(server.port, ms(0));
    let fleet = connect(&format!("redis://app:old-secret@127.0.0.1:{}", address.port), 1).await;
    let (node, before) = (fleet.node(0).await, address.opened());
    redis::run::<()>(&server, "ACL SETUSER app resetpass >new-secret");
    address.cut();
    let start = Instant::now();
    while start.elapsed() < ms(5_000) {
        assert!(node.set(1, 1).await.is_err());
        sleep(ms(10)).await;
    }
    assert!(address.opened() - before < 15, "{} logins", address.opened() - before);
    assert!(fleet.stores[0].health().unwrap_err().to_string().contains("refused the login"));
    let log = log.text();
    assert!(log.contains("refused the login") && !log.contains("secret"), "{log}");
    assert!(log.lines().count() < 8, "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn closing_frees_a_running_loads_lease_and_every_connection() {
    let _machine = MACHINE.read().await;
    for kind in Kind::BOTH {
        let (site, hung) = (Site::new(kind, ms(1)), Source::new(false));
        let leaving = connect(&site.url, 1).await;
        let peer = connect(&kind.url(site.server.port), 1).await;
        let (node, peer) =
            (leaving.loading(0, &hung).await, peer.loading(0, &Source::new(true)).await);
        tokio::spawn(async move { node.get(&1).await });
        hung.called(1).await;
        leaving.stores[0].close().await.unwrap();
        // A lease that was left to lapse would stand for 2 s or more.
        assert_eq!(timeout(ms(1_000), peer.get(&1)).await.unwrap().unwrap(), Some(1));
        eventually(async || site.proxy.open() == 0).await;
    }
}
