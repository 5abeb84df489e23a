//! `stale_if_slow`.

use ebbcache::{Builder, LoadingTable, Table};
use futures::FutureExt;
use tokio::join;
use tokio::time::{Instant, sleep};

use crate::support::*;

/// Keys 1 and 2 have the stale value 9.
async fn stale(builder: Builder<u32, usize>, patience: u64) -> LoadingTable<u32, usize> {
    let builder = builder.stale_if_error(HOUR).stale_if_slow(ms(patience));
    let table = builder.loader(Source::default()).build();
    for key in [1, 2] {
        table.set_with(key, 9, secs(1)).await;
    }
    sleep(secs(1)).await;
    table
}

/// The value, whether it was stale, and how many milliseconds the call took.
async fn get_at(table: &LoadingTable<u32, usize>, at: u64, key: u32) -> (usize, bool, u128) {
    sleep(ms(at)).await;
    let (start, entry) = (Instant::now(), table.get_entry(&key).await.unwrap().unwrap());
    (entry.value, entry.stale, start.elapsed().as_millis())
}

#[tokio::test(start_paused = true)]
async fn callers_wait_once_and_the_load_goes_on() {
    let table = stale(Table::builder(), 30).await;
    let get = |at| get_at(&table, at, 1);
    let expected = ((9, true, 30), (9, true, 10), (9, true, 0), (1, false, 0));
    assert_eq!(join!(get(0), get(20), get(60), get(101)), expected);
    assert_eq!((table.stats().stale_served, table.stats().loads), (3, 1));
    assert_eq!(get_at(&table, 0, 3).await, (2, false, 100), "with no stale value it waits");
}

#[tokio::test(start_paused = true)]
async fn a_load_that_is_quick_enough_answers() {
    assert_eq!(get_at(&stale(Table::builder(), 101).await, 0, 1).await, (1, false, 100));
}

#[tokio::test(start_paused = true)]
async fn zero_answers_at_once_and_a_queued_load_still_runs() {
    let table = stale(Table::builder().max_concurrent_loads(1), 0).await;
    let found = table.get_many([1, 2]).now_or_never().unwrap().unwrap();
    assert_eq!(found, [(1, 9), (2, 9)].into());
    sleep(ms(201)).await;
    assert_eq!([1, 2].map(|key| table.sync().get(&key)), [Some(1), Some(2)]);
}

#[tokio::test(start_paused = true)]
async fn a_value_that_is_deleted_or_ends_during_the_wait_is_not_served() {
    let table = stale(Table::builder(), 30).await;
    let delete = sleep(ms(10)).then(|()| table.delete(&1));
    assert_eq!(join!(get_at(&table, 0, 1), delete).0, (1, false, 100));
    assert_eq!(get_at(&table, 3_600_000 - 110, 2).await, (2, false, 100));
}

#[tokio::test(start_paused = true)]
async fn an_inits_waiters_get_the_stale_value_and_its_caller_does_not() {
    let table = stale(Table::builder(), 30).await;
    let call = |value| table.get_or_init(&1, move || sleep(ms(100)).map(move |()| value));
    assert_eq!(join!(call(5), call(6), get_at(&table, 0, 1)), (5, 9, (9, true, 30)));
    assert_eq!(table.refresh(&2).await.unwrap(), Some(1), "nor does `refresh`");
}

#[tokio::test(start_paused = true)]
async fn misses_go_before_queued_refreshes_and_so_does_a_refresh_that_a_miss_joins() {
    let builder = Table::builder().max_concurrent_loads(4).refresh_after(secs(1));
    let table = builder.loader(Source::default()).build();
    (0..999).for_each(|key| _ = table.sync().set(key, 0));
    table.set_with(999, 0, ms(1_050)).await;
    sleep(secs(1)).await;
    table.get_many(0..1_000).await.unwrap();
    for key in [5_000, 999] {
        let start = tokio::time::Instant::now();
        assert_ne!(table.get(&key).await.unwrap(), Some(0));
        assert!(start.elapsed() <= ms(200), "{key}: {:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_init_rests_for_as_long_as_a_stale_value_can_answer() {
    let builder = Table::builder().stale_if_error(secs(15)).error_backoff(secs(10));
    let table = builder.loader(Source::default()).build();
    table.set_with(1, 7, ms(1)).await;
    sleep(ms(1)).await;
    let calls = &std::cell::Cell::new(0);
    let ask = || table.get_or_try_init(&1, || async move { Err(calls.replace(calls.get() + 1)) });
    for expected in [1, 2] {
        for _ in 0..100 {
            assert_eq!((ask().await, table.get(&1).await.unwrap()), (Ok(7), Some(7)));
        }
        assert_eq!(calls.get(), expected);
        sleep(secs(if expected == 1 { 10 } else { 5 })).await;
    }
    // The stale value has gone, and the error is not one that other callers can return.
    assert!(ask().await.is_err() && calls.get() == 3);
    assert_eq!(table.get(&1).await.unwrap(), Some(1));
}
