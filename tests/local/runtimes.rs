//! Tables that outlive, lack or move between runtimes, and the real clock.

use std::sync::LazyLock;

use ebbcache::{ErrorKind, Event, Expiry, Table};
use futures::executor::block_on;
use tokio::runtime::{Builder, Runtime};
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

fn paused() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

#[test]
fn a_static_table_restarts_its_expirer_in_each_runtime() {
    static TABLE: LazyLock<Table<u8, u8>> = LazyLock::new(Table::new);
    paused().block_on(TABLE.set_with(0, 0, HOUR));
    paused().block_on(async {
        TABLE.set(1, 1).await;
        sleep(2 * HOUR).await;
        assert_eq!(TABLE.len(), 1);
        TABLE.set_with(2, 2, secs(1)).await;
    });
    paused().block_on(async {
        TABLE.set_with(3, 3, secs(1)).await;
        sleep(secs(2)).await;
        assert_eq!(TABLE.stats().expired, 2);
    });
}

#[test]
fn with_no_runtime_reads_honour_deadlines_and_loads_fail() {
    let table = Table::new();
    block_on(table.set_with(1, 1, ms(5)));
    std::thread::sleep(ms(6));
    assert_eq!(block_on(table.get(&1)), None);
    let error = block_on(table.get_or_load(&1, || async { Ok(2) })).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoRuntime);
    assert_eq!(paused().block_on(table.get_or_load(&1, || async { Ok(3) })).unwrap(), 3);
}

#[test]
fn a_table_given_a_runtime_works_from_plain_threads() {
    let runtime = Runtime::new().unwrap();
    let table = Table::builder().expiry(ms(5)).runtime(runtime.handle().clone()).build();
    let mut expired = table.subscribe_filtered(1, |event| matches!(event, Event::Expired { .. }));
    assert_eq!(block_on(table.get_or_load(&1, || async { Ok(2) })).unwrap(), 2);
    assert_eq!(block_on(expired.recv()).unwrap().key(), Some(&1));
}

#[test]
fn a_load_whose_runtime_ends_frees_its_callers_and_its_key() {
    let (table, runtime) = (Table::<u8, u8>::new(), paused());
    let mut caller = Box::pin(table.get_or_load(&1, std::future::pending));
    runtime.block_on(async { timeout(secs(1), &mut caller).await.unwrap_err() });
    drop(runtime);
    assert_eq!(block_on(caller).unwrap_err().kind(), ErrorKind::NoRuntime);
    assert_eq!(paused().block_on(table.get_or_load(&1, || async { Ok(3) })).unwrap(), 3);
}

#[test]
fn a_runtime_without_timers_fails_loads_and_spoils_nothing() {
    let table = Table::new();
    Builder::new_current_thread().build().unwrap().block_on(async {
        table.set_with(1, 1, secs(1)).await;
        assert!(table.get_or_load(&2, || async { Ok(2) }).await.is_err());
    });
    paused().block_on(async {
        assert_eq!(table.get_or_load(&2, || async { Ok(2) }).await.unwrap(), 2);
        sleep(secs(2)).await;
    });
    assert_eq!(table.stats().expired, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn on_the_real_clock_a_deadline_is_neither_early_nor_late() {
    let table = Table::new();
    for expiry in [Expiry::ttl(ms(30)), Expiry::ttl(ms(1_020))] {
        let deadline = table.upsert(1, expiry, |_| 1).await.expires_at.unwrap();
        loop {
            let before = Instant::now();
            if table.get(&1).await.is_none() {
                break assert!(Instant::now() + ms(1) >= deadline);
            }
            assert!(before < deadline + ms(1));
        }
    }
}

#[test]
fn with_no_runtime_writes_reclaim_keys_that_are_never_touched_again() {
    let table = Table::builder().expiry(ms(1)).build();
    for round in 0..10 {
        (0..5_000).for_each(|key| _ = block_on(table.set((round, key), ())));
        assert!(table.len() < 10_000);
        std::thread::sleep(ms(3));
    }
}

#[test]
fn writes_reclaim_for_an_expirer_whose_runtime_has_ended_or_is_not_driven() {
    let (ended, undriven) = (paused().handle().clone(), paused());
    for runtime in [ended, undriven.handle().clone()] {
        paused().block_on(async {
            let table = Table::builder().expiry(secs(1)).runtime(runtime).build();
            for round in 0..10 {
                for key in 0..5_000 {
                    table.set((round, key), ()).await;
                }
                assert!(table.len() < 10_000);
                sleep(secs(10)).await;
            }
        });
    }
}

#[test]
fn a_runtime_that_ends_with_a_long_queue_of_loads_fails_them_all() {
    let load = |_: u32| std::future::pending();
    let table = Table::<u32, ()>::builder().max_concurrent_loads(1).loader_fn(load).build();
    let (runtime, mut caller) = (paused(), Box::pin(table.get_many(0..50_000)));
    runtime.block_on(async { timeout(secs(1), &mut caller).await.unwrap_err() });
    drop(runtime);
    assert_eq!(block_on(caller).unwrap_err().kind(), ErrorKind::NoRuntime);
}

#[test]
fn a_queued_load_times_out_although_the_one_ahead_is_on_an_idle_runtime() {
    let table = Table::<u8, u8>::builder().max_concurrent_loads(1).load_timeout(secs(5)).build();
    let (idle, ask) = (paused(), |key| table.get_or_load(key, std::future::pending));
    idle.block_on(async { timeout(secs(1), ask(&1)).await.unwrap_err() });
    let answer = paused().block_on(async { timeout(secs(6), ask(&2)).await });
    assert_eq!(answer.unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn a_queued_refresh_whose_runtime_ends_frees_its_key() {
    let source = Source::default();
    let builder = Table::builder().max_concurrent_loads(1).refresh_after(ms(0)).expiry(ms(50));
    let (table, lasting) = (builder.loader(source.clone()).build(), paused());
    lasting.block_on(async {
        table.set(1, 0).await;
        timeout(ms(1), table.get(&2)).await.unwrap_err();
    });
    paused().block_on(table.get(&1)).unwrap();
    lasting.block_on(async {
        sleep(ms(60)).await;
        assert_eq!(table.get(&1).await.unwrap(), Some(2));
    });
}

#[test]
fn writes_reclaim_for_a_missing_expirer_after_many_entries_left_early() {
    let ended = paused().handle().clone();
    paused().block_on(async {
        let table = Table::builder().expiry(secs(5)).runtime(ended).build();
        for key in 0..20_000 {
            table.set(key, ()).await;
            table.delete(&key).await;
        }
        for key in 0..50_000 {
            table.set(key, ()).await;
            tokio::time::advance(ms(10)).await;
        }
        assert!(table.len() < 5_000, "{} are held, and 500 are live", table.len());
    });
}
