//! Entries that are never evicted.

use ebbcache::Table;
use tokio::time::sleep;

use crate::support::*;

#[tokio::test]
async fn pinned_entries_stay_and_count_against_every_bound() {
    let builders = [
        Table::builder().max_entries(100),
        Table::builder().max_weight(200, |_, _| 2),
        Table::builder().max_weight(10_000, |_, _| 2).max_entries(100),
    ];
    for builder in builders {
        let table = builder.pin_if(|key: &u32, _| key.is_multiple_of(100)).build();
        for key in 0..3_000 {
            table.set(key, ()).await;
            assert!(table.contains(&key) && table.len() <= 100);
        }
        assert!(table.len() == 100 && (0..30).all(|nth| table.contains(&(nth * 100))));
    }
}

#[tokio::test]
async fn each_write_decides_anew_and_pins_that_fill_the_budget_leave_no_room() {
    let table = Table::builder().max_entries(2).pin_if(|_, is_busy: &bool| *is_busy).build();
    (0..3).for_each(|key| _ = table.sync().set(key, true));
    table.set(3, false).await;
    assert_eq!((table.len(), table.contains(&3)), (3, false));
    table.update(&0, |_| false).await;
    table.delete(&1).await;
    table.set(3, false).await;
    assert_eq!([0, 1, 2, 3].map(|key| table.contains(&key)), [false, false, true, true]);
}

#[tokio::test(start_paused = true)]
async fn a_pin_outlasts_a_resize_and_not_its_deadline() {
    let builder = Table::builder().expiry(secs(1)).stale_if_error(HOUR);
    let table = builder.pin_if(|key: &u32, _| *key == 0).build();
    (0..100).for_each(|key| _ = table.sync().set(key, 7));
    table.resize(1).await;
    assert!(table.contains(&0) && table.len() == 1);
    sleep(secs(2)).await;
    let fail = async || Err("down");
    assert_eq!((table.len(), table.get_or_try_init(&0, fail).await), (0, Ok(7)));
    table.set(1, 1).await;
    assert!(table.contains(&1) && table.get_or_try_init(&0, fail).await.is_err());
}
