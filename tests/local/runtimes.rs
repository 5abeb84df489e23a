//! Tables that outlive, lack or move between runtimes, and the real clock.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{LazyLock, mpsc};

use ebbcache::{Builder as Settings, ErrorKind, Event, Expiry, LoadingTable, Table};
use futures::FutureExt;
use futures::executor::block_on;
use tokio::runtime::{Builder, Runtime};
use tokio::time::{Instant, sleep, timeout};

use crate::revocation::{PATHS, load};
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

/// A table whose load of key 1 has begun on a runtime that is then left alone.
fn begun_elsewhere(settings: Settings<u32, usize>) -> (LoadingTable<u32, usize>, Runtime) {
    let (table, first) = (settings.loader(Source::default()).build(), paused());
    first.block_on(async { timeout(ms(10), table.get(&1)).await.unwrap_err() });
    (table, first)
}

#[test]
fn a_caller_gets_a_value_although_the_loads_runtime_ends_or_is_not_driven() {
    for (ends, path) in [true, false].into_iter().flat_map(|ends| PATHS.map(|path| (ends, path))) {
        let (table, first) = begun_elsewhere(Table::builder());
        let mut first = Some(first);
        paused().block_on(async {
            let (start, mut call) = (Instant::now(), Box::pin(load(&table, path)));
            assert!((&mut call).now_or_never().is_none());
            if let Some(first) = first.take_if(|_| ends) {
                first.shutdown_background();
            }
            assert!(timeout(secs(30), call).await.unwrap().is_some(), "{path}");
            assert!(start.elapsed() <= if ends { ms(100) } else { ms(2_100) }, "{path}");
            assert!(table.contains(&1));
        });
    }
}

#[test]
fn a_get_many_notices_an_undriven_runtime_once_for_all_its_keys() {
    let (table, first) = begun_elsewhere(Table::builder());
    first.block_on(async { timeout(ms(10), table.get_many(0..40)).await.unwrap_err() });
    paused().block_on(async {
        let start = Instant::now();
        assert_eq!(table.get_many(0..40).await.unwrap().len(), 40);
        assert!(start.elapsed() <= ms(2_100));
    });
}

#[test]
fn a_caller_that_times_out_first_leaves_the_load_to_its_own_runtime() {
    let own = paused();
    let settings = Table::<u8, u8>::builder().runtime(own.handle().clone()).error_backoff(HOUR);
    let table = settings.loader_fn(|_| std::future::pending()).build();
    let times_out = || async { table.get(&1).await.unwrap_err().kind() == ErrorKind::TimedOut };
    assert!(paused().block_on(times_out()));
    own.block_on(async {
        sleep(secs(60)).await;
        let start = Instant::now();
        assert!(times_out().await && start.elapsed().is_zero(), "the error was not remembered");
    });
}

#[test]
fn turns_that_an_undriven_runtime_holds_go_to_others() {
    let (table, first) = begun_elsewhere(Table::builder().max_concurrent_loads(1));
    first.block_on(async { assert!(table.get(&2).now_or_never().is_none()) });
    paused().block_on(async {
        assert_eq!(table.get_many([1, 2, 3]).await.unwrap().len(), 3);
    });
}

#[test]
fn a_caller_that_takes_over_still_keeps_to_its_own_timeout() {
    let (table, _first) = begun_elsewhere(Table::builder().load_timeout(secs(8)));
    paused().block_on(async {
        let start = Instant::now();
        let call = timeout(HOUR, table.get_via(&1, std::future::pending));
        assert_eq!(call.await.unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(start.elapsed(), secs(8));
    });
}

#[test]
fn callers_on_two_runtimes_that_are_both_driven_share_one_load() {
    let (first, second) = (Runtime::new().unwrap(), Runtime::new().unwrap());
    let (open, gate) = futures::channel::oneshot::channel();
    let table = Table::<u8, u8>::builder().load_timeout(secs(8)).build();
    let mut begun = Box::pin(table.get_or_load(&1, || async { Ok(gate.await?) }));
    first.block_on(async { assert!((&mut begun).now_or_never().is_none()) });
    second.block_on(async {
        // Long enough for a probe to be sent, and for its answer to be due.
        let open_later = sleep(ms(2_200)).map(|()| open.send(1));
        let (joined, _) = tokio::join!(table.get_or_load(&1, || async { Ok(2) }), open_later);
        assert_eq!((joined.unwrap(), table.stats().loads), (1, 1));
    });
}

#[test]
fn a_caller_with_no_timers_waits_no_longer_than_load_timeout() {
    let (end, ended) = mpsc::channel();
    std::thread::spawn(move || {
        let undriven = paused();
        let settings = Table::<u8, u8>::builder().load_timeout(ms(30));
        let table = settings.runtime(undriven.handle().clone()).build();
        let error = block_on(table.get_or_load(&1, || async { Ok(1) })).unwrap_err();

        let mut stalled = Box::pin(table.get_or_init(&2, std::future::pending));
        assert!((&mut stalled).now_or_never().is_none());
        let without_timers = Builder::new_current_thread().build().unwrap();
        end.send((error.kind(), without_timers.block_on(table.get_or_init(&2, async || 2))))
    });
    assert_eq!(ended.recv_timeout(secs(20)), Ok((ErrorKind::TimedOut, 2)));
}

#[test]
fn a_refresh_that_an_undriven_runtime_holds_does_not_keep_an_old_value() {
    let table = Table::builder().refresh_after(ms(0)).loader(Source::default()).build();
    let undriven = paused();
    table.sync().set(1, 0);
    undriven.block_on(table.get(&1)).unwrap();
    paused().block_on(async {
        for _ in 0..40 {
            sleep(secs(1)).await;
            table.get(&1).await.unwrap();
        }
        assert_ne!(table.get(&1).await.unwrap(), Some(0));
    });
}

#[test]
fn a_thread_locals_drop_may_use_a_table_after_tokios_own_are_gone() {
    struct Farewell(Table<u8, u8>, mpsc::Sender<bool>);
    impl Drop for Farewell {
        fn drop(&mut self) {
            let use_tables = AssertUnwindSafe(|| {
                self.0.sync().set_with(1, 7, HOUR);
                self.0
                    .sync()
                    .get_or_init(&2, || Table::<u8, _>::new().sync().get_or_init(&2, || 2));
                self.0.sync().get(&1) == Some(7) && self.0.peek(&2).is_some()
            });
            self.1.send(catch_unwind(use_tables).unwrap_or(false)).unwrap();
        }
    }
    thread_local!(static FAREWELL: RefCell<Option<Farewell>> = const { RefCell::new(None) });
    let (end, ended) = mpsc::channel();
    std::thread::spawn(move || {
        // Thread-locals are dropped last first, so this one must be older than Tokio's.
        FAREWELL.set(None);
        let table = Table::new();
        paused().block_on(table.set(0, 0));
        FAREWELL.set(Some(Farewell(table, end)));
    });
    assert_eq!(ended.recv_timeout(secs(20)), Ok(true));
}
