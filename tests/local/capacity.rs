//! Budgets.

use ebbcache::Table;
use tokio::time::advance;

use crate::support::*;

fn weighted(max: u64) -> Table<u32, u64> {
    Table::builder().max_weight(max, |_, weight| *weight).build()
}

#[tokio::test]
async fn the_whole_budget_is_usable_and_a_write_is_always_admitted() {
    for max in [1, 2, 100, 10_000] {
        let table = Table::builder().max_entries(max).build();
        for key in 0..max * 3 {
            table.set(key, ()).await;
            for _ in 0..3 {
                assert!(table.touch(&key).await);
            }
            assert_eq!(table.weight(), max.min(key + 1));
        }
        assert_eq!(table.stats().evicted, max * 2);
    }
}

#[tokio::test]
async fn a_heavy_entry_displaces_others_and_one_too_heavy_leaves_alone() {
    let table = weighted(1_000);
    table.set(0, 0).await;
    table.set(1, 600).await;
    table.set(2, 300).await;
    let mut events = table.subscribe();
    table.set(3, 1_001).await;
    table.update(&2, |_| 1_000).await;
    assert_eq!(
        drain(&mut events),
        ["added 3=1001", "evicted 3=1001", "replaced 2=1000", "evicted 1=600"]
    );
    assert_eq!((table.len(), table.weight()), (2, 1_000));
}

#[tokio::test]
async fn writing_twice_in_a_full_table_then_clearing_leaves_nothing() {
    let table = weighted(100);
    for key in 0..100 {
        table.set(key, 1).await;
    }
    table.set(500, 2).await;
    table.set(500, 3).await;
    assert_eq!((table.get(&500).await, table.weight()), (Some(3), 100));
    table.clear().await;
    assert_eq!((table.len(), table.weight()), (0, 0));
}

#[tokio::test]
async fn the_later_of_the_two_budgets_stands() {
    let counted = Table::builder().max_weight(1, |_, _| 9).max_entries(2).build();
    let weighed = Table::builder().max_entries(1).max_weight(27, |_, _| 9).build();
    for key in 0..9 {
        counted.set(key, ()).await;
        weighed.set(key, ()).await;
    }
    assert_eq!((counted.weight(), weighed.weight()), (2, 27));
}

#[tokio::test(start_paused = true)]
async fn due_entries_go_before_live_ones() {
    let undriven = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let table = Table::builder().max_entries(100).runtime(undriven.handle().clone()).build();
    undriven.shutdown_background();
    for key in 0..100 {
        table.set_with(key, (), if key < 50 { HOUR } else { ms(1) }).await;
    }
    advance(ms(1)).await;
    for key in 100..125 {
        table.set(key, ()).await;
    }
    table.resize(75).await;
    assert_eq!((table.stats().expired, table.stats().evicted), (50, 0));
}

#[tokio::test]
async fn resize_bounds_grows_and_shrinks_a_table_even_if_cancelled() {
    let table = Table::new();
    let fill = async |keys: std::ops::Range<u32>| {
        for key in keys {
            table.set(key, ()).await;
        }
        table.len()
    };
    fill(0..30_000).await;
    tokio_test::assert_pending!(tokio_test::task::spawn(table.resize(20_000)).poll());
    assert_eq!((table.len(), fill(30_000..31_000).await), (20_000, 20_000));
    table.resize(10).await;
    assert_eq!((table.len(), fill(0..5_000).await), (10, 10));
    table.resize(9_000).await;
    assert_eq!(fill(0..20_000).await, 9_000);
    table.resize(0).await;
    assert_eq!(fill(0..5).await, 0);
}

#[tokio::test]
async fn one_write_may_displace_most_of_a_large_table() {
    let table = weighted(200_000);
    for key in 0..200_000 {
        table.set(key, 1).await;
    }
    table.set(u32::MAX, 150_000).await;
    assert_eq!((table.len(), table.weight()), (50_001, 200_000));
}
