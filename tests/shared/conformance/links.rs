//! Linked tables.

use std::sync::atomic::Ordering::SeqCst;

use ebbcache::{Cache, Change, ErrorKind, Event, Expiry, Table};
use tokio::time::sleep;

use crate::fleet::*;

/// It has no serde.
#[derive(Clone, Debug, PartialEq)]
struct Secret(u64);

fn held<V: ebbcache::Value>(table: &Table<u32, V>) -> Vec<u32> {
    let mut keys = Vec::from_iter(table.iter().map(|(key, _)| key));
    keys.sort_unstable();
    keys
}

/// A value's last digit is its tag.
fn tagged(fleet: &Fleet, node: usize) -> Table<u32, u64> {
    fleet.linking(node).tags_by(|_, value: &u64| [(value % 10).to_string()]).build()
}

pub async fn every_write_drops_its_key_elsewhere_and_keeps_it_here(fleet: &Fleet) {
    let [here, there] = [0, 1].map(|node| fleet.linking::<u32, Secret>(node).build());
    for key in 0..=15 {
        fill(&there, key, Secret(1)).await;
    }
    for key in [3, 5, 7, 13, 14, 15] {
        fill(&here, key, Secret(1)).await;
    }
    let mut events = there.watch(&0);
    let compute = async |key, change| here.compute(key, async |_| Ok::<_, ()>(change)).await;

    here.set(0, Secret(2)).await;
    here.sync().set_with(1, Secret(2), HOUR);
    assert!(here.set_if_absent(2, Secret(2), HOUR).await);
    here.update(&3, |_| Secret(2)).await;
    here.upsert(4, HOUR, |_| Secret(2)).await;
    here.expire(&5, HOUR).await;
    compute(6, Change::Set(Secret(2))).await.unwrap();
    here.delete(&7).await;
    // This node does not have these.
    here.sync().delete(&8);
    here.update(&9, |_| Secret(2)).await;
    here.delete_if(&10, |_| false).await;
    here.expire(&11, Expiry::NEVER).await;
    compute(12, Change::Delete).await.unwrap();
    // These change nothing.
    assert!(!here.set_if_absent(13, Secret(2), HOUR).await);
    here.delete_if(&14, |_| false).await;
    compute(15, Change::Keep).await.unwrap();

    fleet.settle().await;
    assert_eq!(held(&there), [13, 14, 15]);
    assert_eq!(held(&here), [0, 1, 2, 3, 4, 5, 6, 13, 14, 15]);
    assert!(matches!(events.recv().await, Some(Event::Deleted { key: 0, .. })));
    let counts = [here.stats(), there.stats()];
    assert_eq!(
        counts.map(|it| (it.invalidations_sent, it.invalidations_heard)),
        [(13, 0), (0, 13)]
    );
}

pub async fn reads_evictions_and_expiry_send_nothing(fleet: &Fleet) {
    let source = Source::new(true);
    let there = fleet.linked(1, &source);
    let here = fleet.linking(0).max_entries(4).expiry(ms(200)).refresh_after(ms(20));
    let here = here.loader(source.clone()).build();
    there.get_many(0..20).await.unwrap();

    here.get_many(0..10).await.unwrap();
    here.get_or_init(&10, || async { 1 }).await;
    here.get_or_load(&11, || async { Ok(1) }).await.unwrap();
    for _ in 0..5 {
        here.get(&12).await.unwrap();
        sleep(ms(30)).await;
    }
    eventually(async || here.is_empty()).await;
    fleet.settle().await;
    let stats = here.stats();
    assert!(stats.evicted > 0 && stats.expired > 0 && stats.loads > 13, "{stats:?}");
    assert_eq!((stats.invalidations_sent, there.len()), (0, 20));

    // A `refresh` says that the source has changed.
    here.refresh(&0).await.unwrap();
    fleet.settle().await;
    assert_eq!(held(there.local()), Vec::from_iter(1..20));
}

pub async fn a_write_on_any_node_beats_a_load_and_a_remembered_miss(fleet: &Fleet) {
    let source = Source::new(false);
    let here = fleet.linked(0, &source);
    let there = fleet.linking(1).not_found_ttl(HOUR).loader(source.clone()).build();
    let overtake = async {
        source.called(1).await;
        source.version.store(0, SeqCst);
        here.delete(&1).await;
        fleet.settle().await;
        source.is_open.send_replace(true);
    };
    assert_eq!(tokio::join!(there.get(&1), overtake).0.unwrap(), Some(1));
    assert_eq!(there.get(&1).await.unwrap(), None);

    source.version.store(3, SeqCst);
    assert_eq!(there.get(&1).await.unwrap(), None, "the miss is remembered");
    here.delete(&1).await;
    fleet.settle().await;
    assert_eq!(there.get(&1).await.unwrap(), Some(3));
}

pub async fn clear_and_retain_empty_the_others_and_a_tag_takes_its_entries(fleet: &Fleet) {
    let [here, there] = [0, 1].map(|node| tagged(fleet, node));
    let refill = async || {
        for (key, value) in [(1, 11), (2, 21), (3, 12)] {
            fill(&here, key, value).await;
            fill(&there, key, value).await;
        }
    };
    let left = async || {
        fleet.settle().await;
        [held(&here), held(&there)]
    };
    refill().await;
    here.invalidate_tag("1").await;
    assert_eq!(left().await, [[3], [3]]);
    refill().await;
    here.retain(|key, _| *key == 1).await;
    assert_eq!(left().await, [vec![1], vec![]]);
    refill().await;
    here.retain_keys(|key| *key == 2).await;
    assert_eq!(left().await, [vec![2], vec![]]);
    refill().await;
    here.sync().clear();
    assert_eq!(left().await, [[0; 0], []]);
}

pub async fn a_store_and_a_cache_invalidate_a_tag_in_every_linked_table(fleet: &Fleet) {
    let other = Fleet { name: format!("{} too", fleet.name), ..fleet.clone() };
    let tables = [tagged(fleet, 0), tagged(&other, 0), tagged(fleet, 1), tagged(&other, 1)];
    let left = async || {
        fleet.settle().await;
        tables.each_ref().map(held)
    };
    for table in &tables {
        for key in 1..=4 {
            fill(table, key, key.into()).await;
        }
    }
    fleet.stores[2].invalidate_tag("1").await.unwrap();
    assert_eq!(left().await, [[2, 3, 4]; 4]);

    let cache = Cache::new();
    tables[..2].iter().for_each(|table| cache.add(table).unwrap());
    cache.invalidate_tag("2").await.unwrap();
    assert_eq!(left().await, [[3, 4]; 4]);

    let shared = Fleet { name: format!("{} shared", fleet.name), ..fleet.clone() };
    cache.add(&shared.tagged(0).await).unwrap();
    cache.invalidate_tag("3").await.unwrap();
    assert_eq!(left().await, [[4]; 4]);
}

pub async fn linked_and_shared_tables_of_one_name_do_not_meet(fleet: &Fleet) {
    let (linked, shared) = (fleet.linking::<u32, u64>(0).build(), fleet.node(1).await);
    fill(&linked, 1, 1).await;
    shared.clear().await.unwrap();
    shared.set(1, 2).await.unwrap();
    assert_eq!(copy(&shared, 1).await, Some(2));
    fleet.settle().await;
    assert_eq!(linked.delete(&1).await, Some(1));
    linked.clear().await;
    fleet.settle().await;
    assert!(shared.local().contains(&1));

    let both = fleet.linking::<u32, u64>(0).build_shared(&fleet.stores[0]).await;
    assert_eq!(both.unwrap_err().kind(), ErrorKind::Config);
}

pub async fn what_a_version_cannot_understand_empties_its_table(fleet: &Fleet) {
    let old = fleet.linking::<u32, u64>(0).build();
    let new = fleet.linking::<(u8, u32), u64>(1).tags_by(|_, _| ["all"]).build();
    fill(&old, 1, 1).await;
    new.delete(&(0, 1)).await;
    fleet.settle().await;
    assert!(!old.contains(&1), "a key of another type");

    fill(&old, 1, 1).await;
    new.invalidate_tag("all").await;
    fleet.settle().await;
    assert!(!old.contains(&1), "a tag, for a table with none");
}

pub async fn a_burst_of_deletes_leaves_no_old_entry(fleet: &Fleet) {
    const KEYS: u32 = 5_000;
    let [here, others @ ..] = [0, 1, 2].map(|node| fleet.linking::<u32, u64>(node).build());
    for key in 0..KEYS {
        fill(&others[0], key, 1).await;
        fill(&others[1], key, 1).await;
    }
    // This thread has no runtime.
    let burst = std::thread::spawn(move || (0..KEYS).for_each(|key| _ = here.sync().delete(&key)));
    burst.join().unwrap();
    fleet.settle().await;
    assert_eq!(others.each_ref().map(held), [[0; 0], []]);
}
