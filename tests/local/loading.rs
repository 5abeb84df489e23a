//! Sharing, failure, nesting, queueing and batching of loads.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use ebbcache::{
    BatchLoader, BoxError, Builder, ErrorKind, LoadingTable, Table, Ttl, WeakLoadingTable,
    async_trait,
};
use futures::future::join_all;
use tokio::join;
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn callers_that_miss_during_a_load_or_just_as_it_ends_share_it() {
    let source = Source::default();
    let table = Table::builder().expiry(secs(5)).loader(source.clone()).build();
    let arrive = async |at| {
        sleep(ms(at)).await;
        table.get(&1).await.unwrap()
    };
    assert_eq!(join_all((0..=100).chain([100; 20]).map(arrive)).await, [Some(1); 121]);
    assert_eq!(table.ttl(&1), Some(Ttl::In(secs(5))), "its life starts when it is stored");
    let stats = table.stats();
    assert_eq!((source.calls(), stats.loads, stats.load_time), (1, 1, ms(100)));
}

#[tokio::test(start_paused = true)]
async fn a_load_finishes_although_every_caller_gives_up() {
    let source = Source::default();
    let table = Table::builder().loader(source.clone()).build();
    for _ in 0..9 {
        assert!(timeout(ms(10), table.get(&1)).await.is_err());
    }
    sleep(ms(11)).await;
    assert_eq!((table.local().get(&1).await, source.calls()), (Some(1), 1));
}

#[tokio::test(start_paused = true)]
async fn the_first_caller_leaving_does_not_hurt_the_rest() {
    let table = Table::builder().loader(Source::default()).build();
    let (first, second) = join!(timeout(ms(10), table.get(&1)), table.get(&1));
    assert!(first.is_err() && second.unwrap() == Some(1));
}

#[tokio::test(start_paused = true)]
async fn one_failure_reaches_all_callers_and_leaves_the_key_loadable() {
    for (reply, limit, kind, text) in [
        (Reply::Failure, HOUR, ErrorKind::Loader, "database is down"),
        (Reply::Panic, HOUR, ErrorKind::Panicked, "loader bug"),
        (Reply::CallNumber, ms(50), ErrorKind::TimedOut, "50ms"),
    ] {
        let source = Source::replying(reply);
        let table = Table::builder().load_timeout(limit).loader(source.clone()).build();
        for result in join_all((0..1_000).map(|_| table.get(&1))).await {
            let error = result.unwrap_err();
            assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
            assert_eq!(error.downcast_ref::<std::io::Error>().is_some(), kind == ErrorKind::Loader);
        }
        assert_eq!((source.calls(), table.stats().load_errors), (1, 1));
        assert_eq!(table.get_or_load(&1, || async { Ok(7) }).await.unwrap(), 7);
    }
}

#[tokio::test]
async fn a_panic_before_the_future_is_an_error_too() {
    let broken = || -> std::future::Ready<Result<Option<u8>, BoxError>> { panic!("early") };
    let table = Table::builder().loader_fn(move |_: u8| broken()).build();
    assert_eq!(table.get(&1).await.unwrap_err().kind(), ErrorKind::Panicked);
    let (own, joined) = join!(table.get_via(&1, broken), table.get_or_load(&1, || async { Ok(1) }));
    assert_eq!([own.unwrap_err().kind(), joined.unwrap_err().kind()], [ErrorKind::Panicked; 2]);
}

#[tokio::test(start_paused = true)]
async fn different_keys_load_at_the_same_time() {
    let (table, start) = (Table::builder().loader(Source::default()).build(), Instant::now());
    let (one, many) = join!(table.get(&1), table.get_many([1, 2, 3, 3]));
    assert_eq!((one.unwrap(), many.unwrap().len(), table.stats().loads), (Some(1), 3, 3));
    assert_eq!(start.elapsed(), ms(100));
}

/// A table whose loader waits a moment, and then loads the key that `next` names.
fn nested(builder: Builder<u32, u32>, next: fn(u32) -> Option<u32>) -> LoadingTable<u32, u32> {
    let own = Arc::new(OnceLock::<WeakLoadingTable<u32, u32>>::new());
    let weak = own.clone();
    let load = move |key| {
        let table = weak.get().unwrap().upgrade().unwrap();
        async move {
            sleep(ms(1)).await;
            let Some(next) = next(key) else { return Ok(Some(0)) };
            Ok(table.get(&next).await?.map(|depth| depth + 1))
        }
    };
    let table = builder.loader_fn(load).build();
    own.set(table.downgrade()).unwrap();
    table
}

#[tokio::test(start_paused = true)]
async fn a_deep_chain_of_loads_needs_one_permit() {
    let table = nested(Table::builder().max_concurrent_loads(1), |n| n.checked_sub(1));
    // Key 100 is queued behind key 200, whose chain then needs it.
    let (deep, queued) = join!(table.get(&200), table.get(&100));
    assert_eq!((deep.unwrap(), queued.unwrap()), (Some(200), Some(100)));
}

#[tokio::test(start_paused = true)]
async fn a_cycle_fails_at_once_in_one_chain_and_across_chains() {
    let start = Instant::now();
    assert_eq!(nested(Table::builder(), Some).get(&0).await.unwrap_err().kind(), ErrorKind::Cycle);
    let table = nested(Table::builder(), |n| Some((n + 1) % 3));
    assert_eq!(table.get(&0).await.unwrap_err().kind(), ErrorKind::Cycle);
    assert_eq!(start.elapsed(), ms(4));
    let (first, _) = join!(table.get(&0), table.get(&1));
    assert_eq!((first.unwrap_err().kind(), start.elapsed()), (ErrorKind::Cycle, ms(6)));
}

#[tokio::test]
async fn a_load_may_ask_another_table_for_the_same_key() {
    let (outer, inner) = (Table::<u8, u8>::new(), Table::<u8, u8>::new());
    let load = || async move { Ok(inner.get_or_load(&1, || async { Ok(5) }).await?) };
    assert_eq!(outer.get_or_load(&1, load).await.unwrap(), 5);
}

#[tokio::test(start_paused = true)]
async fn queued_loads_wait_their_turn_time_out_or_never_start() {
    let source = Source::default();
    let table = Table::builder()
        .max_concurrent_loads(2)
        .load_timeout(ms(250))
        .loader(source.clone())
        .build();
    assert_eq!(table.get_many(0..6).await.unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!((table.len(), source.calls()), (4, 6));

    assert!(timeout(ms(10), table.get_many(10..20)).await.is_err());
    sleep(secs(1)).await;
    assert_eq!((table.len(), source.calls()), (6, 8));
    assert_eq!(table.get(&19).await.unwrap(), Some(9));
}

#[tokio::test(start_paused = true)]
async fn a_load_whose_turn_comes_with_its_timeout_never_starts() {
    let source = Source::default();
    let builder = Table::builder().max_concurrent_loads(2).load_timeout(ms(50));
    let table = builder.loader(source.clone()).build();
    // The first loads' timers fire first, and free their permits.
    let first = timeout(ms(10), table.get_many(0..2));
    assert!(first.await.is_err());
    let mut queued = Box::pin(table.get_many(2..20));
    assert!(futures::poll!(&mut queued).is_pending());
    run_tasks().await;
    tokio::time::advance(ms(50)).await;
    assert_eq!((queued.await.unwrap_err().kind(), source.calls()), (ErrorKind::TimedOut, 2));
}

#[derive(Clone, Default)]
struct Evens(Arc<Mutex<Vec<Vec<u32>>>>);

#[async_trait]
impl BatchLoader<u32, u32> for Evens {
    async fn load_many(&self, keys: &[u32]) -> Result<HashMap<u32, u32>, BoxError> {
        self.0.lock().unwrap().push(keys.to_vec());
        sleep(ms(100)).await;
        if keys.contains(&13) {
            return Err("unlucky".into());
        }
        Ok(keys.iter().chain(&[100]).filter(|key| *key % 2 == 0).map(|key| (*key, *key)).collect())
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_holds_the_keys_that_are_neither_cached_nor_loading() {
    let source = Evens::default();
    let table = Table::builder().batch_loader(source.clone()).build();
    table.set(0, 50).await;
    let (_, many, _) = join!(table.get(&2), table.get_many([0, 1, 2, 4, 4, 6]), table.delete(&6));
    assert_eq!(many.unwrap(), HashMap::from([(0, 50), (2, 2), (4, 4), (6, 6)]));
    assert!(table.get_many([]).await.unwrap().is_empty());
    assert_eq!(*source.0.lock().unwrap(), [vec![2], vec![1, 4, 6]]);
    assert_eq!(table.len(), 3, "neither the deleted key nor the one not asked for is kept");

    let (_, many) = join!(table.get(&13), table.get_many([13, 14]));
    assert!(many.is_err() && table.contains(&14));
}

#[tokio::test(start_paused = true)]
async fn nothing_leaks_from_loads_that_succeed_fail_or_are_abandoned() {
    let token = Arc::new(());
    let load = |(n, token): (u32, Arc<()>)| async move {
        sleep(ms(2)).await;
        [Ok(Some(token)), Ok(None), Err("down".into())].into_iter().nth(n as usize % 3).unwrap()
    };
    let builder =
        Table::builder().not_found_ttl(HOUR).error_backoff(HOUR).max_concurrent_loads(600);
    let table = builder.loader_fn(load).build();
    for round in 0..100 {
        let keys = (0..1_000).map(|n| (round * 1_000 + n, token.clone()));
        let finished = timeout(ms(if round % 2 == 0 { 1 } else { 10 }), table.get_many(keys)).await;
        assert_eq!(finished.is_ok(), round % 2 == 1);
    }
    table.clear().await;
    assert_eq!(Arc::strong_count(&token), 1);
}

#[tokio::test(start_paused = true)]
async fn dropping_the_table_ends_its_loads() {
    let (table, (running, ended)) = (Table::<u8, u8>::new(), tokio::sync::oneshot::channel::<()>());
    let load = || async move {
        let _running = running;
        std::future::pending().await
    };
    assert!(timeout(ms(1), table.get_or_load(&1, load)).await.is_err());
    drop(table);
    assert!(timeout(ms(1), ended).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_large_get_many_lets_other_tasks_run() {
    const KEYS: u32 = 20_000;
    let table = Table::builder().loader_fn(|key: u32| async move { Ok(Some(key)) }).build();
    for _cold_then_warm in 0..2 {
        let (mut call, mut most_in_a_poll) = (Box::pin(table.get_many(0..KEYS)), 0);
        let reads = || table.stats().hits + table.stats().misses;
        let found = std::future::poll_fn(|cx| {
            let (before, polled) = (reads(), call.as_mut().poll(cx));
            most_in_a_poll = most_in_a_poll.max(reads() - before);
            polled
        });
        assert_eq!(found.await.unwrap().len(), KEYS as usize);
        assert_eq!(most_in_a_poll, 1_024);
    }
}

#[tokio::test(start_paused = true)]
async fn a_report_of_a_loaders_error_gives_each_cause_once() {
    let fail = |_: u8| async {
        let error = anyhow::anyhow!("connection refused").context("no such pool");
        Err::<Option<u8>, _>(error.into())
    };
    let error = Table::builder().loader_fn(fail).build().get(&1).await.unwrap_err();
    let report = format!("{:#}", anyhow::Error::from(error));
    assert_eq!(report, "the loader failed: no such pool: connection refused");
}

#[tokio::test(start_paused = true)]
async fn two_loads_that_wait_for_each_other_end_at_once() {
    let (table, start) = (Table::<u8, u8>::new(), tokio::time::Instant::now());
    let load = |key, other| {
        let inner = table.clone();
        let needs_other = async move {
            sleep(ms(10)).await;
            Ok(inner.get_or_load(&other, || async { Ok(0) }).await?)
        };
        table.get_or_load(key, || needs_other)
    };
    let (a, b) = tokio::join!(load(&1, 2), load(&2, 1));
    assert_eq!([a, b].map(|result| result.unwrap_err().kind()), [ErrorKind::Cycle; 2]);

    let table = &table;
    let init = |key, other| {
        table.get_or_init(key, move || async move {
            sleep(ms(10)).await;
            table.get_or_init(&other, async || 0).await + 1
        })
    };
    assert_eq!(tokio::join!(biased; init(&1, 2), init(&2, 1)), (2, 1));
    assert_eq!(start.elapsed(), ms(20));
}
