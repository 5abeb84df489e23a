//! Loads that run in the caller: sharing, takeovers, and how they meet loaders and settings.

use std::cell::Cell;
use std::future::{pending, poll_fn, ready};
use std::panic::AssertUnwindSafe;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use ebbcache::{Change, ErrorKind, Table};
use futures::future::join_all;
use futures::{FutureExt, poll};
use tokio::join;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

type Numbers = Table<u32, usize>;

async fn slowly<T>(result: T) -> T {
    sleep(ms(100)).await;
    result
}

#[tokio::test(start_paused = true)]
async fn one_init_runs_and_its_value_or_error_reaches_all() {
    let table = Numbers::builder().error_backoff(HOUR).max_concurrent_loads(1).build();
    let failing = (0..100).map(|n| table.get_or_try_init(&1, move || slowly(Err(n))));
    let errors = Vec::from_iter(join_all(failing).await.into_iter().map(Result::unwrap_err));
    assert!(errors.iter().all(|error| **error == 0 && Arc::ptr_eq(error, &errors[0])));
    assert_eq!(table.get_or_load(&1, || ready(Ok(1))).await.unwrap(), 1, "it is not remembered");

    let (keys, start) = ([2, 3], Instant::now());
    let values = join_all((0..100).map(|n| table.get_or_init(&keys[n % 2], move || slowly(n))));
    assert_eq!((values.await, start.elapsed()), ([0, 1].repeat(50), ms(100)));
    let stats = table.stats();
    assert_eq!((stats.loads, stats.load_errors, stats.load_time), (4, 1, ms(300)));
}

#[tokio::test]
async fn an_init_need_not_be_send_and_sees_the_callers_task_locals() {
    tokio::task_local!(static TENANT: usize);
    let (table, local) = (Numbers::new(), Rc::new(1));
    let init = || async {
        tokio::task::yield_now().await;
        TENANT.get() + *local
    };
    assert_eq!(TENANT.scope(6, table.get_or_init(&1, init)).await, 7);
}

#[tokio::test(start_paused = true)]
async fn one_waiter_takes_over_each_time_that_the_runner_is_cancelled_or_panics() {
    const CALLERS: usize = 600;
    let (table, started) = (Numbers::new(), &Cell::new(0));
    let call = |number: usize| {
        let (gate, gated) = oneshot::channel::<usize>();
        let init = move || {
            assert_eq!(started.replace(number + 1), number, "they take over one at a time");
            gated.map(|value| value.unwrap_or_else(|_| std::panic::resume_unwind(Box::new(()))))
        };
        let call = tokio::task::unconstrained(table.get_or_init(&1, init));
        (Some(gate), Some(Box::pin(AssertUnwindSafe(call).catch_unwind())))
    };
    let (mut gates, mut calls): (Vec<_>, Vec<_>) = (0..CALLERS).map(call).unzip();
    for runner in 0..CALLERS - 2 {
        for call in calls.iter_mut().flatten() {
            assert!(poll!(call).is_pending());
        }
        assert_eq!(started.get(), runner + 1);
        let mut call = calls[runner].take().unwrap();
        if runner % 2 == 1 {
            gates[runner] = None;
            assert!((&mut call).await.is_err());
        }
    }
    gates[CALLERS - 2].take().unwrap().send(7).unwrap();
    let last = join_all(calls.into_iter().flatten()).await;
    assert_eq!(last.into_iter().map(Result::ok).collect::<Vec<_>>(), [Some(7); 2]);
    assert_eq!((started.get(), table.stats().load_errors), (CALLERS - 1, CALLERS as u64 / 2 - 1));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_cancelled_just_as_its_turn_comes_passes_it_on() {
    let table = Numbers::new();
    let mut calls = [1, 2, 3].map(|n| Some(Box::pin(table.get_or_init(&1, move || slowly(n)))));
    for call in calls.iter_mut().flatten() {
        assert!(poll!(call).is_pending());
    }
    (calls[0], calls[1]) = (None, None);
    assert_eq!(calls[2].take().unwrap().await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_panic_before_the_future_reaches_only_its_caller() {
    let table = Numbers::new();
    let broken = || -> std::future::Ready<usize> { panic!("early") };
    assert!(AssertUnwindSafe(table.get_or_init(&1, broken)).catch_unwind().await.is_err());
    assert_eq!(table.get_or_init(&1, || ready(2)).await, 2);
}

#[tokio::test(start_paused = true)]
async fn one_waiter_takes_over_from_an_init_that_outlasts_load_timeout() {
    let table = Table::builder().load_timeout(secs(1)).loader(Source::default()).build();
    let (start, mut stalled) = (Instant::now(), Box::pin(table.get_or_init(&1, || slowly(9))));
    assert!(poll!(&mut stalled).is_pending());
    sleep(ms(400)).await;
    let waiters = join_all([7, 7].map(|n| table.get_or_init(&1, move || slowly(n))));
    assert_eq!((waiters.await, start.elapsed()), (vec![7, 7], ms(1_100)));
    assert_eq!((stalled.await, table.sync().get(&1), table.stats().loads), (9, Some(7), 2));

    let mut stalled = Box::pin(table.get_or_init(&2, pending));
    assert!(poll!(&mut stalled).is_pending());
    assert_eq!(table.get(&2).await.unwrap(), Some(1), "a loader takes over too");

    let alone = table.get_or_init(&3, || sleep(secs(5)).map(|()| 3));
    assert_eq!((alone.await, table.sync().get(&3)), (3, Some(3)));
}

#[tokio::test(start_paused = true)]
async fn an_init_that_is_overtaken_still_answers_if_it_ends_first() {
    let (table, start) = (Numbers::new(), Instant::now());
    let call = |n| table.get_or_init(&1, move || sleep(secs(31)).map(move |()| n));
    let ends = join_all((0..20).map(|n| call(n).map(|value| (value, start.elapsed())))).await;
    assert_eq!(ends.iter().filter(|end| **end == (0, secs(31))).count(), 19);
    assert_eq!((table.sync().get(&1), table.stats().loads), (Some(0), 2));
}

#[tokio::test(start_paused = true)]
async fn one_late_error_gives_way_to_the_init_that_overtook_it() {
    for (stale, late) in [(secs(0), Err(Arc::new(0))), (HOUR, Ok(9))] {
        let table = Numbers::builder().load_timeout(ms(70)).stale_if_error(stale).build();
        table.set_with(1, 9, ms(1)).await;
        sleep(ms(1)).await;
        let quickly =
            |n| table.get_or_try_init(&1, move || sleep(ms(50)).map(move |()| Ok::<_, u8>(n)));
        let (first, second, third) =
            join!(biased; table.get_or_try_init(&1, || slowly(Err(0_u8))), quickly(7), quickly(7));
        assert_eq!((first, second, third, table.sync().get(&1)), (late, Ok(7), Ok(7), Some(7)));
    }
    let table = Numbers::builder().load_timeout(ms(70)).build();
    join_all((0..20).map(|n| table.get_or_try_init(&1, move || slowly(Err(n))))).await;
    assert_eq!(table.stats().loads, 3, "a source that always fails slowly is not tried by all");
}

#[tokio::test(start_paused = true)]
async fn a_loader_takes_over_in_time_although_inits_keep_taking_over_from_each_other() {
    let table = Table::builder().load_timeout(secs(1)).loader(Source::default()).build();
    let stall =
        |nth: u64| sleep(ms(200 * nth)).then(|()| timeout(ms(500), table.get_or_init(&1, pending)));
    let get = sleep(ms(1)).then(|()| timeout(ms(1_100), table.get(&1)));
    assert_eq!(join!(join_all((0..20).map(stall)), get).1.unwrap().unwrap(), Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_loader_does_not_take_over_beside_an_init_that_just_has() {
    let table = Table::builder().load_timeout(secs(1)).loader(Source::default()).build();
    let mut stalled = Box::pin(table.get_or_init(&1, pending));
    assert!(poll!(&mut stalled).is_pending());
    let (own, got) = join!(biased; table.get_or_init(&1, || slowly(7)), table.get(&1));
    assert_eq!((own, got.unwrap()), (7, Some(7)));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_nobody_polls_does_not_hold_up_a_takeover() {
    for has_waited in [false, true] {
        let table = Numbers::new();
        let [mut runner, mut parked] = [(); 2].map(|()| Box::pin(table.get_or_init(&1, pending)));
        let mut third = Box::pin(table.get_or_init(&1, || ready(7)));
        assert!(poll!(&mut runner).is_pending() && poll!(&mut parked).is_pending());
        assert!(!has_waited || poll!(&mut third).is_pending());
        drop(runner);
        assert_eq!(third.now_or_never(), Some(7));
    }
}

#[tokio::test(start_paused = true)]
async fn a_takeover_wakes_one_waiter() {
    let (table, polls) = (Numbers::new(), Arc::new(AtomicUsize::new(0)));
    let callers = (1..=200).map(|nth| {
        let (table, polls) = (table.clone(), polls.clone());
        tokio::spawn(timeout(ms(nth), async move {
            let mut call = std::pin::pin!(table.get_or_init(&1, pending));
            poll_fn(|cx| (polls.fetch_add(1, SeqCst), call.as_mut().poll(cx)).1).await
        }))
    });
    assert!(join_all(callers).await.into_iter().all(|ended| ended.unwrap().is_err()));
    assert!(polls.load(SeqCst) <= 5 * 200, "{polls:?} polls");
    assert_eq!(table.get_or_init(&1, || ready(7)).now_or_never(), Some(7));
}

#[tokio::test(start_paused = true)]
async fn a_refresh_that_stalls_blocks_others_only_until_load_timeout() {
    let table = Numbers::builder().refresh_after(secs(10)).build();
    table.set(1, 1).await;
    sleep(secs(10)).await;
    let mut stalled = Box::pin(table.get_or_init(&1, || slowly(2)));
    assert!(poll!(&mut stalled).is_pending());
    for (wait, expected) in [(29, 1), (1, 3)] {
        sleep(secs(wait)).await;
        assert_eq!(table.get_or_init(&1, || ready(3)).await, expected);
    }
    assert_eq!((stalled.await, table.sync().get(&1)), (2, Some(3)));
}

#[tokio::test]
async fn the_call_is_send_although_its_value_has_a_lifetime() {
    let table = Table::<String, &'static str>::new();
    let call = async move {
        let other = table.get_or_try_init("b", || async { Ok::<_, &'static str>("b") }).await;
        let changed = table.compute("c".into(), |_| async { Ok::<_, ()>(Change::Set("c")) }).await;
        [table.get_or_init("a", || async { "a" }).await, other.unwrap(), changed.unwrap().unwrap()]
    };
    assert_eq!(tokio::spawn(call).await.unwrap(), ["a", "b", "c"]);
}

#[tokio::test(start_paused = true)]
async fn inits_and_loaders_join_each_other() {
    let source = Source::default();
    let table = Table::builder().loader(source.clone()).build();
    let (got, joined) = join!(table.get(&1), table.get_or_init(&1, || slowly(7)));
    assert_eq!((got.unwrap(), joined), (Some(1), 1));
    let (own, one, many) =
        join!(table.get_or_init(&2, || slowly(7)), table.get(&2), table.get_many([2]));
    assert_eq!((own, one.unwrap(), many.unwrap()[&2], source.calls()), (7, Some(7), 7, 1));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_takes_over_from_an_outcome_that_it_cannot_return() {
    for reply in [Reply::Nothing, Reply::Failure, Reply::Panic] {
        let builder = Table::builder().not_found_ttl(HOUR).error_backoff(HOUR);
        let table = builder.loader(Source::replying(reply)).build();
        let (got, own) = join!(table.get(&1), table.get_or_init(&1, || slowly(7)));
        assert_eq!((got.ok().flatten(), own), (None, 7));
        assert_eq!(table.get(&1).await.unwrap(), Some(7));
    }

    let table = Table::builder().loader(Source::default()).build();
    let failing = |key| table.get_or_try_init(key, || slowly(Err("typed")));
    let other = table.get_or_try_init(&1, || slowly(Err(5_u8)));
    assert_eq!(join!(failing(&1), other), (Err("typed".into()), Err(5.into())));
    let (_, one) = join!(failing(&2), table.get(&2));
    let cancelled = timeout(ms(10), table.get_or_init(&4, pending));
    let (_, _, many) = join!(biased; failing(&3), cancelled, table.get_many([3, 4]));
    assert_eq!((one.unwrap(), many.unwrap().len()), (Some(1), 2));
}

#[tokio::test(start_paused = true)]
async fn a_stream_of_failing_loads_does_not_starve_an_init() {
    let table = Table::builder().loader(Source::replying(Reply::Failure)).build();
    let failing = async {
        loop {
            table.get(&1).await.unwrap_err();
        }
    };
    let init = timeout(secs(1), table.get_or_init(&1, || ready(7)));
    tokio::select! {
        biased;
        () = failing => {}
        value = init => assert_eq!(value, Ok(7)),
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_beats_an_init_and_the_one_that_takes_over() {
    let table = Numbers::new();
    let first = timeout(ms(50), table.get_or_init(&1, pending));
    let (_, taken, waited, ()) = join!(
        biased;
        first,
        table.get_or_init(&1, || slowly(2)),
        table.get_or_init(&1, || slowly(3)),
        async {
            for _ in 0..2 {
                sleep(ms(40)).await;
                table.delete(&1).await;
            }
        }
    );
    assert_eq!((taken, waited, table.contains(&1)), (2, 2, false));
}

#[tokio::test(start_paused = true)]
async fn an_init_that_asks_for_its_own_key_never_hangs() {
    let table = Table::builder().loader(Source::default()).build();
    let outer = || async {
        let inner = table.get_or_init(&1, || slowly(5)).await;
        assert_eq!(table.sync().get_or_init(&1, || 6), 6);
        assert_eq!(table.get(&1).await.unwrap_err().kind(), ErrorKind::Cycle);
        assert_eq!(table.get_or_init(&2, || table.get_or_init(&1, || ready(8))).await, 8);
        assert!(!table.contains(&1));
        inner + 10
    };
    let start = Instant::now();
    assert_eq!((table.get_or_init(&1, outer).await, start.elapsed()), (15, ms(100)));
    assert_eq!(table.sync().get(&1), Some(15));
}

#[tokio::test(start_paused = true)]
async fn a_stale_value_answers_for_a_failed_init_unless_a_write_came() {
    let table = Numbers::builder().expiry(secs(1)).stale_if_error(HOUR).build();
    table.set(1, 9).await;
    sleep(secs(2)).await;
    let failing = || table.get_or_try_init(&1, || slowly(Err("down")));
    assert_eq!((join!(failing(), failing()), table.stats().stale_served), ((Ok(9), Ok(9)), 2));
    assert_eq!(join!(failing(), table.delete(&1)).0, Err("down".into()));
}

#[tokio::test(start_paused = true)]
async fn one_caller_refreshes_while_the_rest_get_the_old_value() {
    let table = Numbers::builder().refresh_after(secs(10)).error_backoff(HOUR).build();
    table.set(1, 1).await;
    sleep(secs(10)).await;
    let call = |result| table.get_or_try_init(&1, move || slowly(result));
    assert!(timeout(ms(10), call(Ok(5))).await.is_err());
    assert_eq!(call(Err("down")).await, Ok(1));
    assert_eq!(call(Ok(2)).now_or_never(), Some(Ok(1)), "a failed refresh rests");

    sleep(secs(1)).await;
    let mut refresh = Box::pin(call(Ok(2)));
    assert!(poll!(&mut refresh).is_pending());
    assert_eq!(call(Ok(3)).now_or_never(), Some(Ok(1)));
    assert_eq!((refresh.await, table.sync().get(&1)), (Ok(2), Some(2)));

    sleep(secs(10)).await;
    assert_eq!((join!(call(Ok(4)), table.set(1, 9)).0, table.sync().get(&1)), (Ok(4), Some(9)));
}

#[test]
fn inits_share_with_no_runtime() {
    let (table, (gate, gated)) = (Numbers::new(), oneshot::channel());
    let first = table.get_or_init(&1, || gated.map(Result::unwrap));
    let all =
        async { futures::join!(first, table.get_or_init(&1, pending), async { gate.send(4) }) };
    assert_eq!(futures::executor::block_on(all), (4, 4, Ok(())));
}
