//! A load runs in a task of its own, whichever call began it, and that keeps to its time.

use std::future::pending;
use std::sync::{Arc, Mutex, mpsc};

use ebbcache::{BoxError, ErrorKind, LoadingTable, Table};
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use tokio::runtime::{Builder, Handle};
use tokio::task::{block_in_place, spawn};
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

type Load = BoxFuture<'static, Result<u32, BoxError>>;

/// A read of key 1 through each way to a load: a loader, a limited one, and a caller's closure.
fn reads(
    load: impl Fn() -> Load + Clone + Send + Sync + 'static,
) -> Vec<(LoadingTable<u32, u32>, BoxFuture<'static, u32>)> {
    let table = |limit: Option<usize>| {
        let (builder, load) = (Table::builder(), load.clone());
        let builder = limit.into_iter().fold(builder, |it, limit| it.max_concurrent_loads(limit));
        builder.loader_fn(move |_| load().map(|value| value.map(Some))).build()
    };
    let through_loader = |table: LoadingTable<u32, u32>| {
        (table.clone(), async move { table.get(&1).await.unwrap().unwrap() }.boxed())
    };
    let (plain, limited, other) = (table(None), table(Some(1)), table(None));
    let local = other.local().clone();
    let through_closure = async move { local.get_or_load(&1, load).await.unwrap() };
    vec![through_loader(plain), through_loader(limited), (other, through_closure.boxed())]
}

#[tokio::test]
async fn a_loader_does_not_see_its_callers_task_locals() {
    tokio::task_local!(static TENANT: u32);
    for (_, read) in reads(|| async { Ok(TENANT.try_get().unwrap_or(0)) }.boxed()) {
        assert_eq!(TENANT.scope(7, read).await, 0);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_loader_that_blocks_does_not_block_its_callers_poll() {
    let (open, gate) = mpsc::channel();
    let gate = Arc::new(Mutex::new(gate));
    let load = move || {
        let gate = gate.clone();
        async move { Ok(block_in_place(|| gate.lock().unwrap().recv_timeout(secs(10)))?) }.boxed()
    };
    for (_, mut read) in reads(load) {
        assert_eq!((&mut read).now_or_never(), None);
        open.send(7).unwrap();
        assert_eq!(read.await, 7);
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_is_no_longer_polled_holds_up_no_other() {
    for (table, mut first) in reads(|| sleep(ms(100)).map(|()| Ok(7)).boxed()) {
        assert_eq!((&mut first).now_or_never(), None);
        let second = spawn({
            let table = table.clone();
            async move { table.get(&1).await.unwrap() }
        });
        assert_eq!(timeout(ms(101), second).await.unwrap().unwrap(), Some(7));
        assert_eq!(table.stats().loads, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn loads_time_out_on_time_whenever_they_begin() {
    for limit in [ms(1), ms(7), secs(30)] {
        let builder = Table::builder().load_timeout(limit);
        let table = builder.loader_fn(|_: u64| pending::<Result<Option<()>, _>>()).build();
        let read = async |at| {
            sleep(ms(at)).await;
            let start = Instant::now();
            assert_eq!(table.get(&at).await.unwrap_err().kind(), ErrorKind::TimedOut);
            assert_eq!(start.elapsed(), limit, "begun at {at} ms");
        };
        join_all([0, 1, 2, 999, 1_000, 1_001, 29_999, 45_000].map(read)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_load_of_any_age_ends_with_its_table_and_leaves_no_task() {
    for age in [ms(0), ms(10), secs(5)] {
        let (table, token) = (Table::<u8, u8>::new(), Arc::new(()));
        let held = token.clone();
        let load = || pending().map(move |value| (held, value).1);
        assert!(table.get_or_load(&1, load).now_or_never().is_none());
        if !age.is_zero() {
            sleep(age).await;
        }
        drop(table);
        run_tasks().await;
        let tasks = Handle::current().metrics().num_alive_tasks();
        assert_eq!((Arc::strong_count(&token), tasks), (1, 0), "{age:?}");
    }
}

#[test]
fn a_load_times_out_although_its_threads_last_load_is_on_an_idle_runtime() {
    let builder = Table::builder().load_timeout(ms(20));
    let table = builder.loader_fn(|_: u8| pending::<Result<Option<()>, _>>()).build();
    let [idle, driven] =
        [(); 2].map(|()| Builder::new_current_thread().enable_time().build().unwrap());
    idle.block_on(async { assert!(table.get(&1).now_or_never().is_none()) });
    let read = driven.block_on(async { timeout(secs(10), table.get(&2)).await });
    assert_eq!(read.unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
}
