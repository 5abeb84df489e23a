//! What a hit records, with `track_access` on and off, and when it lets other tasks run.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use ebbcache::{Expiry, Table, Ttl};
use futures::FutureExt;
use tokio::time::{Instant, advance, sleep};

use crate::support::{HOUR, ms, secs};

#[tokio::test(start_paused = true)]
async fn without_tracking_only_an_idle_limit_moves_the_access_time() {
    let (table, start) = (Table::builder().track_access(false).build(), Instant::now());
    let expiries = [
        (Expiry::NEVER, false),
        (Expiry::ttl(HOUR), false),
        (Expiry::ttl(ms(4_001)), false),
        (Expiry::ttl(48 * HOUR + ms(1)), false),
        (Expiry::idle(secs(3)), true),
        (Expiry::ttl(HOUR).and_idle(secs(3)), true),
    ];
    for (key, (expiry, _)) in expiries.into_iter().enumerate() {
        table.set_with(key, 0, expiry).await;
    }
    for is_update in [false, true] {
        sleep(secs(2)).await;
        for (key, (_, moves)) in expiries.into_iter().enumerate() {
            let value =
                if is_update { table.update(&key, |n| *n).await } else { table.get(&key).await };
            let entry = table.peek(&key).unwrap();
            let accessed = if moves { Instant::now() } else { start };
            assert_eq!((value, entry.hits, entry.accessed), (Some(0), 0, accessed), "{key}");
        }
    }
    sleep(secs(3)).await;
    assert_eq!([2, 3, 4, 5].map(|key| table.contains(&key)), [false, true, false, false]);
    assert_eq!(table.stats().hits, 6);
}

#[tokio::test]
async fn an_entry_that_stays_in_use_outlives_many_turns_of_the_policy() {
    for tracks in [true, false] {
        let table = Table::builder().max_entries(100).track_access(tracks).build();
        let mut rng = fastrand::Rng::with_seed(1);
        // The other keys come from a set that moves, so the main area keeps turning.
        for time in 0..30_000_u32 {
            for key in [0, 1 + time / 4 + rng.u32(..100)] {
                if !table.touch(&key).await {
                    assert!(key != 0 || time < 1_000, "evicted at {time}");
                    table.set(key, ()).await;
                }
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn times_are_exact_for_any_life_at_any_age_of_the_table() {
    let (table, year) = (Table::new(), 365 * 24 * HOUR);
    let odd = std::time::Duration::from_micros(1_234_567);
    for wait in [ms(0), 2 * year, 50 * 24 * HOUR, 10 * year, 500 * year] {
        advance(wait).await;
        for ttl in [secs(10) + odd, HOUR, 24 * HOUR + odd, 30 * 24 * HOUR, 3 * year] {
            let written = Instant::now();
            table.set_with(0, 0, ttl).await;
            advance(secs(5)).await;
            table.get(&0).await;
            let entry = table.peek(&0).unwrap();
            assert_eq!((entry.created, entry.deadline), (written, Some(written + ttl)));
            assert_eq!((entry.accessed, entry.hits), (Instant::now(), 1));
            assert_eq!(table.ttl(&0), Some(Ttl::In(ttl - secs(5))));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn no_age_of_a_table_makes_a_hit_panic() {
    let table = Table::new();
    for years in [500].into_iter().chain([5; 12]) {
        table.set(0, 0).await;
        advance(years * 365 * 24 * HOUR).await;
        table.get(&0).await;
    }
    assert!(table.stats().hits >= 5);
}

#[tokio::test(start_paused = true)]
async fn a_refresh_starts_on_time_and_may_bring_an_idle_limit() {
    for tracks in [true, false] {
        let age = secs(30) + ms(1) / 2;
        let builder = Table::builder().expiry(Expiry::idle(secs(10))).refresh_after(age);
        let table = builder.track_access(tracks).loader_fn(|_: u8| async { Ok(Some(2)) }).build();
        table.set_with(0, 1, HOUR).await;
        advance(age).await;
        assert_eq!(table.get(&0).await.unwrap(), Some(1));
        sleep(secs(9)).await;
        assert_eq!(table.peek(&0).map(|entry| entry.value), Some(2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_loop_of_writes_does_not_outrun_the_expirer() {
    let table = Table::new();
    for key in 0..100_000 {
        table.set_with(key, (), ms(2)).await;
        if key % 100 == 0 {
            advance(ms(1)).now_or_never();
        }
    }
    assert!(table.len() < 20_000, "{}", table.len());
}

/// How many calls are made before a task that is ready gets its turn.
async fn calls_before_a_yield(call: impl AsyncFn(u32)) -> u32 {
    tokio::task::yield_now().await;
    let has_run = Arc::new(AtomicBool::new(false));
    let flag = has_run.clone();
    tokio::spawn(async move { flag.store(true, SeqCst) });
    let mut calls = 0;
    while !has_run.load(SeqCst) && calls < 10_000 {
        call(calls).await;
        calls += 1;
    }
    calls
}

#[tokio::test(start_paused = true)]
async fn a_loop_of_calls_yields_and_one_of_slow_inits_yields_sooner() {
    let table = Table::<u32, u32>::new();
    table.set(0, 0).await;
    assert!(calls_before_a_yield(async |_| _ = table.get(&0).await).await < 2_100);
    assert!(calls_before_a_yield(async |n| _ = table.set(0, n).await).await < 2_100);
    assert!(calls_before_a_yield(async |_| _ = table.update(&0, |n| *n).await).await < 150);
    let ready = async |_| _ = table.get_or_init(&0, async || 0).await;
    assert!(calls_before_a_yield(ready).await < 2_100);

    // `advance` moves the clock at its first poll, so this takes time and never yields.
    let busy = async || advance(ms(1)).now_or_never().map_or(0, |()| 1);
    let slow = async |n| _ = table.get_or_init(&(n + 1), busy).await;
    assert!(calls_before_a_yield(slow).await < 150);
}
