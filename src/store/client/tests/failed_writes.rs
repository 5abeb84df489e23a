//! A value that can be loaded again survives no later invalidation, however that call ends.

use futures::FutureExt;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::simulated::Detour;
use super::*;
use crate::Expiry;

/// The row as it was before the change that the tests make.
const OLD: u32 = 1;

/// A node of each kind, on a server of its own.
async fn both_kinds() -> [(Simulated, Node); 2] {
    let servers = [Simulated::default(), Simulated::default()];
    let with_loader = loading(&servers[0].store().await).await;
    let of_inits = plain(&servers[1].store().await).await;
    let [first, second] = servers;
    [(first, with_loader), (second, of_inits)]
}

async fn delete_on_another_node(server: &Simulated, key: u32) {
    plain(&server.store().await).await.delete(&key).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_repeat_removes_a_slow_inits_value_whether_it_comes_before_the_fill_or_after() {
    for (clears, repeats_first) in [(false, false), (false, true), (true, false), (true, true)] {
        let server = Simulated::default();
        let reader = plain(&server.store().await).await;
        let writer = plain(&server.store().await).await;
        let (finish, may_finish) = oneshot::channel::<u32>();
        let init = reader.get_or_init(&1, || async { may_finish.await.unwrap() });
        let change = async {
            sleep(ms(10)).await;
            server.state().refuses_deletes = true;
            let failed =
                if clears { writer.clear().await } else { writer.delete(&1).await.map(drop) };
            assert!(failed.is_err());
            sleep(ms(10)).await;
            reader.set(2, 2).await.unwrap();
            if repeats_first {
                server.state().refuses_deletes = false;
                sleep(ms(1_000)).await;
            }
            finish.send(OLD).unwrap();
        };
        tokio::join!(init, change);
        assert_eq!(writer.get(&1).await.unwrap(), None, "its own node never believes the value");
        server.state().refuses_deletes = false;
        sleep(ms(1_000)).await;
        assert_eq!(stored(&server).await, [None, Some(2), None]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_set_that_is_dropped_before_it_leaves_is_never_sent() {
    for (server, node) in both_kinds().await {
        node.get_or_init(&1, || async { 0 }).await;
        server.state().detour = Some(Detour { delay: ms(20), is_cut: false });
        assert!(node.set(1, OLD).now_or_never().is_none());
        sleep(ms(1_000)).await;
        assert!(server.state().detour.is_some());
        assert_eq!(stored(&server).await, [None; 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_set_that_lands_after_a_delete_is_undone() {
    for (server, node) in both_kinds().await {
        server.state().detour = Some(Detour { delay: ms(100), is_cut: false });
        assert!(timeout(ms(1), node.set(1, OLD)).await.is_err());
        delete_on_another_node(&server, 1).await;
        sleep(ms(1_000)).await;
        assert_eq!(stored(&server).await, [None; 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_set_over_a_written_value_does_not_lose_the_key() {
    let server = Simulated::default();
    let node = plain(&server.store().await).await;
    node.set(1, 1).await.unwrap();
    assert!(timeout(ms(1), node.set(1, 2)).await.is_err());
    sleep(ms(1_000)).await;
    assert_eq!(stored(&server).await[0], Some(2));
}

#[tokio::test(start_paused = true)]
async fn a_failed_clear_removes_the_value_of_an_earlier_set_that_lands_after_it() {
    let server = Simulated::default();
    let node = plain(&server.store().await).await;
    node.set(1, 1).await.unwrap();
    server.state().detour = Some(Detour { delay: ms(100), is_cut: false });
    server.state().refuses_deletes = true;
    assert!(timeout(ms(1), node.set(1, 2)).await.is_err());
    assert!(node.clear().await.is_err());
    sleep(ms(500)).await;
    server.state().refuses_deletes = false;
    sleep(ms(1_000)).await;
    assert_eq!(stored(&server).await, [None; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_set_that_has_failed_does_nothing_later() {
    let late = Detour { delay: ms(4_000), is_cut: false };
    let cut = Detour { delay: ms(500), is_cut: true };
    for detour in [late, cut] {
        for (server, node) in both_kinds().await {
            server.state().detour = Some(detour);
            let start = Instant::now();
            assert_eq!(kind(node.set(1, OLD).await), Some(ErrorKind::Store));
            assert_eq!(start.elapsed(), TIMEOUT);
            delete_on_another_node(&server, 1).await;
            sleep(ms(5_000)).await;
            assert_eq!(stored(&server).await, [None; 3]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn any_failed_write_removes_a_loaded_value_and_spares_a_written_one() {
    for cause in [ErrorKind::Store, ErrorKind::Overloaded, ErrorKind::TooLarge] {
        let server = Simulated::default();
        let store = server.store().await;
        // A value is the number of its tags.
        let builder = named("rows").tags_by(|_, count| (0..*count).map(|tag| tag.to_string()));
        let node = builder.build_shared(&store).await.unwrap();
        node.set(1, OLD).await.unwrap();
        for key in [2, 3] {
            node.get_or_init(&key, || async { OLD }).await;
        }
        let mut flood = tokio::task::JoinSet::new();
        let mut new = 2;
        match cause {
            ErrorKind::Store => server.go(DOWN).await,
            ErrorKind::Overloaded => {
                server.state().time_per_call = ms(1);
                for key in 10..66_000 {
                    let node = node.clone();
                    flood.spawn(async move { node.set(key, 0).await });
                }
                sleep(ms(1)).await;
            }
            _ => new = 65,
        }
        assert_eq!(kind(node.set(1, new).await), Some(cause));
        assert_eq!(kind(node.set(2, new).await), Some(cause));
        assert_eq!(kind(node.update(&3, |_| new).await), Some(cause));
        server.state().time_per_call = ms(0);
        server.go(None).await;
        assert_eq!(stored(&server).await, [Some(OLD), None, None], "{cause:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_fails_with_the_repeat_that_must_go_ahead_of_it() {
    let server = Simulated::default();
    let builder = Table::<u32, i64>::builder().name("counts");
    let counts = builder.build_shared(&server.store().await).await.unwrap();
    counts.increment(1, 10, Expiry::NEVER).await.unwrap();
    server.state().refuses_deletes = true;
    assert!(counts.delete(&1).await.is_err());

    assert_eq!(kind(counts.increment(1, 1, Expiry::NEVER).await), Some(ErrorKind::Store));
    assert_eq!(kind(counts.set_if_absent(1, 1, Expiry::NEVER).await), Some(ErrorKind::Store));
    assert_eq!(kind(counts.expire(&1, ms(60_000)).await), Some(ErrorKind::Store));
    server.state().refuses_deletes = false;
    assert_eq!(counts.increment(1, 1, Expiry::NEVER).await.unwrap().value, 1);
}

#[tokio::test(start_paused = true)]
async fn a_change_that_waits_behind_a_delete_fails_with_it() {
    let server = Simulated::default();
    let builder = Table::<u32, i64>::builder().name("counts");
    let counts = builder.build_shared(&server.store().await).await.unwrap();
    counts.increment(1, 10, Expiry::NEVER).await.unwrap();
    server.state().refuses_deletes = true;
    // Its caller does not run again until the increment has ended.
    let mut delete = Box::pin(counts.delete(&1));
    assert!((&mut delete).now_or_never().is_none());
    assert_eq!(kind(counts.increment(1, 1, Expiry::NEVER).await), Some(ErrorKind::Store));
    assert!(delete.await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_write_is_undone_unless_a_set_that_merged_with_it_succeeds() {
    for merges_with_a_set in [false, true] {
        let server = Simulated::default();
        let node = plain(&server.store().await).await;
        // The others wait behind this one, and merge.
        let mut first = Box::pin(node.delete(&1));
        assert!((&mut first).now_or_never().is_none());
        if merges_with_a_set {
            let (kept, ()) = tokio::join!(node.set(1, 2), async {
                assert!(node.set(1, 3).now_or_never().is_none());
            });
            kept.unwrap();
        } else {
            assert!(node.set_if_absent(1, OLD, Expiry::NEVER).now_or_never().is_none());
            assert!(!node.set_if_absent(1, 2, Expiry::NEVER).await.unwrap());
        }
        sleep(ms(1_000)).await;
        assert_eq!(stored(&server).await[0], merges_with_a_set.then_some(3));
    }
}
