//! Connecting, outages and closing.

use futures::FutureExt;
use tokio::time::{Instant, sleep};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_lazy_store_is_in_an_outage_until_its_server_is_up() {
    for trouble in [Trouble::Unreachable, Trouble::Silent, Trouble::Denied] {
        let server = Simulated::default();
        server.state().trouble = Some(trouble);
        let (store, start) = (server.lazy_store(), Instant::now());
        let node = loading(&store).await;
        assert_eq!(kind(store.health()), Some(ErrorKind::Store));
        assert_eq!(node.get(&1).await.unwrap(), Some(LOADED));
        assert_eq!(kind(node.set(2, 1).await), Some(ErrorKind::Store));
        assert!(start.elapsed() <= TIMEOUT);
        server.go(None).await;
        sleep(ms(2_000)).await;
        store.health().unwrap();
        node.set(2, 1).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_made_while_a_lazy_store_connects_waits_for_it() {
    let store = Simulated::default().lazy_store();
    plain(&store).await.set(1, 1).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_silent_server_costs_one_timeout_and_then_calls_fail_at_once() {
    let server = Simulated::default();
    let store = server.store().await;
    let (node, start) = (plain(&store).await, Instant::now());
    server.state().trouble = Some(Trouble::Silent);
    for _ in 0..3 {
        assert_eq!(kind(node.set(1, 1).await), Some(ErrorKind::Store));
        assert_eq!(start.elapsed(), TIMEOUT);
    }
    assert!(store.health().unwrap_err().to_string().contains("did not answer within 1s"));
}

#[tokio::test(start_paused = true)]
async fn a_slow_trip_fails_alone_while_the_server_answers_heartbeats() {
    let server = Simulated::default();
    let store = server.store().await;
    let node = plain(&store).await;
    node.set(1, 1).await.unwrap();
    server.state().time_per_call = ms(1_200);
    assert_eq!(kind(node.set(2, 1).await), Some(ErrorKind::Store));
    server.state().time_per_call = ms(0);
    assert!(store.health().is_ok() && node.local().contains(&1));
    node.set(2, 1).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn refused_logins_back_off() {
    let server = Simulated::default();
    server.state().trouble = Some(Trouble::Denied);
    let _store = server.lazy_store();
    sleep(ms(20_000)).await;
    assert!((5..=15).contains(&server.state().attempts_to_connect));
}

#[tokio::test(start_paused = true)]
async fn closing_sends_what_waits_and_then_refuses_calls() {
    let server = Simulated::default();
    let store = server.store().await;
    let node = loading(&store).await;
    node.set(1, 1).await.unwrap();
    server.state().refuses_deletes = true;
    assert!(node.delete(&1).await.is_err());
    sleep(ms(50)).await;
    server.state().refuses_deletes = false;
    let mut set = Box::pin(node.set(2, 1));
    assert!((&mut set).now_or_never().is_none());
    store.close().await.unwrap();
    set.await.unwrap();
    assert_eq!(server.state().entries.len(), 1);
    assert!(node.set(3, 1).await.unwrap_err().to_string().contains("closed"));
    assert_eq!(node.get(&2).await.unwrap(), Some(LOADED));
    assert!(store.health().is_err());
}

#[tokio::test(start_paused = true)]
async fn closing_in_an_outage_fails_in_bounded_time_and_leaves_no_task() {
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let server = Simulated::default();
    let store = server.store().await;
    server.go(Some(Trouble::Silent)).await;
    assert!(plain(&store).await.delete(&1).await.is_err());
    let start = Instant::now();
    let error = store.close().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Store && error.to_string().contains("rows"), "{error}");
    assert_eq!(start.elapsed(), 5 * TIMEOUT);
    sleep(ms(1)).await;
    assert_eq!(tasks(), 0);
    assert!(store.close().await.is_err(), "another clone is told too");
}

#[tokio::test(start_paused = true)]
async fn closing_in_an_outage_succeeds_if_nothing_is_pending() {
    let server = Simulated::default();
    let store = server.store().await;
    plain(&store).await.delete(&1).await.unwrap();
    server.go(Some(Trouble::Silent)).await;
    store.close().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn closing_answers_for_invalidations_whose_callers_have_yet_to_run_again() {
    for (clears, is_refused) in [(false, true), (true, true), (true, false)] {
        let server = Simulated::default();
        let store = server.store().await;
        let node = plain(&store).await;
        node.set(1, 1).await.unwrap();
        server.state().refuses_deletes = is_refused;
        let mut call = Box::pin(async {
            if clears { node.clear().await } else { node.delete(&1).await.map(drop) }
        });
        assert!((&mut call).now_or_never().is_none());
        assert_eq!(store.close().await.is_err(), is_refused);
        assert_eq!(server.state().entries.len(), usize::from(is_refused));
    }
}
