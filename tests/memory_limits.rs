//! What remembered misses and queued loads allocate. It is one test, since the heap is shared by
//! the whole program.

#[path = "support/heap.rs"]
mod heap;

use std::time::Duration;

use ebbcache::{Change, Table};
use futures::FutureExt;
use futures::future::join_all;
use tokio::task::unconstrained;
use tokio::time::{sleep, timeout};

const TTL: Duration = Duration::from_secs(600);

#[tokio::test(start_paused = true)]
async fn what_is_not_an_entry_is_bounded_too() {
    remembered_misses_and_errors_keep_to_a_budget_in_bytes().await;
    a_queued_key_costs_under_a_kilobyte().await;
    finished_computes_give_their_memory_back().await;
    a_tag_frees_remembered_misses().await;
}

async fn remembered_misses_and_errors_keep_to_a_budget_in_bytes() {
    const BUDGET: isize = 4 << 20;
    for (key_bytes, error_bytes) in [(8, None), (1_000, None), (8, Some(1_000))] {
        let base = heap::live();
        let answer = move || error_bytes.map_or(Ok(None), |bytes| Err("e".repeat(bytes).into()));
        let table = Table::builder()
            .max_weight(BUDGET as u64, |_, value: &String| value.len() as u64)
            .not_found_ttl(TTL)
            .error_backoff(TTL)
            .loader_fn(move |_: String| async move { answer() })
            .build();
        for id in 0..40_000 {
            _ = table.get(&format!("{id:0key_bytes$}")).await;
        }
        let used = heap::live() - base;
        assert!(
            (BUDGET / 2..BUDGET * 3 / 2).contains(&used),
            "{key_bytes} {error_bytes:?}: {used}"
        );
    }
}

async fn a_queued_key_costs_under_a_kilobyte() {
    const KEYS: u64 = 50_000;
    let build = || {
        let builder = Table::<u64, u64>::builder().max_concurrent_loads(1);
        builder.loader_fn(|_| std::future::pending()).build()
    };
    let (table, base) = (build(), heap::live());
    let mut together = Box::pin(table.get_many(0..KEYS));
    timeout(Duration::from_secs(1), &mut together).await.unwrap_err();
    let each = (heap::live() - base) / KEYS as isize;
    assert!(table.stats().misses == KEYS && each < 1_000, "{each} bytes in one call");

    let (table, keys, base) = (build(), Vec::from_iter(0..KEYS), heap::live());
    let mut apart = Vec::from_iter(keys.iter().map(|key| Box::pin(table.get(key))));
    for call in &mut apart {
        assert!(unconstrained(call).now_or_never().is_none());
    }
    let each = (heap::live() - base) / KEYS as isize;
    assert!(table.stats().misses == KEYS && each < 1_000, "{each} bytes in a call each");
}

async fn finished_computes_give_their_memory_back() {
    let compute_at_once = async |table: &Table<u64, u64>, keys| {
        let compute = |key| table.compute(key, |_| sleep(TTL).map(|()| Ok::<_, ()>(Change::Keep)));
        join_all((0..keys).map(compute)).await;
    };
    // Tokio keeps room for the wakers of one round, and each shard keeps a few parts once used.
    compute_at_once(&Table::new(), 20_000).await;
    let table = Table::new();
    compute_at_once(&table, 1_000).await;
    let base = heap::live();
    compute_at_once(&table, 20_000).await;
    assert!(heap::live() - base < 100_000, "{} bytes are left", heap::live() - base);
}

async fn a_tag_frees_remembered_misses() {
    let builder = Table::<u64, u64>::builder().not_found_ttl(TTL).tags_by(|_, _| ["any"]);
    let (table, base) = (builder.loader_fn(|_| async { Ok(None) }).build(), heap::live());
    table.get_many(0..30_000).await.unwrap();
    let full = heap::live() - base;
    table.invalidate_tag("any").await;
    assert!(heap::live() - base < full / 10, "{} of {full} bytes are left", heap::live() - base);
}
