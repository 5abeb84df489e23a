//! Deadlines, on the paused clock.

use std::sync::Arc;
use std::time::Duration;

use ebbcache::{Event, Expiry, Table, Ttl};
use futures::FutureExt;
use tokio::time::{Instant, advance, sleep};

use crate::support::*;

const YEAR: Duration = Duration::from_secs(365 * 24 * 3_600);

#[tokio::test(start_paused = true)]
async fn an_idle_table_expires_on_time_and_drops_the_value() {
    let (table, value, start) = (Table::new(), Arc::new(()), Instant::now());
    table.set_with(1, value.clone(), ms(100)).await;
    let mut events = table.subscribe();
    assert!(matches!(events.recv().await, Some(Event::Expired { .. })));
    assert_eq!((start.elapsed(), Arc::strong_count(&value)), (ms(100), 1));
    sleep(HOUR).await;
    assert_eq!((events.try_recv(), table.len(), table.stats().expired), (None, 0, 1));
}

#[tokio::test(start_paused = true)]
async fn an_old_timer_spares_a_new_value() {
    for between in ["nothing", "delete", "clear"] {
        let table = Table::new();
        table.set_with(1, 1, secs(1)).await;
        sleep(ms(900)).await;
        match between {
            "delete" => _ = table.delete(&1).await,
            "clear" => table.clear().await,
            _ => {}
        }
        table.set_with(1, 2, secs(10)).await;
        let mut events = table.subscribe();
        sleep(ms(1_100)).await;
        assert_eq!((table.get(&1).await, events.try_recv()), (Some(2), None));
        sleep(secs(9)).await;
        assert_eq!(drain(&mut events), ["expired 1=2"]);
    }
}

#[tokio::test(start_paused = true)]
async fn steady_inserts_do_not_hold_back_expiry() {
    let table = Table::builder().expiry(secs(60)).build();
    for n in 0..62_000 {
        table.set(n, ()).await;
        sleep(ms(1)).await;
    }
    run_tasks().await;
    assert_eq!(table.stats().expired, 2_001);
}

/// A table whose expirer never runs, with key 1 just due.
async fn with_a_due_key() -> Table<u8, u8> {
    let undriven = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let table = Table::builder().runtime(undriven.handle().clone()).build();
    undriven.shutdown_background();
    table.set_with(1, 1, ms(10)).await;
    advance(ms(10)).await;
    assert_eq!(table.len(), 1);
    table
}

#[tokio::test(start_paused = true)]
async fn a_due_key_is_absent_for_every_call_before_the_expirer_runs() {
    let table = with_a_due_key().await;
    assert!(table.peek(&1).is_none() && !table.contains(&1) && table.ttl(&1).is_none());
    assert!(table.iter().next().is_none() && table.most_accessed(1).is_empty());
    for call in 0..11 {
        let table = with_a_due_key().await;
        let mut events = table.subscribe();
        let absent = match call {
            0 => table.get(&1).await.is_none(),
            1 => !table.touch(&1).await,
            2 => table.set(1, 2).await.is_none(),
            3 => table.set_if_absent(1, 2, HOUR).await,
            4 => table.update(&1, |_| unreachable!()).await.is_none(),
            5 => table.upsert(1, HOUR, |old| u8::from(old.is_none()) * 2).await.value == 2,
            6 => !table.expire(&1, HOUR).await,
            7 => table.delete(&1).await.is_none(),
            8 => table.delete_if(&1, |_| unreachable!()).await.is_none(),
            9 => table.retain(|_, _| unreachable!()).map(|()| true).await,
            _ => table.clear().map(|()| true).await,
        };
        let expected = &["expired 1=1", "added 1=2"][..=table.len()];
        assert!(absent && drain(&mut events) == expected, "call {call}");
    }
}

#[tokio::test(start_paused = true)]
async fn far_deadlines_neither_panic_nor_mask_near_ones() {
    let (table, start) = (Table::new(), Instant::now());
    table.set_with(1, 0, 3 * YEAR).await;
    table.set_with(2, 0, Duration::MAX).await;
    table.set_with(3, 0, Expiry::idle(Duration::MAX)).await;
    table.set_with(4, 0, secs(1)).await;
    let mut events = table.subscribe();
    for (key, due) in [(4, secs(1)), (1, 3 * YEAR)] {
        assert_eq!((events.recv().await.unwrap().key(), start.elapsed()), (Some(&key), due));
    }
    assert_eq!((table.ttl(&2), table.ttl(&3)), (Some(Ttl::Never), Some(Ttl::Never)));

    sleep(2 * YEAR).await;
    sleep(YEAR).await;
    table.set_with(5, 0, secs(1)).await;
    sleep(ms(1_001)).await;
    assert_eq!(drain(&mut events), ["added 5=0", "expired 5=0"]);
}

#[tokio::test(start_paused = true)]
async fn an_earlier_deadline_wakes_a_sleeping_expirer() {
    let table = Table::new();
    table.set_with(1, 0, HOUR).await;
    sleep(secs(1)).await;
    let (mut events, start) =
        (table.subscribe_filtered(8, |e| matches!(e, Event::Expired { .. })), Instant::now());
    table.set_with(2, 0, ms(10)).await;
    assert_eq!((events.recv().await.unwrap().key(), start.elapsed()), (Some(&2), ms(10)));
    table.expire(&1, ms(10)).await;
    assert_eq!((events.recv().await.unwrap().key(), start.elapsed()), (Some(&1), ms(20)));
}

#[tokio::test(start_paused = true)]
async fn use_extends_an_idle_limit_up_to_the_fixed_deadline() {
    let table = Table::builder().expiry(Expiry::ttl(12 * HOUR).and_idle(HOUR)).build();
    table.set("busy", 0).await;
    table.set("quiet", 0).await;
    for _ in 0..23 {
        sleep(HOUR / 2).await;
        assert!(table.touch("busy").await);
    }
    assert_eq!(table.len(), 1);
    sleep(HOUR / 2 - ms(1)).await;
    assert!(table.touch("busy").await);
    sleep(ms(1)).await;
    assert!(!table.touch("busy").await);
}

#[tokio::test(start_paused = true)]
async fn zero_or_the_past_means_already_expired() {
    for expiry in
        [Duration::ZERO.into(), Expiry::idle(Duration::ZERO), Expiry::at(Instant::now() - secs(1))]
    {
        let table = Table::new();
        table.set(1, 1).await;
        let mut events = table.subscribe();
        assert_eq!(table.set_with(1, 2, expiry).await, Some(1));
        assert_eq!(
            (table.len(), drain(&mut events)),
            (0, vec!["replaced 1=2".into(), "expired 1=2".into()])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn jitter_shortens_only_what_the_table_chooses() {
    let by_value = |_: &u32, own: &bool| if *own { secs(200).into() } else { Expiry::DEFAULT };
    let table = Table::builder().expiry(secs(100)).expiry_by(by_value).jitter(0.2).build();
    for (own, full) in [(false, 100), (true, 200)] {
        let mut ttls = Vec::new();
        for key in 0..500 {
            table.set(key, own).await;
            ttls.push(table.peek(&key).unwrap().expires_at.unwrap() - Instant::now());
        }
        ttls.sort();
        assert!((ms(full * 800)..ms(full * 820)).contains(&ttls[0]));
        assert!((ms(full * 980)..=secs(full)).contains(&ttls[499]));
    }
    table.set_with(0, true, secs(50)).await;
    assert_eq!(table.ttl(&0), Some(Ttl::In(secs(50))));
}

#[tokio::test(start_paused = true)]
async fn a_large_backlog_is_reclaimed_in_slices() {
    let table = Table::builder().expiry(secs(1)).build();
    for n in 0..50_000 {
        table.set(n, ()).await;
    }
    advance(secs(1)).await;
    let mut left = 50_000;
    while left > 0 {
        tokio::task::yield_now().await;
        assert!(left - table.len() < 5_000, "the expirer kept the thread");
        left = table.len();
    }
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_handle_ends_everything_at_once() {
    let (table, value, start) = (Table::new(), Arc::new(()), Instant::now());
    table.set_with(1, value.clone(), HOUR).await;
    let streams = [table.subscribe(), table.subscribe_filtered(8, |_| true), table.watch(&1)];
    let weak = table.downgrade();
    run_tasks().await;
    drop(table);
    assert!(weak.upgrade().is_none() && Arc::strong_count(&value) == 1);
    for mut events in streams {
        assert_eq!(events.recv().await, None);
    }
    run_tasks().await;
    let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    assert_eq!((tasks, start.elapsed()), (0, Duration::ZERO));
}

#[tokio::test(start_paused = true)]
async fn entries_that_outlast_heavy_churn_expire_on_time() {
    let builder =
        Table::builder().max_entries(500).expiry(secs(60)).jitter(0.5).stale_if_error(secs(60));
    let (table, value) = (builder.build(), Arc::new(()));
    for round in 0..3 {
        for key in 0..30_000 {
            table.set(key, value.clone()).await;
        }
        table.set_with(-1, value.clone(), secs(1)).await;
        let (mut events, end) = (table.subscribe(), Instant::now() + secs(61));
        while !table.is_empty() {
            let event = tokio::time::timeout_at(end, events.recv()).await;
            let Ok(Some(Event::Expired { entry, .. })) = event else { panic!("round {round}") };
            assert!(entry.expires_at.unwrap().elapsed() <= ms(1));
        }
    }
    sleep(secs(61)).await;
    assert_eq!(Arc::strong_count(&value), 1);
}

#[tokio::test(start_paused = true)]
async fn an_idle_limit_of_over_34_years_means_never() {
    let table = Table::new();
    for (years, is_kept) in [(34_u32, true), (35, false)] {
        let limit = years * YEAR;
        table.set_with(years, 0, Expiry::idle(limit)).await;
        assert_eq!(table.peek(&years).unwrap().idle, is_kept.then_some(limit));
    }
}

#[tokio::test(start_paused = true)]
async fn a_narrow_jitter_on_a_long_ttl_keeps_fractions_of_a_second() {
    let table = Table::builder().expiry(secs(7_200)).jitter(0.000_1).build();
    for key in 0..100 {
        table.set(key, 0).await;
    }
    let deadlines = table.iter().map(|(_, entry)| entry.deadline);
    assert!(deadlines.collect::<std::collections::HashSet<_>>().len() > 50);
}

#[tokio::test(start_paused = true)]
async fn each_call_of_expiry_sets_only_the_limit_that_it_names() {
    let (ttl, idle) = (Expiry::ttl(HOUR), Expiry::idle(secs(5)));
    let cases = [
        ([ttl, idle], Some(HOUR), Some(secs(5))),
        ([idle, ttl], Some(HOUR), Some(secs(5))),
        ([ttl.and_idle(secs(9)), idle], Some(HOUR), Some(secs(5))),
        ([ttl.and_idle(secs(9)), secs(7).into()], Some(secs(7)), Some(secs(9))),
        ([ttl, Expiry::DEFAULT], Some(HOUR), None),
        ([ttl.and_idle(secs(9)), Expiry::NEVER], None, None),
    ];
    for ([first, second], ttl, idle) in cases {
        let table = Table::builder().expiry(first).expiry(second).build();
        table.set(1, 1).await;
        let entry = table.peek(&1).unwrap();
        assert_eq!((entry.deadline.map(|end| end - entry.created), entry.idle), (ttl, idle));
    }
}

/// The paused clock stands still while the wall clock goes on, as in a machine that sleeps.
#[tokio::test(start_paused = true)]
async fn an_entry_is_absent_for_every_call_once_the_wall_clock_has_passed_its_time() {
    let deadline = std::time::SystemTime::now() + ms(300);
    let table = Table::builder().expiry(Expiry::at_system_time(deadline)).build();
    (0..6).for_each(|key| _ = table.sync().set(key, 1));
    table.update(&5, |n| *n).await;
    table.set_with(6, 1, Expiry::at_system_time(deadline + HOUR)).await;
    std::thread::sleep(ms(300));

    assert_eq!((table.get(&0).await, table.peek(&1), table.set(2, 2).await), (None, None, None));
    assert_eq!((table.update(&3, |n| *n).await, table.expire(&4, HOUR).await), (None, false));
    assert_eq!((table.ttl(&5), table.get(&6).await), (None, Some(1)));
}
