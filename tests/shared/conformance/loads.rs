//! Loads across the fleet.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;

use ebbcache::{BatchLoader, BoxError, ErrorKind, async_trait};
use futures::future::join_all;
use tokio::join;
use tokio::time::{sleep, timeout};

use crate::fleet::*;

pub async fn the_fleet_runs_one_load_however_slow(fleet: &Fleet) {
    let source = Source::new(false);
    let nodes = join_all((0..3).map(|node| fleet.loading(node, &source))).await;
    let (values, ()) = join!(join_all((0..30).map(|n| nodes[n % 3].get(&1))), async {
        // Longer than a lease lasts unless it is renewed.
        sleep(ms(3_500)).await;
        assert_eq!(fleet.stored(1).await, None);
        source.is_open.send_replace(true);
    });
    assert!(values.into_iter().all(|value| value.unwrap() == Some(1)));
    assert_eq!((source.calls(), fleet.stored(1).await), (1, Some(1)));
}

pub async fn a_write_on_any_node_beats_a_load(fleet: &Fleet) {
    for key in 0..5 {
        let source = Source::new(false);
        let (loader, writer) = (fleet.loading(0, &source).await, fleet.node(1).await);
        let (loaded, ()) = join!(loader.get(&key), async {
            source.called(1).await;
            match key {
                0 => assert!(!writer.delete(&key).await.unwrap()),
                1 => assert!(!writer.expire(&key, HOUR).await.unwrap()),
                2 => writer.clear().await.unwrap(),
                3 => writer.set(key, 9).await.unwrap(),
                _ => assert!(writer.set_if_absent(key, 9, HOUR).await.unwrap()),
            }
            source.is_open.send_replace(true);
        });
        assert_eq!((loaded.unwrap(), loader.local().contains(&key)), (Some(1), false));
        assert_eq!(fleet.stored(key).await, (key >= 3).then_some(9), "write {key}");
    }
}

pub async fn a_failed_load_frees_its_lease(fleet: &Fleet) {
    let (hanging, failing, working) = (Source::new(false), Source::new(true), Source::new(true));
    failing.version.store(u64::MAX, SeqCst);
    for (key, source, kind) in [(1, hanging, ErrorKind::TimedOut), (2, failing, ErrorKind::Loader)]
    {
        let a = fleet
            .builder()
            .load_timeout(ms(500))
            .loader(source)
            .build_shared(&fleet.stores[0])
            .await
            .unwrap();
        assert_eq!(a.get(&key).await.unwrap_err().kind(), kind);
        let b = fleet.loading(1, &working).await;
        assert_eq!(timeout(ms(2_000), b.get(&key)).await.unwrap().unwrap(), Some(1));
    }
}

pub async fn a_remembered_miss_goes_with_any_nodes_write(fleet: &Fleet) {
    let source = Source::new(true);
    source.version.store(0, SeqCst);
    let a = fleet
        .builder()
        .not_found_ttl(HOUR)
        .loader(source.clone())
        .build_shared(&fleet.stores[0])
        .await
        .unwrap();
    assert_eq!(
        (a.get(&1).await.unwrap(), a.get(&1).await.unwrap(), source.calls()),
        (None, None, 1)
    );
    fleet.node(1).await.set(1, 9).await.unwrap();
    eventually(async || a.get(&1).await.unwrap() == Some(9)).await;
}

pub async fn batches_load_only_what_the_store_lacks(fleet: &Fleet) {
    /// Gives each even key the size of its batch.
    struct Sizes;
    #[async_trait]
    impl BatchLoader<u32, u64> for Sizes {
        async fn load_many(&self, keys: &[u32]) -> Result<HashMap<u32, u64>, BoxError> {
            Ok(keys
                .iter()
                .filter(|key| *key % 2 == 0)
                .map(|key| (*key, keys.len() as u64))
                .collect())
        }
    }
    let node = |node: usize| fleet.builder().batch_loader(Sizes).build_shared(&fleet.stores[node]);
    node(0).await.unwrap().get_many(0..200).await.unwrap();
    let expected = (0..1_200).step_by(2).map(|key| (key, if key < 200 { 200 } else { 1_100 }));
    assert_eq!(node(1).await.unwrap().get_many(0..1_200).await.unwrap(), expected.collect());
}

pub async fn get_or_load_calls_its_closure_only_for_a_load(fleet: &Fleet) {
    let (a, b) = fleet.pair().await;
    let (read, loaded) = join!(a.get(&1), a.get_or_load(&1, || async { Ok(5) }));
    assert_eq!(loaded.unwrap(), 5, "it does not settle for the plain read's miss");
    // The plain read has its own round trip, which may reach the store after the fill.
    assert!(matches!(read, Ok(None | Some(5))), "{read:?}");
    // A panic would not show the call, since the table contains it.
    let mut was_called = false;
    let needless = || {
        was_called = true;
        async { Ok(0) }
    };
    assert_eq!((b.get_or_load(&1, needless).await.unwrap(), was_called), (5, false));
    assert_eq!(b.local().stats().loads, 0);

    _ = futures::poll!(Box::pin(a.get_or_load(&2, || async { Ok(6) })));
    eventually(async || fleet.stored(2).await == Some(6)).await;
}

pub async fn a_caller_that_is_polled_once_and_left_holds_up_nobody(fleet: &Fleet) {
    let (a, b) = fleet.pair().await;
    for (key, asker) in [(1, &a), (2, &b)] {
        // Without the gate, another thread could end the load within the first poll.
        let (open, gate) = futures::channel::oneshot::channel();
        let mut left = Box::pin(a.get_or_load(&key, || async { Ok(gate.await?) }));
        assert!(futures::poll!(&mut left).is_pending());
        _ = open.send(5);
        sleep(ms(20)).await;
        let again = tokio::time::timeout(ms(2_000), asker.get_or_load(&key, || async { Ok(5) }));
        assert_eq!((again.await.unwrap().unwrap(), left.await.unwrap()), (5, 5));
    }
}

pub async fn one_node_refreshes_an_old_entry_for_all(fleet: &Fleet) {
    let source = Source::new(true);
    let node = |node: usize| {
        fleet
            .builder()
            .refresh_after(ms(1_000))
            .loader(source.clone())
            .build_shared(&fleet.stores[node])
    };
    let (a, b) = (node(0).await.unwrap(), node(1).await.unwrap());
    a.get(&1).await.unwrap();
    source.is_open.send_replace(false);
    source.version.store(2, SeqCst);
    sleep(ms(1_010)).await;
    assert_eq!(b.get(&1).await.unwrap(), Some(1));
    source.called(2).await;
    assert_eq!((a.get(&1).await.unwrap(), fleet.stored(1).await), (Some(1), Some(1)));
    source.is_open.send_replace(true);
    eventually(async || [&a, &b].iter().all(|node| node.local().peek(&1).unwrap().value == 2))
        .await;
    assert_eq!((source.calls(), fleet.stored(1).await), (2, Some(2)));
}

pub async fn a_refresh_outlives_the_value_that_it_renews(fleet: &Fleet) {
    let source = Source::new(false);
    let a = fleet
        .builder()
        .refresh_after(ms(300))
        .loader(source.clone())
        .build_shared(&fleet.stores[0])
        .await
        .unwrap();
    a.set_with(1, 9, ms(1_000)).await.unwrap();
    sleep(ms(310)).await;
    assert_eq!(a.get(&1).await.unwrap(), Some(9));
    sleep(ms(700)).await;
    assert_eq!((source.calls(), fleet.stored(1).await, a.ttl(&1).await.unwrap()), (1, None, None));
    source.is_open.send_replace(true);
    eventually(async || fleet.stored(1).await == Some(1)).await;
}
