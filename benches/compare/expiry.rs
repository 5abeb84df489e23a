//! How promptly, how fast and how politely due entries are reclaimed.

use std::time::Duration;

use ebbcache::{Event, Expiry, Table};
use foldhash::fast::RandomState;
use futures::StreamExt;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::time::DelayQueue;

use crate::rounds::{Entrant, compare, percentile};
use crate::workload::runtime;

const ENTRIES: u64 = 1_000_000;
const MILLISECOND: Duration = Duration::from_millis(1);

fn milliseconds(span: Duration) -> f64 {
    span.as_secs_f64() * 1e3
}

fn on<F: Future<Output = f64> + 'static>(
    threads: usize,
    name: &'static str,
    round: fn() -> F,
) -> Entrant<'static> {
    (name, Box::new(move || runtime(threads).block_on(round())))
}

pub fn run() {
    println!("\nMilliseconds");
    compare(
        "p99 lateness",
        5,
        vec![on(2, "ebbcache", our_lateness), on(2, "DelayQueue", queue_lateness)],
    );
    let entrants = vec![
        on(2, "moka", || async { total(moka_backlog().await).await }),
        on(2, "two workers", || async { total(our_backlog(2).await).await }),
    ];
    compare("reclaiming a million", 5, entrants);
    let entrants = vec![
        on(2, "one worker", || async { total(our_backlog(1).await).await }),
        on(2, "two workers", || async { total(our_backlog(2).await).await }),
    ];
    compare("reclaiming a million", 7, entrants);
    let entrants = vec![
        on(0, "ebbcache", || async { longest_stall(our_backlog(1).await).await }),
        on(0, "moka", || async { longest_stall(moka_backlog().await).await }),
    ];
    compare("longest stall meanwhile", 3, entrants);
}

/// 1,000 a second, at every phase of the timer's millisecond.
fn deadlines() -> impl Iterator<Item = (u32, Instant)> {
    let first = Instant::now() + 50 * MILLISECOND;
    (0..2_000)
        .map(move |n| (n, first + n * MILLISECOND + Duration::from_micros(fastrand::u64(..1_000))))
}

async fn p99_lateness(fired: impl futures::Stream<Item = Instant> + Send + 'static) -> f64 {
    let lateness = fired.take(2_000).map(|deadline| milliseconds(deadline.elapsed())).collect();
    percentile(tokio::spawn(lateness).await.expect("no panic"), 0.99)
}

async fn our_lateness() -> f64 {
    let table = Table::new();
    let expired =
        table.subscribe_filtered(usize::MAX, |event| matches!(event, Event::Expired { .. }));
    for (key, deadline) in deadlines() {
        table.set_with(key, deadline, Expiry::at(deadline)).await;
    }
    p99_lateness(expired.filter_map(async |event| event.value().copied())).await
}

async fn queue_lateness() -> f64 {
    let mut queue = DelayQueue::new();
    deadlines().for_each(|(_, deadline)| _ = queue.insert_at(deadline, deadline));
    p99_lateness(queue.map(|fired| fired.into_inner())).await
}

/// Returns as a million entries fall due. The future ends when they are gone.
async fn our_backlog(workers: usize) -> (Instant, impl Future<Output = ()> + Send + 'static) {
    let due = Instant::now() + Duration::from_secs(1);
    let table = Table::builder()
        .max_entries(2 * ENTRIES)
        .expiry(Expiry::at(due))
        .expiry_workers(workers)
        .build();
    for key in 0..ENTRIES {
        table.set(key, key).await;
    }
    assert_eq!(table.len() as u64, ENTRIES, "filling took too long");
    sleep_until(due - 3 * MILLISECOND).await;
    (due, async move {
        while !table.is_empty() {
            sleep(MILLISECOND).await;
        }
    })
}

async fn moka_backlog() -> (Instant, impl Future<Output = ()> + Send + 'static) {
    let ttl = Duration::from_secs(4);
    let builder = moka::future::Cache::builder().max_capacity(2 * ENTRIES).time_to_live(ttl);
    let cache = builder.build_with_hasher(RandomState::default());
    for key in 0..ENTRIES {
        cache.insert(key, key).await;
    }
    cache.run_pending_tasks().await;
    assert_eq!(cache.entry_count(), ENTRIES, "filling took too long");
    // moka reclaims nothing until it is driven, so by now all of them are due together.
    sleep(ttl).await;
    (Instant::now(), async move {
        while cache.entry_count() > 0 {
            cache.run_pending_tasks().await;
            tokio::task::yield_now().await;
        }
        // Freeing the empty cache is no part of reclaiming.
        std::mem::forget(cache);
    })
}

async fn total((due, reclaim): (Instant, impl Future<Output = ()>)) -> f64 {
    reclaim.await;
    milliseconds(due.elapsed())
}

async fn longest_stall((_, reclaim): (Instant, impl Future<Output = ()> + Send + 'static)) -> f64 {
    let (reclaim, mut longest) = (tokio::spawn(reclaim), Duration::ZERO);
    while !reclaim.is_finished() {
        let before = Instant::now();
        tokio::task::yield_now().await;
        longest = longest.max(before.elapsed());
    }
    milliseconds(longest)
}
