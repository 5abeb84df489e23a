//! Invalidating by tag.

use std::sync::atomic::Ordering::SeqCst;

use ebbcache::{ErrorKind, Expiry};
use futures::future::join_all;
use tokio::join;
use tokio::time::sleep;

use crate::fleet::*;

pub async fn a_tag_takes_its_entries_from_every_node(fleet: &Fleet) {
    let (a, b) = (fleet.tagged(0).await, fleet.tagged(1).await);
    a.set_many([(1, 7), (2, 7), (3, 8), (4, 8), (5, 17)]).await.unwrap();
    a.set(2, 8).await.unwrap();
    assert_eq!(b.update(&3, |_| 7).await.unwrap(), Some(7));
    assert!(
        b.set_if_absent(6, 7, HOUR).await.unwrap() && !a.set_if_absent(6, 8, HOUR).await.unwrap()
    );
    assert_eq!(join!(copy(&a, 1), copy(&b, 1), copy(&b, 4)), (Some(7), Some(7), Some(8)));

    a.invalidate_tag("7").await.unwrap();
    assert_eq!(found(&a, 1..=6).await, [2, 4]);
    eventually(async || !b.local().contains(&1)).await;
    assert!(b.local().contains(&4));
    assert!(!b.expire(&1, HOUR).await.unwrap() && !b.delete(&3).await.unwrap());
    b.set(1, 7).await.unwrap();
    assert_eq!(found(&fleet.tagged(2).await, 1..=6).await, [1, 2, 4]);
}

pub async fn a_store_reaches_every_table_and_a_table_only_itself(fleet: &Fleet) {
    let other = Fleet { name: format!("{}, too", fleet.name), ..fleet.clone() };
    let tables = [fleet.tagged(0).await, other.tagged(1).await];
    for table in &tables {
        table.set_many([(1, 5), (2, 6), (3, 7)]).await.unwrap();
    }
    tables[0].invalidate_tag("5").await.unwrap();
    fleet.stores[2].invalidate_tag("6").await.unwrap();
    eventually(async || found(&tables[0], 1..=3).await == [3]).await;
    eventually(async || found(&tables[1], 1..=3).await == [1, 3]).await;
    fleet.stores[0].invalidate_tag("7").await.unwrap();
    assert_eq!(tables[0].get(&3).await.unwrap(), None);
}

pub async fn an_invalidation_beats_only_the_loads_that_end_with_its_tag(fleet: &Fleet) {
    let (source, elsewhere) = (Source::new(false), fleet.tagged(1).await);
    let builder = fleet.tagging().loader(source.clone());
    let node = builder.build_shared(&fleet.stores[0]).await.unwrap();
    for (key, tag, is_for_all) in [(1, "1", false), (2, "2", true), (3, "0", true)] {
        source.version.store(key.into(), SeqCst);
        source.is_open.send_replace(false);
        let (loaded, ()) = join!(node.get(&key), async {
            source.called(key.into()).await;
            match is_for_all {
                true => fleet.stores[1].invalidate_tag(tag).await.unwrap(),
                false => elsewhere.invalidate_tag(tag).await.unwrap(),
            }
            source.is_open.send_replace(true);
        });
        assert_eq!((loaded.unwrap(), node.local().contains(&key)), (Some(key.into()), key == 3));
    }
    assert_eq!(found(&elsewhere, 1..=3).await, [3]);

    // A read that begins after the call does not take the running load's value.
    source.is_open.send_replace(false);
    let (_, late) = join!(node.get(&4), async {
        source.called(4).await;
        source.version.store(4, SeqCst);
        node.invalidate_tag("3").await.unwrap();
        join!(node.get(&4), async { source.is_open.send_replace(true) }).0
    });
    assert_eq!((late.unwrap(), elsewhere.get(&4).await.unwrap()), (Some(4), Some(4)));
}

pub async fn tags_last_as_long_as_their_entries(fleet: &Fleet) {
    let (a, b) = (fleet.tagged(0).await, fleet.tagged(1).await);
    a.set_with(1, 7, ms(1_500)).await.unwrap();
    a.set_with(2, 7, Expiry::idle(ms(1_500))).await.unwrap();
    a.set_with(3, 7, HOUR).await.unwrap();
    assert!(b.expire(&1, Expiry::NEVER).await.unwrap() && b.expire(&3, ms(100)).await.unwrap());
    for _ in 0..8 {
        sleep(ms(250)).await;
        assert_eq!(b.get(&2).await.unwrap(), Some(7));
    }
    assert_eq!(found(&fleet.tagged(2).await, 1..=3).await, [1, 2]);
    a.invalidate_tag("7").await.unwrap();
    assert_eq!(found(&fleet.node(2).await, 1..=3).await, [0; 0]);
}

pub async fn a_large_tag_goes_although_its_entries_are_being_updated(fleet: &Fleet) {
    let (a, b) = (fleet.tagged(0).await, fleet.tagged(1).await);
    a.set_many((0..2_300).map(|key| (key, if key < 2_299 { 7 } else { 8 }))).await.unwrap();
    let keep_updating = async |key: u32| {
        eventually(async || b.update(&(key * 100), |n| n + 100).await.unwrap().is_none()).await;
    };
    let (invalidated, _) = join!(a.invalidate_tag("7"), join_all((0..20).map(keep_updating)));
    invalidated.unwrap();
    assert_eq!(found(&fleet.node(2).await, 0..=2_299).await, [2_299]);
}

pub async fn a_remembered_miss_goes_with_any_tag(fleet: &Fleet) {
    let source = Source::new(true);
    source.version.store(0, SeqCst);
    let builder = fleet.tagging().not_found_ttl(HOUR).loader(source.clone());
    let node = builder.build_shared(&fleet.stores[0]).await.unwrap();
    assert_eq!(node.get(&1).await.unwrap(), None);
    source.version.store(1, SeqCst);
    assert_eq!(node.get(&1).await.unwrap(), None);
    fleet.tagged(1).await.invalidate_tag("1").await.unwrap();
    eventually(async || node.get(&1).await.unwrap() == Some(1)).await;
}

pub async fn a_value_without_its_tags_is_a_miss(fleet: &Fleet) {
    let (plain, tagged) = (fleet.node(0).await, fleet.tagged(1).await);
    plain.set_many([(1, 7), (2, 7), (3, 7)]).await.unwrap();
    assert_eq!((tagged.get(&1).await.unwrap(), tagged.ttl(&1).await.unwrap()), (None, None));
    assert!(!tagged.expire(&1, HOUR).await.unwrap());
    assert_eq!(tagged.get_or_load(&2, || async { Ok(8) }).await.unwrap(), 8);
    assert!(tagged.set_if_absent(3, 8, HOUR).await.unwrap());
    assert_eq!(
        join!(fleet.stored(1), fleet.stored(2), fleet.stored(3)),
        (Some(7), Some(8), Some(8))
    );
}

pub async fn limits_and_a_missing_setting_are_named(fleet: &Fleet) {
    let tags = |_: &u8, &(count, bytes): &(usize, usize)| {
        (0..count).map(move |tag| format!("{tag:0bytes$}"))
    };
    let table = fleet.builder().tags_by(tags).build_shared(&fleet.stores[0]).await.unwrap();
    table.set_many([(1, (64, 1_024)), (2, (0, 0))]).await.unwrap();
    for excess in [(65, 2), (1, 1_025)] {
        let errors = [
            table.set(1, excess).await.unwrap_err(),
            table.update(&1, |_| excess).await.unwrap_err(),
        ];
        assert!(
            errors
                .iter()
                .all(|it| it.kind() == ErrorKind::TooLarge && it.to_string().contains("tag"))
        );
        assert_eq!(table.get(&1).await.unwrap(), Some((64, 1_024)));
    }
    let too_long = table.invalidate_tag(&"0".repeat(1_025)).await.unwrap_err();
    assert_eq!(too_long.kind(), ErrorKind::TooLarge);
    table.invalidate_tag(&format!("{:01024}", 63)).await.unwrap();
    assert_eq!(table.get_many([1, 2, 3]).await.unwrap(), [(2, (0, 0))].into());

    let error = fleet.node(1).await.invalidate_tag("7").await.unwrap_err();
    assert!(error.kind() == ErrorKind::Config && error.to_string().contains("tags_by"));
}
