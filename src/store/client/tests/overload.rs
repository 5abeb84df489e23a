//! How calls share round trips, and what happens when there are too many.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use futures::{FutureExt, StreamExt};
use tokio::runtime::Handle;
use tokio::task::{JoinSet, unconstrained};
use tokio::time::{Instant, sleep};

use super::simulated::LATENCY;
use super::*;
use crate::Expiry;

/// The server then takes 1,000 calls a second.
const SLOW: Duration = Duration::from_millis(1);

fn flood(node: &Node, keys: std::ops::Range<u32>) -> JoinSet<Result<(), Error>> {
    keys.map(|key| (node.clone(), key)).map(async |(node, key)| node.set(key, 1).await).collect()
}

#[tokio::test(start_paused = true)]
async fn a_lone_call_goes_at_once_and_many_share_bounded_trips() {
    let server = Simulated::default();
    let store = server.store().await;
    let (node, start) = (plain(&store).await, Instant::now());
    node.set(0, 1).await.unwrap();
    assert_eq!(start.elapsed(), LATENCY);

    assert!(flood(&node, 0..20_000).join_all().await.iter().all(Result::is_ok));
    let pages = Table::builder().name("pages").build_shared(&store).await.unwrap();
    pages.set_many((0..100_u32).map(|key| (key, "x".repeat(100_000)))).await.unwrap();
    let trips = server.state().batches.clone();
    assert!(trips.len() < 100, "{}", trips.len());
    assert!(trips.iter().all(|(calls, bytes)| *calls <= 1_024 && *bytes <= 1 << 20));
}

#[tokio::test(start_paused = true)]
async fn concurrent_changes_to_a_key_answer_as_if_made_one_by_one() {
    for seed in 0..200 {
        let (server, mut random) = (Simulated::default(), fastrand::Rng::with_seed(seed));
        let store = server.store().await;
        let (node, mut model) = (plain(&store).await, HashMap::new());
        let (mut calls, mut expected) = (Vec::new(), Vec::new());
        for value in 0..40 {
            let (node, key, verb) = (&node, random.u32(..3), random.u8(..4));
            expected.push(match verb {
                0 => model.insert(key, value).is_some() | true,
                1 => *model.entry(key).or_insert(value) == value,
                2 => model.contains_key(&key),
                _ => model.remove(&key).is_some(),
            });
            let mut call = Box::pin(async move {
                match verb {
                    0 => node.set(key, value).await.map(|()| true),
                    1 => node.set_if_absent(key, value, Expiry::DEFAULT).await,
                    2 => node.expire(&key, ms(60_000)).await,
                    _ => node.delete(&key).await,
                }
            });
            assert!(unconstrained(&mut call).now_or_never().is_none());
            calls.push(call);
            if random.u8(..8) == 0 {
                sleep(ms(1)).await;
            }
        }
        assert_eq!(try_join_all(calls).await.unwrap(), expected, "seed {seed}");
        for reader in [&node, &plain(&store).await] {
            assert_eq!(reader.get_many(0..3).await.unwrap(), model, "seed {seed}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn many_writers_of_one_key_need_two_trips() {
    let server = Simulated::default();
    let node = plain(&server.store().await).await;
    unconstrained(try_join_all((0..30).map(|value| node.set(1, value)))).await.unwrap();
    assert_eq!(server.state().batches.len(), 2);
    assert_eq!(node.get(&1).await.unwrap(), Some(29));
}

#[tokio::test(start_paused = true)]
async fn three_times_the_capacity_levels_off_and_spares_a_quiet_table() {
    let server = Simulated::default();
    let store = server.store().await;
    let (busy, quiet) = (plain(&store).await, named("quiet").build_shared(&store).await.unwrap());
    quiet.set(0, 1).await.unwrap();
    server.state().time_per_call = SLOW;
    let (recycles, mut floods, mut quiet_calls) = (server.state().recycles, Vec::new(), Vec::new());
    for step in 0..100 {
        floods.push(flood(&busy, step * 300..(step + 1) * 300));
        quiet_calls.push(flood(&quiet, step + 1..step + 2).join_all());
        sleep(ms(100)).await;
        store.health().unwrap();
    }
    let served: usize = server.state().batches.iter().map(|(calls, _)| calls).sum();
    assert!(served >= 9_000, "90% of what it can do in 10 s");
    let stored = server.state().entries.len();
    assert!(stored >= 7_500, "the repeats of refused sets leave most of that to calls: {stored}");
    let start = Instant::now();
    busy.set(u32::MAX, 1).await.unwrap();
    assert!(start.elapsed() < 2 * TIMEOUT, "a call after the spike does not wait for the backlog");

    assert!(join_all(quiet_calls).await.concat().iter().all(Result::is_ok));
    let results = join_all(floods.into_iter().map(JoinSet::join_all)).await.concat();
    let (stored, refused): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    assert!(refused.len() > 10_000);
    assert!(refused.into_iter().all(|result| kind(result) == Some(ErrorKind::Overloaded)));
    assert_eq!(server.state().entries.len(), stored.len() + 102, "a refused set is never sent");
    assert_eq!((server.state().recycles, quiet.local().contains(&0)), (recycles, true));
}

#[tokio::test(start_paused = true)]
async fn a_call_is_refused_only_after_five_timeouts() {
    let server = Simulated::default();
    let node = plain(&server.store().await).await;
    server.state().time_per_call = SLOW;
    let (mut calls, start) = (flood(&node, 0..10_000), Instant::now());
    while calls.join_next().await.unwrap().unwrap().is_ok() {}
    assert!((5 * TIMEOUT..6 * TIMEOUT).contains(&start.elapsed()), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_refuses_at_once_and_only_an_init_runs() {
    let server = Simulated::default();
    let store = server.store().await;
    let builder = named("rows").local_ttl(ms(100)).stale_if_error(ms(60_000));
    let node =
        builder.loader_fn(|_| async { Ok(Some(LOADED)) }).build_shared(&store).await.unwrap();
    node.set(1, 4).await.unwrap();
    sleep(ms(200)).await;
    server.state().time_per_call = SLOW;
    let _flood = flood(&node, 10..70_000);
    sleep(ms(1)).await;

    let start = Instant::now();
    assert_eq!(kind(node.set(2, 1).await), Some(ErrorKind::Overloaded));
    assert_eq!(kind(node.get(&2).await), Some(ErrorKind::Overloaded));
    assert_eq!(kind(node.get_or_load(&3, || async { Ok(5) }).await), Some(ErrorKind::Overloaded));
    assert_eq!(node.get(&1).await.unwrap(), Some(4), "the stale value");
    assert_eq!(node.get_or_init(&4, || async { 5 }).await, 5);
    assert_eq!(start.elapsed(), ms(0));
}

#[tokio::test(start_paused = true)]
async fn tasks_that_have_not_started_count_against_a_busy_table_only() {
    let server = Simulated::default();
    let store = server.store().await;
    let (busy, quiet) = (plain(&store).await, named("quiet").build_shared(&store).await.unwrap());
    busy.set(1, 0).await.unwrap();
    server.state().time_per_call = SLOW;
    let _flood = flood(&busy, 10..500);
    sleep(ms(1)).await;
    let runtime = Handle::current();
    let spawn_backlog = move || (0..65_536).for_each(|_| drop(runtime.spawn(async {})));
    std::thread::spawn(spawn_backlog).join().unwrap();

    let (set, get, quiet_set) = tokio::join!(busy.set(1, 1), busy.get(&2), quiet.set(1, 1));
    assert_eq!([kind(set), kind(get)], [Some(ErrorKind::Overloaded); 2]);
    assert!(!busy.local().contains(&1), "a failed write leaves no copy");
    quiet_set.unwrap();
    busy.set(1, 1).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn answers_push_no_task_to_the_back_of_tokios_queue() {
    const CALLERS: u32 = 20_000;
    let server = Simulated::default();
    let (node, started) = (plain(&server.store().await).await, Arc::new(AtomicU32::new(0)));
    server.state().time_per_call = SLOW / 100;
    let call = |key| {
        let (node, started) = (node.clone(), started.clone());
        async move {
            started.fetch_add(1, SeqCst);
            node.set(key, 1).await.unwrap();
            let depth = Handle::current().metrics().global_queue_depth();
            (started.load(SeqCst) == CALLERS).then_some(depth)
        }
    };
    let depths = JoinSet::from_iter((0..CALLERS).map(call)).join_all().await;
    assert_eq!(depths.into_iter().flatten().max(), Some(0));
}

#[tokio::test(start_paused = true)]
async fn bulk_calls_pace_themselves() {
    let server = Simulated::default();
    let store = server.store().await;
    server.state().time_per_call = SLOW / 4;
    let keys = 0..70_000;
    plain(&store).await.set_many(keys.clone().map(|key| (key, key))).await.unwrap();
    let node = named("rows").load_timeout(ms(60_000)).build_shared(&store).await.unwrap();
    assert_eq!(node.get_many(keys.clone()).await.unwrap().len(), keys.len());
    assert_eq!(node.delete_many(keys.clone()).await.unwrap(), keys.len() as u64);
}

#[tokio::test(start_paused = true)]
async fn leases_renew_together_and_pass_waiting_calls() {
    let server = Simulated::default();
    let store = server.store().await;
    let slow = named("slow").loader_fn(|_| sleep(ms(5_000)).map(|()| Ok(Some(LOADED))));
    let slow = slow.build_shared(&store).await.unwrap();
    let loads = futures::stream::iter(0..500).for_each_concurrent(None, |key| {
        let slow = slow.clone();
        async move {
            sleep(ms(key.into())).await;
            slow.get(&key).await.unwrap();
        }
    });
    let watch = async {
        sleep(ms(600)).await;
        server.state().time_per_call = ms(900);
        let _busy = flood(&plain(&store).await, 0..1);
        sleep(ms(1)).await;
        server.state().time_per_call = ms(0);
        server.state().batches.clear();
        sleep(ms(3_000)).await;
        std::mem::take(&mut server.state().batches)
    };
    let ((), trips) = tokio::join!(loads, watch);
    assert!(trips.iter().map(|(calls, _)| calls).sum::<usize>() >= 1_000);
    assert!(trips.len() <= 20, "{}", trips.len());
}

#[tokio::test(start_paused = true)]
async fn a_spike_on_one_counter_fails_only_its_excess() {
    let server = Simulated::default();
    let builder = Table::<u32, i64>::builder().name("counts");
    let counts = builder.build_shared(&server.store().await).await.unwrap();
    let calls = (0..70_000).map(|_| counts.clone());
    let calls = calls.map(async |counts| counts.increment(1, 1, Expiry::NEVER).await);
    let results = JoinSet::from_iter(calls).join_all().await;
    assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 65_536);
}
