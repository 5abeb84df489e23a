//! Budgets.

use ebbcache::{Expiry, Table};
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
    table.set(1, 600).await;
    table.set(2, 300).await;
    let mut events = table.subscribe();
    table.set(3, 1_001).await;
    table.update(&2, |_| 1_000).await;
    assert_eq!(
        drain(&mut events),
        ["added 3=1001", "evicted 3=1001", "replaced 2=1000", "evicted 1=600"]
    );
    assert_eq!((table.len(), table.weight()), (1, 1_000));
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
async fn both_bounds_hold_in_either_order() {
    let length = |_: &u32, text: &String| text.len() as u64;
    for (bytes, expected) in [(5_000, (2, 10_000)), (1, (1_000, 1_000))] {
        let tables = [
            Table::builder().max_weight(10_000, length).max_entries(1_000).build(),
            Table::builder().max_entries(1_000).max_weight(10_000, length).build(),
        ];
        for table in tables {
            (0..3_000).for_each(|key| _ = table.sync().set(key, "x".repeat(bytes)));
            assert_eq!((table.len(), table.weight()), expected);
        }
    }
}

#[tokio::test]
async fn an_entry_that_weighs_nothing_counts_as_one() {
    let table = weighted(100);
    (0..1_000).for_each(|key| _ = table.sync().set(key, 0));
    assert_eq!((table.len(), table.weight()), (100, 100));
}

#[tokio::test(start_paused = true)]
async fn a_loading_table_is_bounded_unless_the_user_has_chosen() {
    let cases = [
        (Table::builder(), 100_000),
        (Table::builder().expiry(HOUR).expiry(Expiry::NEVER), 100_000),
        (Table::builder().max_entries(u64::MAX), 100_010),
        (Table::builder().max_weight(200_000, |_, _| 1), 100_010),
        (Table::builder().expiry(Expiry::idle(HOUR)), 100_010),
    ];
    for (builder, expected) in cases {
        let table = builder.loader_fn(|key: u32| async move { Ok(Some(key)) }).build();
        (10..100_010).for_each(|key| _ = table.sync().set(key, key));
        table.get_many(0..10).await.unwrap();
        assert_eq!(table.len(), expected);
    }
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
