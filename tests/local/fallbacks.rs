//! Remembered misses and errors, refresh ahead, and stale values.

use ebbcache::{Table, Ttl};
use tokio::join;
use tokio::time::{Instant, sleep};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn misses_and_errors_are_remembered_unseen_for_their_span() {
    for reply in [Reply::Nothing, Reply::Failure] {
        let source = Source::replying(reply);
        let table = Table::builder()
            .not_found_ttl(secs(5))
            .error_backoff(secs(5))
            .loader(source.clone())
            .build();
        let mut events = table.subscribe();
        let first = table.get(&1).await.ok();
        source.reply(Reply::CallNumber);
        sleep(ms(4_999)).await;
        assert_eq!((table.get(&1).await.ok(), source.calls()), (first, 1));
        assert_eq!(
            (table.len(), table.weight(), table.peek(&1), events.try_recv()),
            (0, 0, None, None)
        );
        sleep(ms(1)).await;
        assert_eq!(table.get(&1).await.unwrap(), Some(2));
    }
}

#[tokio::test(start_paused = true)]
async fn remembered_misses_count_against_the_budget() {
    let source = Source::replying(Reply::Nothing);
    let table = Table::builder().max_entries(10).not_found_ttl(HOUR).loader(source.clone()).build();
    table.get_many(0..100).await.unwrap();
    table.get_many(0..100).await.unwrap();
    assert_eq!((source.calls(), table.stats().evicted), (190, 0));
}

#[tokio::test(start_paused = true)]
async fn get_or_load_runs_its_own_load_after_a_none() {
    let table =
        Table::builder().not_found_ttl(HOUR).loader(Source::replying(Reply::Nothing)).build();
    let (none, own) = join!(table.get(&1), table.get_or_load(&1, || async { Ok(7) }));
    assert_eq!((none.unwrap(), own.unwrap(), table.get(&1).await.unwrap()), (None, 7, Some(7)));
}

#[tokio::test(start_paused = true)]
async fn an_old_entry_is_served_while_one_background_load_renews_it() {
    let source = Source::default();
    let table =
        Table::builder().expiry(secs(60)).refresh_after(secs(10)).loader(source.clone()).build();
    table.set(1, 9).await;
    sleep(ms(9_999)).await;
    table.get(&1).await.unwrap();
    sleep(ms(1)).await;
    table.local().get(&1).await;
    run_tasks().await;
    assert_eq!(source.calls(), 0);

    let start = Instant::now();
    assert_eq!(table.get_many([1]).await.unwrap()[&1], 9);
    assert_eq!((table.get(&1).await.unwrap(), start.elapsed()), (Some(9), ms(0)));
    sleep(ms(101)).await;
    let entry = table.peek(&1).unwrap();
    assert_eq!((entry.value, entry.hits, entry.accessed, source.calls()), (1, 4, start, 1));
    assert_eq!(entry.expires_at, Some(start + ms(60_100)));

    source.reply(Reply::Nothing);
    sleep(secs(10)).await;
    let mut events = table.subscribe();
    table.get(&1).await.unwrap();
    sleep(ms(101)).await;
    assert_eq!(drain(&mut events), ["deleted 1=1"]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_refresh_keeps_the_value_and_rests() {
    for (backoff, rest) in [(ms(0), secs(1)), (secs(5), secs(5))] {
        let source = Source::replying(Reply::Failure);
        let builder =
            Table::builder().max_entries(1).refresh_after(secs(10)).error_backoff(backoff);
        let table = builder.loader(source.clone()).build();
        table.set_with(1, 9, secs(60)).await;
        sleep(secs(10)).await;
        table.get(&1).await.unwrap();
        sleep(ms(99) + rest).await;
        for _ in 0..1_000 {
            assert_eq!(table.get(&1).await.unwrap(), Some(9));
        }
        assert_eq!((source.calls(), table.ttl(&1)), (1, Some(Ttl::In(secs(50) - ms(99) - rest))));
        sleep(ms(1)).await;
        table.get(&1).await.unwrap();
        run_tasks().await;
        assert_eq!(source.calls(), 2);
        assert!(table.refresh(&1).await.is_err() && table.contains(&1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_delete_beats_a_background_load() {
    let table = Table::builder().refresh_after(secs(1)).loader(Source::default()).build();
    table.set(1, 9).await;
    sleep(secs(1)).await;
    table.get(&1).await.unwrap();
    table.delete(&1).await;
    sleep(secs(1)).await;
    assert_eq!((table.stats().loads, table.len()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_stale_value_answers_failed_loads_within_its_window() {
    for (reply, limit) in
        [(Reply::Failure, HOUR), (Reply::Panic, HOUR), (Reply::CallNumber, ms(50))]
    {
        let builder =
            Table::builder().max_entries(1).stale_if_error(secs(10)).error_backoff(secs(1));
        let table = builder.load_timeout(limit).loader(Source::replying(reply)).build();
        table.set_with(1, 9, secs(1)).await;
        let mut events = table.subscribe();
        sleep(secs(2)).await;
        assert_eq!(
            (table.local().get(&1).await, drain(&mut events)),
            (None, vec!["expired 1=9".into()])
        );
        assert!(table.get_entry(&1).await.unwrap().unwrap().stale);
        assert_eq!(table.get_many([1]).await.unwrap()[&1], 9);
        assert_eq!((table.stats().stale_served, table.stats().loads), (2, 1));
        assert!(table.refresh(&1).await.is_err());
        sleep(secs(9)).await;
        assert!(table.get(&1).await.is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn an_evicted_or_replaced_value_never_answers() {
    let builder = Table::builder().max_entries(1).expiry(secs(1)).stale_if_error(HOUR);
    let table = builder.loader(Source::replying(Reply::Failure)).build();
    table.set(1, 9).await;
    table.set(2, 9).await;
    table.set_with(2, 8, ms(0)).await;
    sleep(secs(2)).await;
    assert!(table.get(&1).await.is_err() && table.get(&2).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_keeps_missing_does_not_starve_get_or_load() {
    let table = Table::builder().loader(Source::replying(Reply::Nothing)).build();
    let polling = async { while table.get(&1).await.unwrap().is_none() {} };
    let both = async { join!(biased; polling, table.get_or_load(&1, || async { Ok(7) })).1 };
    assert_eq!(tokio::time::timeout(secs(1), both).await.unwrap().unwrap(), 7);
}

#[tokio::test(start_paused = true)]
async fn marks_of_failure_leave_with_what_they_protect() {
    // A stale value needs no copy of the key beside its mark's.
    for (ttl, copies) in [(HOUR, 2), (ms(1), 1)] {
        let builder = Table::builder()
            .max_entries(1)
            .refresh_after(ms(1))
            .error_backoff(HOUR)
            .stale_if_error(HOUR);
        let (table, token) =
            (builder.loader_fn(|_| async { Err("down".into()) }).build(), std::sync::Arc::new(()));
        for key in (0..50).map(|n| (n, token.clone())) {
            table.set_with(key.clone(), 9, ttl).await;
            sleep(ms(2)).await;
            assert_eq!(table.get(&key).await.unwrap(), Some(9));
            run_tasks().await;
        }
        assert_eq!(std::sync::Arc::strong_count(&token), 1 + copies, "one key, held and marked");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refresh_that_panics_while_it_is_stored_rests_too() {
    let weigh = |_: &u32, value: &usize| if *value == 9 { 1 } else { panic!() };
    let table = Table::builder()
        .max_weight(9, weigh)
        .refresh_after(ms(0))
        .loader(Source::default())
        .build();
    table.set(1, 9).await;
    for _ in 0..5 {
        assert_eq!(table.get(&1).await.unwrap(), Some(9));
        sleep(ms(150)).await;
    }
    assert_eq!(table.stats().loads, 1);
}

#[tokio::test(start_paused = true)]
async fn a_value_that_falls_due_as_its_refresh_finds_nothing_never_answers() {
    // The clock moves by less than the expirer's millisecond.
    let load = |_| async {
        tokio::time::advance(ms(1) / 2).await;
        Ok(None)
    };
    let table = Table::builder().stale_if_error(HOUR).loader_fn(load).build();
    table.set_with(1, 9, ms(1) / 4).await;
    assert_eq!(table.refresh(&1).await.unwrap(), None);
    assert!(table.get_via(&1, || async { Err("down".into()) }).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_budget_in_small_units_still_remembers_misses() {
    let source = Source::replying(Reply::Nothing);
    let builder = Table::builder().max_weight(100, |_, _| 1).not_found_ttl(HOUR);
    let table = builder.loader(source.clone()).build();
    table.get_many(0..100).await.unwrap();
    table.get_many(0..100).await.unwrap();
    assert_eq!(source.calls(), 100);
}
