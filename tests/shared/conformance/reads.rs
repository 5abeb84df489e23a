//! What becomes of a value that a read has loaded.

use ebbcache::{Builder, Expiry, Ttl};
use tokio::time::sleep;

use crate::fleet::*;

pub async fn a_value_that_cannot_be_stored_is_given_and_counted(fleet: &Fleet) {
    let builder = fleet.builder::<u32, u32>().tags_by(|_, rows| (0..*rows).map(|n| n.to_string()));
    let builder = builder.loader_fn(|rows| async move { Ok(Some(rows)) });
    let lists = builder.build_shared(&fleet.stores[0]).await.unwrap();
    assert_eq!(lists.get(&65).await.unwrap(), Some(65));
    assert_eq!(lists.get_many([64, 65]).await.unwrap(), [(64, 64), (65, 65)].into());
    assert_eq!(lists.get_or_load(&1, || async { Ok(66) }).await.unwrap(), 66);
    let stats = lists.local().stats();
    assert_eq!((stats.loads, stats.load_errors, stats.store_errors), (4, 0, 3));
    assert_eq!(lists.ttl(&65).await.unwrap(), None);
}

pub async fn a_loaded_value_lives_an_hour_unless_its_table_chooses(fleet: &Fleet) {
    let by_value = |expiry| fleet.builder().expiry_by(move |_, _| expiry);
    let choices: [(Builder<u32, u64>, Option<u64>); 6] = [
        (fleet.builder(), Some(1)),
        (by_value(Expiry::DEFAULT), Some(1)),
        (fleet.builder().expiry(Expiry::NEVER), None),
        (by_value(Expiry::NEVER), None),
        (fleet.builder().expiry(3 * HOUR), Some(3)),
        (fleet.builder().expiry(Expiry::idle(2 * HOUR)), Some(2)),
    ];
    for ((builder, expected), key) in choices.into_iter().zip((0..).step_by(4)) {
        let builder = builder.loader(Source::new(true));
        let node = builder.build_shared(&fleet.stores[0]).await.unwrap();
        let hours = async |key| match node.ttl(&key).await.unwrap().unwrap() {
            Ttl::In(left) => Some(left.as_secs().div_ceil(3_600)),
            _ => None,
        };
        node.get(&key).await.unwrap();
        node.get_or_init(&(key + 1), || async { 1 }).await;
        node.get_or_load(&(key + 2), || async { Ok(1) }).await.unwrap();
        assert_eq!([hours(key).await, hours(key + 1).await, hours(key + 2).await], [expected; 3]);
        node.set(key + 3, 1).await.unwrap();
        assert_eq!(hours(key + 3).await, expected.filter(|hours| *hours > 1));
    }
}

pub async fn a_closure_refreshes_an_entry_that_has_no_copy(fleet: &Fleet) {
    let builder = fleet.builder().refresh_after(ms(1_000)).local_ttl(ms(0));
    let node: Node = builder.build_shared(&fleet.stores[0]).await.unwrap();
    for key in 1..=3 {
        node.get_or_init(&key, || async { 1 }).await;
    }
    sleep(ms(1_100)).await;
    assert_eq!(node.get_or_init(&1, || async { 2 }).await, 2);
    assert_eq!(node.get_or_try_init(&2, || async { Err("down") }).await, Ok(1));
    assert_eq!(node.get_or_load(&3, || async { Ok(2) }).await.unwrap(), 1);
    eventually(async || fleet.stored(3).await == Some(2)).await;
    assert_eq!((fleet.stored(1).await, fleet.stored(2).await), (Some(2), Some(1)));
}
