//! Changes that await: their turns, and what beats them.

use std::convert::Infallible;
use std::future::{pending, ready};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use ebbcache::{Change, ComputeError, Table, Ttl};
use futures::future::{join_all, try_join_all};
use futures::{FutureExt, poll};
use tokio::join;
use tokio::time::{Instant, sleep, timeout};

use crate::revocation::{WRITES, write};
use crate::support::*;

type Computed = Result<Option<usize>, ComputeError<Infallible>>;

async fn try_add(table: &Table<u32, usize>, key: u32, delay: u64) -> Computed {
    let next = move |old: Option<usize>| async move {
        sleep(ms(delay)).await;
        Ok(Change::Set(old.unwrap_or(0) + 100))
    };
    table.compute(key, next).await
}

async fn add(table: &Table<u32, usize>, key: u32, delay: u64) -> Option<usize> {
    try_add(table, key, delay).await.unwrap()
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
async fn a_write_to_its_key_is_a_conflict_for_the_running_call_and_not_those_that_wait() {
    const RETAIN_ALL: usize = 5;
    for which in (0..WRITES).filter(|which| *which != RETAIN_ALL) {
        let table = Table::builder().loader(Source::default()).build();
        let (beaten, next, written) = join!(try_add(&table, 1, 10), add(&table, 1, 10), async {
            sleep(ms(5)).await;
            write(&table, which).await
        });
        let expected = (Err(ComputeError::Conflict), Some(written.unwrap_or(0) + 100));
        assert_eq!((beaten, next), expected, "write {which}");
    }
    let table = Table::builder().loader(Source::default()).build();
    table.set_with(1, 5, HOUR).await;
    let conflict = Err(ComputeError::Conflict);
    assert_eq!(join!(try_add(&table, 1, 10), table.set_with(1, 6, HOUR)).0, conflict);
    assert_eq!(join!(try_add(&table, 1, 10), table.refresh(&1)).0, conflict);
    assert_eq!(join!(try_add(&table, 1, 10), table.retain(|_, _| false)).0, conflict);
}

#[tokio::test(start_paused = true)]
async fn calls_that_leave_its_value_alone_are_no_conflict() {
    let table = Table::builder().tags_by(|key: &u32, _| [key.to_string()]).build();
    table.set(1, 30).await;
    table.set(2, 0).await;
    let (live, absent, ()) = join!(add(&table, 1, 10), add(&table, 3, 10), async {
        table.retain(|key, _| *key != 2).await;
        table.invalidate_tag("2").await;
        table.expire(&1, HOUR).await;
        table.expire(&3, HOUR).await;
        table.resize(10).await;
    });
    assert_eq!((live, absent, table.contains(&2)), (Some(130), Some(100), false));
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_turn_cannot_come_fails_at_once() {
    let (table, start) = (&Table::<u32, usize>::new(), Instant::now());
    let nested = |outer, inner| {
        table.compute(outer, move |_| async move {
            sleep(ms(10)).await;
            try_add(table, inner, 0).await.map(|_| Change::Set(1))
        })
    };
    let deadlock = Err(ComputeError::Failed(ComputeError::Deadlock));
    assert_eq!(nested(1, 1).await, deadlock);
    assert_eq!(join!(biased; nested(1, 2), nested(2, 1)), (Ok(Some(1)), deadlock.clone()));
    let ring = join_all([nested(1, 2), nested(2, 3), nested(3, 1)]).await;
    assert_eq!(ring.iter().filter(|result| **result == deadlock).count(), 1);
    assert_eq!(start.elapsed(), ms(30));
}

#[tokio::test(start_paused = true)]
async fn a_circle_is_seen_through_a_loader_and_across_tables() {
    let (table, start) = (Table::<u32, usize>::new(), Instant::now());
    let inner = table.clone();
    let load = move |key| {
        let table = inner.clone();
        async move { Ok(Some(try_add(&table, key, 0).await)) }
    };
    let other = Table::builder().loader_fn(load).build();
    let outer = table.compute(1, async |_| {
        assert_eq!(other.get(&1).await.unwrap(), Some(Err(ComputeError::Deadlock)));
        Ok::<_, ()>(Change::Set(1))
    });
    assert_eq!((outer.await, start.elapsed()), (Ok(Some(1)), ms(0)));
}

#[tokio::test(start_paused = true)]
async fn a_circle_through_a_task_ends_at_load_timeout_and_a_queue_that_moves_does_not() {
    let (table, start) = (Table::builder().load_timeout(secs(1)).build(), Instant::now());
    let inner = table.clone();
    let outer = table.compute(1, async |_| {
        let task = tokio::spawn(async move { try_add(&inner, 1, 0).await });
        task.await.unwrap().map(|_| Change::Keep)
    });
    assert_eq!(outer.await, Err(ComputeError::Failed(ComputeError::Deadlock)));
    assert_eq!(start.elapsed(), secs(1));
    assert_eq!(join_all((0..10).map(|_| add(&table, 1, 900))).await[9], Some(1_000));
}

#[test]
fn a_caller_with_no_runtime_does_not_wait_for_ever() {
    let table = Table::<u32, usize>::builder().load_timeout(ms(20)).build();
    let mut stuck = Box::pin(table.compute(1, |_| pending::<Result<_, ()>>()));
    assert!((&mut stuck).now_or_never().is_none());
    let next = table.compute(1, |_| ready(Ok::<_, ()>(Change::Keep)));
    assert_eq!(futures::executor::block_on(next), Err(ComputeError::Deadlock));
}

#[tokio::test(start_paused = true)]
async fn its_error_converts_with_a_question_mark_and_an_invalidated_tag_is_a_conflict() {
    let table = Table::builder().tags_by(|_, value: &u8| [value.to_string()]).build();
    let run = async |change: Result<_, &'static str>| -> Result<_, ebbcache::BoxError> {
        Ok(table.compute(1, |_| table.invalidate_tag("7").map(|()| change)).await?)
    };
    assert_eq!(run(Err("sold out")).await.unwrap_err().to_string(), "sold out");
    assert!(run(Ok(Change::Set(7))).await.unwrap_err().to_string().contains("changed the key"));
    assert_eq!(run(Ok(Change::Keep)).await.unwrap(), None);
    assert_eq!(run(Ok(Change::Set(8))).await.unwrap(), Some(8));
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
    assert_eq!(join!(try_add(&table, 1, 200), load_then_write).0, Err(ComputeError::Conflict));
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
    assert!(
        panicked.is_err()
            && failed == Err(ComputeError::Failed("no"))
            && table.peek(&key()) == before
    );
    assert_eq!(Arc::strong_count(&token), 2, "only the entry holds the key");
}
