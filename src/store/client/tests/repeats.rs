//! Invalidations that fail, and are repeated.

use futures::FutureExt;
use tokio::time::sleep;

use super::*;
use crate::Expiry;

#[tokio::test(start_paused = true)]
async fn failed_deletes_are_repeated_even_after_their_table_is_dropped() {
    let (server, store) = outage().await;
    let node = plain(&store).await;
    assert!(node.delete(&1).await.is_err());
    assert!(node.delete_many((1_000..2_000).chain([2])).await.is_err());
    drop(node);
    server.go(None).await;
    assert_eq!(stored(&server).await, [None, None, Some(1)]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_clear_is_repeated() {
    let (server, store) = outage().await;
    assert!(loading(&store).await.clear().await.is_err());
    server.go(None).await;
    assert_eq!(stored(&server).await, [None; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_set_removes_a_written_value_only_where_there_is_a_loader() {
    let (server, store) = outage().await;
    assert!(loading(&store).await.set(1, 2).await.is_err());
    assert!(plain(&store).await.set(2, 2).await.is_err());
    assert!(loading(&store).await.set_many((1_000..2_000).chain([3]).zip(0..)).await.is_err());
    server.go(None).await;
    assert_eq!(stored(&server).await, [None, Some(1), None]);
}

#[tokio::test(start_paused = true)]
async fn cancelled_invalidations_are_finished() {
    let server = Simulated::default();
    let node = plain(&server.store().await).await;
    node.set_many([(1, 1), (2, 1), (3, 1)]).await.unwrap();
    assert!(node.delete(&1).now_or_never().is_none());
    assert_eq!(node.get(&1).await.unwrap(), None);
    assert!(node.delete_many((1_000..2_000).chain([2])).now_or_never().is_none());
    assert_eq!(node.get(&2).await.unwrap(), None);
    sleep(ms(1_000)).await;
    assert_eq!(stored(&server).await, [None, None, Some(1)]);
    assert!(node.clear().now_or_never().is_none());
    assert_eq!(node.get(&3).await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn until_it_is_repeated_the_node_does_not_trust_the_store() {
    let server = Simulated::default();
    let store = server.store().await;
    let (with_loader, without) = (loading(&store).await, plain(&store).await);
    without.set_many((1..=5).map(|key| (key, 1))).await.unwrap();
    server.state().refuses_deletes = true;
    assert!(with_loader.delete_many([1, 2]).await.is_err());
    assert!(without.delete_many([3, 4, 5]).await.is_err());
    sleep(ms(50)).await;
    assert_eq!(server.state().entries.len(), 5);
    assert_eq!(with_loader.get(&1).await.unwrap(), Some(LOADED));
    assert_eq!((without.get(&3).await.unwrap(), without.ttl(&3).await.unwrap()), (None, None));

    with_loader.set(2, 2).await.unwrap();
    server.state().refuses_deletes = false;
    assert!(without.set_if_absent(4, 2, Expiry::DEFAULT).await.unwrap());
    assert!(!without.expire(&5, ms(60_000)).await.unwrap());
    sleep(ms(1_000)).await;
    assert_eq!(stored(&server).await, [None, Some(2), None], "a later set cancels the repeat");
}

#[tokio::test(start_paused = true)]
async fn with_no_loader_the_repeat_spares_later_values() {
    for clears in [false, true] {
        let (server, store) = outage().await;
        let node = plain(&store).await;
        let failed =
            if clears { node.clear().await } else { node.delete_many(1..=3).await.map(drop) };
        assert!(failed.is_err());
        // Another node gets through first, while this one rests between attempts.
        sleep(ms(2_000)).await;
        server.state().trouble = None;
        plain(&server.store().await).await.set(2, 2).await.unwrap();
        assert_eq!(server.state().entries.len(), 3, "nothing has been repeated yet");
        server.go(None).await;
        assert_eq!(stored(&server).await, [None, Some(2), None]);
    }
}

#[tokio::test(start_paused = true)]
async fn past_the_limit_only_a_table_with_a_loader_is_cleared_and_no_delete_is_forgotten() {
    let keys = || [1].into_iter().chain(10..100_009).chain([2]);
    let (server, store) = outage().await;
    assert!(plain(&store).await.delete_many(keys()).await.is_err());
    server.go(None).await;
    assert_eq!(stored(&server).await, [None, None, Some(1)]);

    let (server, store) = outage().await;
    assert!(loading(&store).await.delete_many(keys()).await.is_err());
    server.go(None).await;
    assert_eq!(stored(&server).await, [None; 3]);
}

/// A value is its own tag.
async fn tagged(store: &Store) -> Node {
    named("rows").tags_by(|_, value| [value.to_string()]).build_shared(store).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_failed_tag_is_distrusted_and_repeated_and_spares_what_has_no_other_home() {
    for is_for_all in [false, true] {
        let server = Simulated::default();
        let (store, other) = (server.store().await, tagged(&server.store().await).await);
        let node = tagged(&store).await;
        node.set_many([(1, 7), (2, 8)]).await.unwrap();
        sleep(ms(10)).await;
        server.state().refuses_deletes = true;
        let failed = if is_for_all {
            store.invalidate_tag("7").await
        } else {
            node.invalidate_tag("7").await
        };
        assert!(failed.is_err());
        sleep(ms(10)).await;
        other.set(3, 7).await.unwrap();
        other.get_or_load(&4, || async { Ok(7) }).await.unwrap();
        assert_eq!(node.get_many(1..=4).await.unwrap(), [(2, 8), (3, 7)].into());
        assert_eq!(server.state().entries.len(), 4);

        server.state().refuses_deletes = false;
        store.close().await.unwrap();
        assert_eq!(
            (stored(&server).await, server.state().entries.len()),
            (vec![None, Some(8), Some(7)], 2)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_tag_is_finished_and_no_write_under_way_leaves_a_copy() {
    let server = Simulated::default();
    let node = tagged(&server.store().await).await;
    node.set(1, 7).await.unwrap();
    let (set, ()) = tokio::join!(node.set(2, 7), async {
        assert!(node.invalidate_tag("7").now_or_never().is_none());
    });
    assert!(set.is_ok() && node.local().is_empty());
    assert_eq!(node.get(&1).await.unwrap(), None);
    sleep(ms(1_000)).await;
    assert_eq!(stored(&server).await[0], None);
}

#[tokio::test(start_paused = true)]
async fn past_the_limit_of_tags_a_table_with_a_loader_is_cleared() {
    let (server, store) = outage().await;
    let builder = named("rows").tags_by(|_, _| ["any"]).loader_fn(|_| async { Ok(None) });
    let node = builder.build_shared(&store).await.unwrap();
    // Each of these long tags weighs 9.
    for tag in 0..=100_000 / 9 {
        assert!(node.invalidate_tag(&format!("{tag:1024}")).await.is_err());
    }
    server.go(None).await;
    assert_eq!(stored(&server).await, [None; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_read_that_a_repeat_overtakes_is_still_doubted() {
    for is_by_tag in [false, true] {
        let server = Simulated::default();
        let node = tagged(&server.store().await).await;
        node.set(1, 7).await.unwrap();
        sleep(ms(10)).await;
        server.state().refuses_deletes = true;
        let failed = if is_by_tag {
            node.invalidate_tag("7").await
        } else {
            node.delete(&1).await.map(drop)
        };
        assert!(failed.is_err());
        sleep(ms(10)).await;
        // The read finds the value, the repeat then removes it, and the read's answer comes last.
        server.state().refuses_deletes = false;
        server.state().slow_answer = ms(500);
        assert_eq!(node.get(&1).await.unwrap(), None);
        assert_eq!(server.state().entries.len(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn past_the_limit_failed_sets_take_every_loaded_value_and_no_written_one() {
    let server = Simulated::default();
    let node = plain(&server.store().await).await;
    node.set(1, 1).await.unwrap();
    node.get_or_init(&2, || async { 1 }).await;
    server.go(DOWN).await;
    assert!(node.set_many((10..100_011).zip(0..)).await.is_err());
    server.state().batches.clear();
    server.go(None).await;
    assert!(server.state().batches.len() < 10, "they have become one");
    assert_eq!(stored(&server).await, [Some(1), None, None]);
}

#[tokio::test(start_paused = true)]
async fn a_long_repeat_holds_up_no_other() {
    for is_by_tag in [false, true] {
        let server = Simulated::default();
        let store = server.store().await;
        let node = tagged(&store).await;
        let large = named("large").build_shared(&store).await.unwrap();
        node.set(1, 7).await.unwrap();
        server.state().entries.endless = Some("large");
        if is_by_tag {
            assert!(node.invalidate_tag("large").now_or_never().is_none());
        } else {
            assert!(large.clear().now_or_never().is_none());
        }
        // Into the middle of a step, so that the next call shares no round trip with it.
        sleep(ms(101)).await;

        server.state().refuses_deletes = true;
        let failed = if is_by_tag { node.invalidate_tag("7").await } else { node.clear().await };
        server.state().refuses_deletes = false;
        assert!(failed.is_err());
        sleep(ms(1_000)).await;
        assert_eq!(server.state().entries.len(), 0);
    }
}
