//! A subscriber that keeps reading hears all of the table's bulk work, and one that has stopped
//! holds nothing up.

use std::sync::Arc;

use ebbcache::{Event, Events, Expiry, Table};
use futures::FutureExt;
use futures::future::join_all;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::support::*;

const ENTRIES: u32 = 20_000;
const JOBS: [&str; 9] = [
    "expiry",
    "clear",
    "sync clear",
    "cancelled clear",
    "retain",
    "resize",
    "sync resize",
    "invalidate_tag",
    "heavy set",
];

/// A value is its weight, and a token that shows who holds it.
type Weighed = (u64, Arc<()>);
type Rows = Table<u32, Weighed>;

fn filled(entries: u32, token: &Arc<()>) -> Rows {
    let builder = Table::builder().max_weight(entries.into(), |_, value: &Weighed| value.0);
    let table = builder.tags_by(|_, _| ["all"]).build();
    (0..entries).for_each(|key| _ = table.sync().set(key, (1, token.clone())));
    table
}

fn each_kind_of_subscriber(table: &Rows) -> [Events<u32, Weighed>; 2] {
    [table.subscribe(), table.subscribe_filtered(16, |_| true)]
}

/// Removes every entry.
async fn run(job: &str, table: &Rows) {
    match job {
        "expiry" => {
            let together = Expiry::at(Instant::now() + ms(500));
            (0..ENTRIES).for_each(|key| _ = table.sync().expire(&key, together));
            while !table.is_empty() {
                sleep(ms(1)).await;
            }
        }
        "clear" => table.clear().await,
        "sync clear" => table.sync().clear(),
        "cancelled clear" => assert!(table.clear().now_or_never().is_none()),
        "retain" => table.retain(|_, _| false).await,
        "resize" => table.resize(0).await,
        "sync resize" => table.sync().resize(0),
        "invalidate_tag" => table.invalidate_tag("all").await,
        _ => _ = table.set(u32::MAX, (ENTRIES.into(), Arc::default())).await,
    }
}

/// Gives the entries that it heard leave, and the events that it lost.
fn count<V: ebbcache::Value>(mut events: Events<u32, V>, pause: u64) -> JoinHandle<(u32, u64)> {
    tokio::spawn(async move {
        let (mut left, mut lost) = (0, 0);
        while let Some(event) = events.recv().await {
            match event {
                Event::Lagged { missed, .. } => lost += missed,
                Event::Added { .. } | Event::Replaced { .. } => {}
                _ => left += 1,
            }
            if pause > 0 {
                sleep(ms(pause)).await;
            }
        }
        (left, lost)
    })
}

async fn every_job_is_heard_whole(pause: u64) {
    for job in JOBS {
        let table = filled(ENTRIES, &Arc::default());
        let readers = each_kind_of_subscriber(&table).map(|events| count(events, pause));
        run_tasks().await;
        run(job, &table).await;
        // The reviews of backlogs go on for as long as the table lives.
        sleep(ms(pause) * ENTRIES).await;
        drop(table);
        for reader in readers {
            assert_eq!(reader.await.unwrap(), (ENTRIES, 0), "{job}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_on_the_same_thread_hears_every_job_whole() {
    every_job_is_heard_whole(0).await;
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_hears_every_job_whole() {
    every_job_is_heard_whole(1).await;
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_takes_seconds_over_one_batch_hears_every_job_whole() {
    every_job_is_heard_whole(20).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_reader_among_several_threads_hears_every_job_whole() {
    every_job_is_heard_whole(0).await;
}

#[tokio::test(start_paused = true)]
async fn a_million_entries_that_expire_together_are_all_heard() {
    let table = Table::builder().expiry(secs(1)).build();
    (0..1_000_000).for_each(|key| _ = table.sync().set(key, ()));
    let (reader, _stopped) = (count(table.subscribe(), 0), table.subscribe());
    sleep(ms(1_001)).await;
    assert!(table.is_empty());
    drop(table);
    assert_eq!(reader.await.unwrap(), (1_000_000, 0));
}

#[tokio::test(start_paused = true)]
async fn a_subscriber_that_has_stopped_delays_no_job_and_keeps_only_its_buffer() {
    for job in JOBS {
        let token = Arc::default();
        let table = filled(ENTRIES, &token);
        let [mut all, mut filtered] = each_kind_of_subscriber(&table);
        // Each is waiting for an event when its reader goes away.
        assert!(all.recv().now_or_never().is_none() && filtered.recv().now_or_never().is_none());
        let start = Instant::now();
        run(job, &table).await;
        assert!(start.elapsed() <= if job == "expiry" { ms(501) } else { ms(0) }, "{job}");
        sleep(secs(2)).await;
        assert!(Arc::strong_count(&token) <= 1 + 1_024 + 16, "{job}");
        let sent = ENTRIES + u32::from(job == "heavy set");
        for (mut events, buffer) in [(all, 1_024), (filtered, 16)] {
            let lines = drain(&mut events);
            assert_eq!(lines[0], format!("lagged {}", sent - buffer), "{job}");
            assert_eq!(lines.len() as u32, 1 + buffer, "{job}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_never_catches_up_holds_no_more_than_the_table_did() {
    let token = Arc::default();
    let table = filled(2_000, &token);
    let _reader = count(table.subscribe(), 500);
    for _ in 0..20 {
        table.clear().await;
        (0..2_000).for_each(|key| _ = table.sync().set(key, (1, token.clone())));
        sleep(secs(1)).await;
    }
    // The table's entries, as many again, and the subscriber's buffer in its queue and the channel.
    assert!(Arc::strong_count(&token) <= 2 * 2_000 + 2 * 1_024 + 2);
}

#[tokio::test(start_paused = true)]
async fn writes_during_a_backlog_keep_each_keys_order() {
    let table = Table::new();
    let (mut events, mut mirror) = (table.subscribe(), [false; 900]);
    for _ in 0..3 {
        (0..900).for_each(|key| _ = table.sync().set(key, ()));
        table.clear().await;
        for event in std::iter::from_fn(|| events.try_recv()).take(1_750) {
            let is_added = event.name() == "added";
            assert_ne!(std::mem::replace(&mut mirror[*event.key().unwrap()], is_added), is_added);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn tasks_that_overwrite_in_a_loop_do_not_outrun_a_subscriber_that_only_counts() {
    for writers in [2, 200] {
        let table = Table::new();
        let readers = [table.subscribe(), table.watch(&0)].map(|events| count(events, 0));
        run_tasks().await;
        let write = |table: Table<u32, u32>| async move {
            for n in 0..100_000 / writers {
                table.set(0, n).await;
            }
        };
        join_all((0..writers).map(|_| tokio::spawn(write(table.clone())))).await;
        drop(table);
        for reader in readers {
            assert_eq!(reader.await.unwrap(), (0, 0), "{writers} writers");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn tasks_that_overwrite_in_a_loop_do_not_outrun_a_subscriber_that_has_yet_to_run() {
    let table = Table::new();
    let events = table.subscribe();
    for table in vec![table; 6] {
        tokio::spawn(async move {
            for n in 0..5_000 {
                table.set(0, n).await;
            }
        });
    }
    assert_eq!(count(events, 0).await.unwrap(), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_pauses_for_most_of_a_second_after_each_event_has_not_stopped() {
    let table = filled(3_000, &Arc::default());
    let reader = count(table.subscribe(), 700);
    run_tasks().await;
    table.clear().await;
    sleep(ms(700) * 3_000).await;
    drop(table);
    assert_eq!(reader.await.unwrap(), (3_000, 0));
}

#[tokio::test(start_paused = true)]
async fn a_waiting_subscriber_keeps_a_flood_however_late_it_gets_to_run() {
    let table = Table::new();
    let mut events = table.subscribe();
    assert!(events.recv().now_or_never().is_none());
    (0..5_000).for_each(|key| _ = table.sync().set(key, 0));
    sleep(ms(200)).await;
    assert_eq!(drain(&mut events).len(), 5_000);
}

#[tokio::test(start_paused = true)]
async fn a_subscriber_with_nothing_to_read_has_not_stopped() {
    let table = filled(ENTRIES, &Arc::default());
    let mut subscribers = each_kind_of_subscriber(&table);
    assert!(subscribers.iter_mut().all(|events| events.try_recv().is_none()));
    sleep(HOUR).await;
    table.clear().await;
    assert!(subscribers.iter_mut().all(|events| drain(events).len() == ENTRIES as usize));
}

#[tokio::test]
async fn a_lagged_comes_where_the_gap_is() {
    let table = Table::new();
    let mut events = table.subscribe_filtered(8, |event| event.name() == "added" || panic!());
    table.set(1, 1).await;
    table.set(1, 2).await;
    table.delete(&1).await;
    table.set(1, 3).await;
    assert_eq!(drain(&mut events), ["added 1=1", "lagged 2", "added 1=3"]);
}
