//! Calls from code that is not async.

use std::cell::RefCell;
use std::future::pending;
use std::sync::mpsc::channel;
use std::thread;

use ebbcache::{SyncTable, Table};
use futures::{FutureExt, poll};
use tokio::task::coop::has_budget_remaining;

use crate::support::*;

type Numbers = Table<u32, usize>;

/// Waits until this many reads have missed, and then long enough for them to join a flight.
fn until_misses(table: &Numbers, misses: u64) {
    while table.stats().misses < misses {
        thread::yield_now();
    }
    thread::sleep(ms(20));
}

#[test]
fn racing_threads_share_one_init_which_holds_no_lock() {
    for result in [Ok(7), Err("down")] {
        let table = Numbers::new();
        let tides: SyncTable<'_, _, _> = table.sync();
        let init = || {
            until_misses(&table, 8);
            (2..500).for_each(|key| _ = tides.set(key, 0));
            result
        };
        thread::scope(|scope| {
            for thread in [(); 8].map(|()| scope.spawn(move || tides.get_or_try_init(&1, init))) {
                assert_eq!(thread.join().unwrap(), result.map_err(Into::into));
            }
        });
        assert_eq!((table.stats().loads, tides.get(&1)), (1, result.ok()));
    }
}

#[tokio::test]
async fn a_task_with_no_budget_left_waits_for_another_threads_init() {
    let (table, (started, has_started)) = (Numbers::new(), channel());
    let (own, start) = (table.clone(), std::time::Instant::now());
    let thread = thread::spawn(move || {
        own.sync().get_or_init(&1, || (started.send(()), until_misses(&own, 2), 7).2)
    });
    has_started.recv().unwrap();
    while tokio::task::coop::consume_budget().now_or_never().is_some() {}
    assert_eq!((table.sync().get_or_init(&1, || 8), thread.join().unwrap()), (7, 7));
    assert!(start.elapsed() < secs(30), "it slept until `load_timeout`");
}

#[test]
fn a_thread_takes_over_from_a_panic_or_a_stall() {
    for stalls in [false, true] {
        let table = &Numbers::builder().load_timeout(if stalls { ms(50) } else { HOUR }).build();
        let ((started, has_started), (finish, may_finish)) = (channel(), channel());
        let init = move || {
            started.send(()).unwrap();
            until_misses(table, 2);
            assert!(stalls, "a bug in the init");
            may_finish.recv().unwrap()
        };
        thread::scope(|scope| {
            let first = scope.spawn(|| table.sync().get_or_init(&1, init));
            has_started.recv().unwrap();
            assert_eq!(table.sync().get_or_init(&1, || 2), 2);
            _ = finish.send(1);
            assert_eq!(first.join().ok(), stalls.then_some(1));
        });
        assert_eq!(table.sync().get(&1), Some(2));
    }
}

#[test]
fn a_thread_does_not_wait_for_an_init_that_is_overdue_already() {
    let table = Numbers::builder().load_timeout(secs(1)).build();
    let stalled = || {
        thread::sleep(secs(1));
        let (own, (done, is_done)) = (table.clone(), channel());
        thread::spawn(move || done.send(own.sync().get_or_init(&1, || 2)));
        is_done.recv_timeout(ms(900)).unwrap() + 10
    };
    assert_eq!((table.sync().get_or_init(&1, stalled), table.sync().get(&1)), (12, Some(2)));
}

#[tokio::test(start_paused = true)]
async fn a_sync_init_never_waits_for_an_async_load_on_its_thread() {
    let table = Table::builder().load_timeout(HOUR).loader(Source::default()).build();
    let mut load = Box::pin(table.get(&1));
    let mut init = Box::pin(table.get_or_init(&2, || tokio::time::sleep(ms(5)).map(|()| 5)));
    assert!(poll!(&mut load).is_pending() && poll!(&mut init).is_pending());
    assert_eq!([1, 2].map(|key| table.sync().get_or_init(&key, || 7)), [7; 2]);
    assert_eq!((load.await.unwrap(), init.await), (Some(1), 5));
    assert_eq!([1, 2].map(|key| table.sync().get(&key)), [Some(7); 2]);
}

#[tokio::test]
async fn async_callers_join_a_sync_init_and_a_write_beats_it() {
    let table = Table::builder().loader(Source::default()).build();
    let ((started, has_started), (finish, may_finish)) = (channel(), channel());
    let (own, init) =
        (table.clone(), move || started.send(()).map(|()| may_finish.recv().unwrap()));
    let thread = thread::spawn(move || own.sync().get_or_try_init(&1, init));
    has_started.recv().unwrap();
    let mut joined =
        Box::pin(async { tokio::join!(table.get(&1), table.get_or_init(&1, pending)) });
    assert!(poll!(&mut joined).is_pending());
    table.delete(&1).await;
    finish.send(7).unwrap();
    assert!(matches!(joined.await, (Ok(Some(7)), 7)));
    assert_eq!((thread.join().unwrap(), table.contains(&1)), (Ok(7), false));
}

#[tokio::test]
async fn they_finish_beside_suspended_calls_and_spend_no_budget() {
    let table = Numbers::new();
    let fill = || (0..20_000).for_each(|key| _ = table.sync().get_or_init(&key, || 0));
    fill();
    assert!(has_budget_remaining());
    let (mut retain, mut resize) =
        (Box::pin(table.retain(|_, _| true)), Box::pin(table.resize(15_000)));
    assert!(poll!(&mut retain).is_pending() && poll!(&mut resize).is_pending());
    while tokio::task::coop::consume_budget().now_or_never().is_some() {}

    table.sync().retain(|key, _| key % 2 == 0);
    assert_eq!(table.len(), 10_000);
    table.sync().resize(100);
    assert_eq!(table.len(), 100);
    fill();
    assert!(table.len() <= 100);
    table.sync().clear();
    assert!(table.is_empty());
}

#[test]
fn a_task_that_runs_while_a_sync_init_blocks_on_its_runtime_is_no_part_of_that_init() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let table = Table::builder().loader(Source::default()).build();
    let own = table.clone();
    let bystander = runtime.spawn(async move { own.get(&1).await });
    assert_eq!(table.sync().get_or_init(&1, || runtime.block_on(run_tasks().map(|()| 7))), 7);
    assert_eq!(runtime.block_on(bystander).unwrap().unwrap(), Some(7));
}

#[test]
fn they_work_in_a_drop_as_its_thread_ends() {
    struct Farewell(Numbers);
    impl Drop for Farewell {
        fn drop(&mut self) {
            let inner = || self.0.sync().get_or_init(&2, || 5);
            self.0.sync().set_with(3, self.0.sync().get_or_init(&2, inner), HOUR);
        }
    }
    thread_local!(static FAREWELL: RefCell<Option<Farewell>> = const { RefCell::new(None) });
    let table = Numbers::new();
    let own = table.clone();
    let work = move || {
        // Tokio's test clock needs its own thread-local to outlive ours.
        _ = tokio::runtime::Handle::try_current();
        FAREWELL.set(Some(Farewell(own.clone())));
        own.sync().get_or_init(&1, || 1)
    };
    thread::spawn(work).join().unwrap();
    assert_eq!(table.sync().get(&3), Some(5));
}

#[test]
fn memory_follows_the_live_entries_with_no_runtime() {
    let table = Numbers::builder().expiry(ms(20)).build();
    for round in 0..10 {
        (0..2_000).for_each(|key| _ = table.sync().get_or_init(&(round * 2_000 + key), || 0));
        thread::sleep(ms(25));
    }
    assert!(table.len() <= 4_000, "{} entries", table.len());
}
