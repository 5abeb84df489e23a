//! Reports of the entries that expire.

use std::collections::BTreeSet;
use std::time::Duration;

use ebbcache::{ErrorKind, Expirations, Expiry};
use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use tokio::join;
use tokio::time::{Instant, sleep, timeout};

use crate::fleet::*;

async fn reporting(fleet: &Fleet, node: usize) -> Node {
    fleet.tagging().report_expirations(HOUR).build_shared(&fleet.stores[node]).await.unwrap()
}

/// The next `count`, and any that follow them at once.
async fn take(listener: &mut Expirations<u32, u64>, count: usize) -> Vec<(u32, u64)> {
    let mut all: Vec<_> = timeout(ms(15_000), listener.take(count).collect()).await.unwrap();
    all.extend(timeout(ms(400), listener.recv()).await.ok().flatten());
    all.sort();
    all
}

pub async fn only_entries_that_reach_their_end_are_reported(fleet: &Fleet) {
    let (a, b) = (reporting(fleet, 0).await, reporting(fleet, 1).await);
    let (life, idle) = (ms(2_000), Expiry::idle(ms(2_000)));
    let mut listener = b.expirations().unwrap();
    a.set_with(20, 1, life).await.unwrap();
    a.clear().await.unwrap();
    let began = Instant::now();
    let set = |key| {
        a.set_with(key, if key == 9 { 9 } else { 1 }, if key < 3 { idle } else { life.into() })
    };
    join_all((1..=10).map(set)).await.into_iter().for_each(Result::unwrap);
    let changes = async {
        join!(
            async { assert_eq!(b.update(&3, |_| 2).await.unwrap(), Some(2)) },
            async { assert!(b.delete(&4).await.unwrap()) },
            async { b.set(5, 2).await.unwrap() },
            async { assert!(b.expire(&6, HOUR).await.unwrap()) },
            async { assert!(b.expire(&7, Expiry::NEVER).await.unwrap()) },
            async { assert!(b.delete_if(&8, |_| true).await.unwrap().is_some()) },
            async { fleet.stores[2].invalidate_tag("9").await.unwrap() },
            async { assert!(!b.set_if_absent(10, 2, life).await.unwrap()) },
        );
        a.set(11, 1).await.unwrap();
        assert!(b.expire(&11, life / 2).await.unwrap());
        while began.elapsed() < 2 * life {
            assert_eq!(a.get(&1).await.unwrap(), Some(1));
            sleep(life / 8).await;
        }
    };
    let (reported, ()) = join!(take(&mut listener, 4), changes);
    assert_eq!(reported, [(2, 1), (3, 2), (10, 1), (11, 1)]);
    assert_eq!(take(&mut listener, 1).await, [(1, 1)]);
    assert_eq!(found(&a, 1..=11).await, [5, 6, 7]);
}

pub async fn reports_wait_for_a_listener_and_outlive_later_writes(fleet: &Fleet) {
    let builder = fleet.builder().expiry(ms(30)).report_expirations(HOUR);
    let node: Node = builder.build_shared(&fleet.stores[0]).await.unwrap();
    node.set(1, 1).await.unwrap();
    sleep(ms(60)).await;
    assert_eq!(node.get_or_load(&1, || async { Ok(2) }).await.unwrap(), 2);
    sleep(ms(60)).await;
    node.upsert(1, Expiry::DEFAULT, |_| 3).await.unwrap();
    sleep(ms(60)).await;
    node.set_with(1, 4, HOUR).await.unwrap();
    let mut listener = reporting(fleet, 1).await.expirations().unwrap();
    assert_eq!(take(&mut listener, 3).await, [(1, 1), (1, 2), (1, 3)]);
    assert_eq!(fleet.stored(1).await, Some(4));
}

pub async fn a_report_has_its_whole_key_and_is_kept_only_for_a_time(fleet: &Fleet) {
    let build = async |node: usize, keep_for| {
        let builder = fleet.builder::<String, u8>().report_expirations(keep_for);
        builder.build_shared(&fleet.stores[node]).await.unwrap()
    };
    build(0, Duration::ZERO).await.set_with("old".into(), 1, ms(1)).await.unwrap();
    sleep(ms(1_100)).await;
    let (node, key) = (build(1, Duration::MAX).await, "}{k".repeat(1_000));
    node.set_with(key.clone(), 2, ms(1)).await.unwrap();
    let mut listener = node.expirations().unwrap();
    assert_eq!(listener.recv().await, Some((key, 2)));
    assert!(timeout(ms(200), listener.recv()).await.is_err());

    let error = fleet.node(2).await.expirations().unwrap_err();
    assert!(error.kind() == ErrorKind::Config && error.to_string().contains("report_expirations"));
}

pub async fn listeners_share_a_backlog_and_a_slow_one_holds_up_only_its_own(fleet: &Fleet) {
    let nodes = join_all((0..3).map(|node| reporting(fleet, node))).await;
    let builder = fleet.builder().expiry(ms(1)).report_expirations(HOUR);
    let writer: Node = builder.build_shared(&fleet.stores[0]).await.unwrap();
    writer.set_many((0..600).map(|key| (key, 1))).await.unwrap();
    let mut slow = nodes[0].expirations().unwrap();
    let mut all: Vec<_> = slow.by_ref().take(30).collect().await;
    let held = Instant::now();

    // They begin in turn, so the later ones would wait in vain if the first claimed nearly all.
    let mut others = Vec::from_iter(nodes.iter().map(|node| node.expirations().unwrap()));
    for listener in &mut others {
        all.extend(timeout(ms(15_000), listener.take(50).collect::<Vec<_>>()).await.unwrap());
    }
    let mut others = futures::stream::select_all(others);
    all.extend(timeout(ms(15_000), others.by_ref().take(420).collect::<Vec<_>>()).await.unwrap());
    assert_eq!(BTreeSet::from_iter(all).len(), 600);

    // Past a claim's 5 s, the slow one still has its own.
    assert!(tokio::time::timeout_at(held + ms(5_500), others.next()).await.is_err());
    assert!(nodes[0].expirations().unwrap().recv().now_or_never().is_none());
    writer.set(600, 1).await.unwrap();
    assert_eq!(others.next().await, Some((600, 1)));
}

pub async fn a_listener_that_is_aborted_or_panics_gives_its_report_back(fleet: &Fleet) {
    let node = reporting(fleet, 0).await;
    node.set_with(1, 1, ms(1)).await.unwrap();
    for panics in [false, true] {
        let mut listener = node.expirations().unwrap();
        let (tell, told) = tokio::sync::oneshot::channel();
        let task = tokio::spawn(async move {
            _ = tell.send(listener.recv().await);
            assert!(!panics, "a bug in the listener");
            std::future::pending::<()>().await;
        });
        assert_eq!(timeout(ms(15_000), told).await, Ok(Ok(Some((1, 1)))));
        task.abort();
        task.await.unwrap_err();
    }
    assert_eq!(take(&mut reporting(fleet, 1).await.expirations().unwrap(), 1).await, [(1, 1)]);
}
