//! Changes that await: their turns, and what beats them.

use std::convert::Infallible;
use std::future::{pending, ready};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use ebbcache::{Change, Table, Ttl};
use futures::future::{join_all, try_join_all};
use futures::{FutureExt, poll};
use tokio::join;
use tokio::time::{Instant, sleep, timeout};

use crate::revocation::{WRITES, write};
use crate::support::*;

async fn add(table: &Table<u32, usize>, key: u32, delay: u64) -> Option<usize> {
    let next = move |old: Option<usize>| async move {
        sleep(ms(delay)).await;
        Ok::<_, Infallible>(Change::Set(old.unwrap_or(0) + 100))
    };
    table.compute(key, next).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn each_change_acts_as_its_call_does() {
    let table = Table::builder().expiry(secs(5)).build();
    let mut events = table.subscribe();
    let apply = |change| table.compute(1, |_| ready(Ok::<_, ()>(change))).map(Result::unwrap);
    assert_eq!((apply(Change::Keep).await, apply(Change::Delete).await), (None, None));
    assert_eq!((apply(Change::Set(1)).await, table.ttl(&1)), (Some(1), Some(Ttl::In(secs(5)))));
    assert_eq!(apply(Change::SetWith(2, HOUR.into())).await, Some(2));
    assert_eq!((apply(Change::Keep).await, table.ttl(&1)), (Some(2), Some(Ttl::In(HOUR))));
    assert_eq!(apply(Change::Delete).await, None);
    assert_eq!(apply(Change::SetWith(3, secs(0).into())).await, None);
    let told = ["added 1=1", "replaced 1=2", "deleted 1=2", "added 1=3", "expired 1=3"];
    assert_eq!(drain(&mut events), told);
}

#[tokio::test(start_paused = true)]
async fn calls_on_one_key_take_turns_and_nothing_else_waits() {
    let (table, start) = (Table::new(), Instant::now());
    let (sums, other, read) =
        join!(join_all((0..5).map(|_| add(&table, 1, 10))), add(&table, 2, 10), async {
            sleep(ms(15)).await;
            table.get(&1).now_or_never()
        });
    assert_eq!(sums, [100, 200, 300, 400, 500].map(Some));
    assert_eq!((other, read, start.elapsed()), (Some(100), Some(Some(100)), ms(50)));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn threads_lose_no_update() {
    let table = Table::<u8, u32>::new();
    let count = |table: Table<u8, u32>| async move {
        for _ in 0..500 {
            let next = |old: Option<u32>| {
                tokio::task::yield_now()
                    .map(move |()| Ok::<_, ()>(Change::Set(old.unwrap_or(0) + 1)))
            };
            table.compute(1, next).await.unwrap();
        }
    };
    try_join_all((0..8).map(|_| tokio::spawn(count(table.clone())))).await.unwrap();
    assert_eq!(table.get(&1).await, Some(4_000));
}

#[tokio::test(start_paused = true)]
async fn every_write_beats_the_running_call_and_not_those_that_wait() {
    for which in 0..WRITES {
        let table = Table::builder().loader(Source::default()).build();
        let (beaten, next, written) = join!(add(&table, 1, 10), add(&table, 1, 10), async {
            sleep(ms(5)).await;
            write(&table, which).await
        });
        assert_eq!((beaten, next), (written, Some(written.unwrap_or(0) + 100)), "write {which}");
    }
    let table = Table::builder().loader(Source::default()).build();
    table.set_with(1, 5, HOUR).await;
    assert_eq!(join!(add(&table, 1, 10), table.set_with(1, 6, HOUR)).0, Some(6));
    assert_eq!(join!(add(&table, 1, 10), table.refresh(&1)).0, Some(6));
}

#[tokio::test(start_paused = true)]
async fn loads_and_expiry_do_not_beat_it_and_it_beats_a_load() {
    for reply in [Reply::CallNumber, Reply::Nothing] {
        let table = Table::builder().loader(Source::replying(reply)).build();
        assert_eq!(join!(add(&table, 1, 200), table.get(&1)).0, Some(100));
        let (_, loaded) = join!(add(&table, 2, 10), table.get(&2));
        assert_eq!((loaded.is_ok(), table.sync().get(&2)), (true, Some(100)));
    }
    let table = Table::builder().loader(Source::default()).build();
    let load_then_write = table.get(&1).then(|_| table.set(1, 9));
    assert_eq!(join!(add(&table, 1, 200), load_then_write).0, Some(9));
    table.set_with(2, 5, ms(5)).await;
    assert_eq!(add(&table, 2, 10).await, Some(105));
}

#[tokio::test(start_paused = true)]
async fn an_error_a_panic_or_cancelling_changes_nothing_and_leaves_nothing() {
    type Decision = Result<Change<u8>, &'static str>;
    let (table, token) = (Table::new(), Arc::new(()));
    let key = || (1, token.clone());
    table.set(key(), 5).await;
    let before = table.peek(&key());
    let mut running = Box::pin(table.compute(key(), |_| pending::<Decision>()));
    assert!(poll!(&mut running).is_pending());
    let waiting = table.compute(key(), |_| ready(Decision::Ok(Change::Delete)));
    assert!(timeout(ms(5), waiting).await.is_err());
    let failing = table.compute(key(), |_| ready(Decision::Err("no")));
    let panicking = table.compute(key(), |_| ready(()).map(|()| -> Decision { panic!("bug") }));
    let (panicked, failed, ()) =
        join!(AssertUnwindSafe(panicking).catch_unwind(), failing, async { drop(running) });
    assert!(panicked.is_err() && failed == Err("no") && table.peek(&key()) == before);
    assert_eq!(Arc::strong_count(&token), 2, "only the entry holds the key");
}
