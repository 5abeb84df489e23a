//! Faults that every server's back end must ride out.

use std::sync::atomic::Ordering::SeqCst;

use ebbcache::{ErrorKind, Store, Ttl};
use futures::future::try_join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::fleet::*;
use crate::servers::process::Process;

/// Long enough for the largest value, in a debug build on a busy machine.
pub const PATIENT_MS: u64 = 10_000;

pub async fn connect(urls: [&str; 3], timeout_ms: u64) -> Fleet {
    let stores = urls.map(|url| Store::builder(url).timeout(ms(timeout_ms)).connect());
    Fleet::new(try_join_all(stores).await.unwrap())
}

/// Waits until the node keeps copies for longer than it does with no feed.
pub async fn trusts_its_feed(node: &Node) {
    let keeps_long = async || {
        node.set(999, 0).await.is_ok()
            && matches!(node.local().ttl(&999), Some(Ttl::In(left)) if left > ms(2_000))
    };
    eventually(keeps_long).await;
}

pub async fn ride_out(url: &str, server: &mut Process) {
    let fleet = connect([url; 3], 500).await;
    let named = |name: &str| Fleet { name: name.into(), ..fleet.clone() };
    a_node_dies_with_a_lease(&named("dying"), url).await;
    the_server_freezes(&named("frozen"), server).await;
    the_server_is_killed_and_restarted(&named("killed"), server).await;
    a_long_outage_passes_with_no_traffic(&named("idle"), server).await;
}

async fn a_node_dies_with_a_lease(fleet: &Fleet, url: &str) {
    let (dying, hung) = (tokio::runtime::Runtime::new().unwrap(), Source::new(false));
    let (url, mut own, source) = (url.to_string(), fleet.clone(), hung.clone());
    dying.spawn(async move {
        own.stores = vec![Store::connect(&url).await.unwrap()];
        own.loading(0, &source).await.get(&1).await
    });
    hung.called(1).await;
    let start = Instant::now();
    dying.shutdown_background();
    assert_eq!(fleet.loading(1, &Source::new(true)).await.get(&1).await.unwrap(), Some(1));
    assert!(start.elapsed() > ms(1_000), "the lease was honoured until it lapsed");
    assert_eq!(fleet.stored(1).await, Some(1));
}

async fn the_server_freezes(fleet: &Fleet, server: &Process) {
    let source = Source::new(true);
    let (plain, loading) = (fleet.node(0).await, fleet.loading(1, &source).await);
    plain.set(1, 1).await.unwrap();
    plain.set(2, 1).await.unwrap();
    copy(&loading, 1).await;
    server.signal("STOP");
    let start = Instant::now();
    assert_eq!(
        timeout(ms(2_000), plain.set(2, 2)).await.unwrap().unwrap_err().kind(),
        ErrorKind::Store
    );
    assert!(!plain.local().contains(&2));
    assert!(
        matches!(futures::poll!(Box::pin(plain.delete(&3))), std::task::Poll::Ready(Err(_))),
        "it has stopped waiting"
    );

    source.version.store(5, SeqCst);
    tokio::time::sleep_until(start + ms(3_000)).await;
    assert!(plain.get(&1).await.is_err() && plain.local().stats().store_errors >= 3);
    assert_eq!(loading.get(&1).await.unwrap(), Some(5));
    assert!(
        loading
            .local()
            .peek(&1)
            .is_none_or(|copy| copy.expires_at.unwrap() <= Instant::now() + ms(1_000))
    );
    let errors = plain.local().stats().store_errors;
    assert_eq!(plain.get_or_init(&4, || async { 7 }).await, 7);
    assert_eq!(plain.local().stats().store_errors, errors + 1);
    plain.get_or_claim(&5).await.unwrap_err().fill(7).await;
    assert_eq!((plain.local().contains(&5), plain.stats().store_errors), (false, errors + 2));
    server.signal("CONT");
    trusts_its_feed(&plain).await;
    eventually(async || loading.get(&1).await.unwrap() == Some(1)).await;
}

async fn the_server_is_killed_and_restarted(fleet: &Fleet, server: &mut Process) {
    let (a, b) = fleet.pair().await;
    trusts_its_feed(&a).await;
    let builder =
        fleet.builder().stale_if_error(HOUR).loader_fn(|_| async { Err("down too".into()) });
    let forgiving: Node = builder.build_shared(&fleet.stores[1]).await.unwrap();
    let builder = fleet.builder().stale_if_error(HOUR);
    let loaderless: Node = builder.build_shared(&fleet.stores[1]).await.unwrap();
    trusts_its_feed(&forgiving).await;
    a.set(1, 1).await.unwrap();
    copy(&b, 1).await;
    copy(&forgiving, 1).await;
    copy(&loaderless, 1).await;
    server.stop();
    assert_eq!(a.set(1, 2).await.unwrap_err().kind(), ErrorKind::Store);
    eventually(async || b.get(&1).await.is_err() && !forgiving.local().contains(&1)).await;
    assert_eq!(a.get_or_load(&2, || async { Ok(7) }).await.unwrap(), 7);
    assert_eq!(
        (forgiving.get(&1).await.unwrap(), forgiving.local().stats().stale_served),
        (Some(1), 1)
    );
    eventually(async || !loaderless.local().contains(&1)).await;
    assert!(
        loaderless.get(&1).await.is_err() && loaderless.get_many([1]).await.is_err(),
        "only a failed load is answered by a stale value"
    );
    server.restart();
    eventually(async || a.set(1, 3).await.is_ok()).await;
    eventually(async || b.get(&1).await.ok() == Some(Some(3))).await;
}

async fn a_long_outage_passes_with_no_traffic(fleet: &Fleet, server: &mut Process) {
    let (a, b) = fleet.pair().await;
    server.stop();
    // Longer than a Redis client's own retries.
    sleep(ms(10_000)).await;
    server.restart();
    sleep(ms(5_000)).await;
    a.set(1, 1).await.unwrap();
    assert_eq!(copy(&b, 1).await, Some(1));
    assert!(matches!(b.local().ttl(&1), Some(Ttl::In(left)) if left > ms(50_000)));
    a.set(1, 2).await.unwrap();
    eventually(async || b.get(&1).await.unwrap() == Some(2)).await;
}

/// Node 1's feed alone is cut, and then restored.
pub async fn only_the_feed_is_cut(
    fleet: &Fleet,
    cut: impl AsyncFnOnce(),
    restore: impl AsyncFnOnce(),
) {
    let (a, b) = fleet.pair().await;
    a.set(1, 1).await.unwrap();
    assert_eq!(copy(&b, 1).await, Some(1));
    cut().await;
    a.set(1, 2).await.unwrap();
    sleep(ms(3_000)).await;
    assert_eq!(b.get(&1).await.unwrap(), Some(2));
    a.set(1, 3).await.unwrap();
    sleep(ms(1_000)).await;
    assert_eq!(b.get(&1).await.unwrap(), Some(3));
    a.set(1, 4).await.unwrap();
    restore().await;
    trusts_its_feed(&b).await;
    assert_eq!(b.get(&1).await.unwrap(), Some(4));
}
