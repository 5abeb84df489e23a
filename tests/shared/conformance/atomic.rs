//! Changes that depend on the stored value, and the list of keys.

use std::collections::BTreeSet;

use ebbcache::{Expiry, SharedTable, Ttl};
use futures::TryStreamExt;
use futures::future::{join_all, try_join_all};
use tokio::join;
use tokio::time::{Instant, sleep};

use crate::fleet::*;

pub async fn racing_updates_each_take_effect_once(fleet: &Fleet) {
    for (key, nodes) in [
        (1, join_all((0..3).map(|node| fleet.node(node))).await),
        (2, join_all((0..3).map(|node| fleet.tagged(node))).await),
    ] {
        let add = |n: usize| {
            let node = nodes[n % 3].clone();
            tokio::spawn(async move {
                let first = node.upsert(key, HOUR, |old| old.unwrap_or(&0) + 1).await.unwrap();
                [first.value, node.update(&key, |old| old + 1).await.unwrap().unwrap()]
            })
        };
        let totals = BTreeSet::from_iter(try_join_all((0..45).map(add)).await.unwrap().concat());
        assert_eq!(totals, BTreeSet::from_iter(1..=90));
        let deleted = join_all(nodes.iter().map(|node| node.delete_if(&key, |n| *n == 90))).await;
        assert_eq!(Vec::from_iter(deleted.into_iter().flat_map(Result::unwrap)), [90]);
    }
}

pub async fn updates_read_the_store_and_keep_its_deadlines(fleet: &Fleet) {
    let (a, b) = fleet.pair().await;
    let began = Instant::now();
    let first = a.upsert(1, Expiry::ttl(HOUR).and_idle(ms(1_500)), |_| 1).await.unwrap();
    assert_eq!(b.get(&1).await.unwrap(), Some(1));
    for n in 2..=5 {
        sleep(ms(500)).await;
        let entry = a.upsert(1, ms(1), |old| old.unwrap() + 1).await.unwrap();
        assert_eq!((entry.value, entry.idle), (n, Some(ms(1_500))));
        let drift = (entry.deadline.unwrap() - began).abs_diff(first.deadline.unwrap() - began);
        assert!(drift < ms(450) && entry.created < began + ms(450));
        assert_eq!(entry.expires_at, Some(entry.accessed + ms(1_500)));
    }
    assert_eq!(a.delete_if(&1, |n| *n != 5).await.unwrap(), None);
    eventually(async || b.get(&1).await.unwrap() == Some(5)).await;

    assert_eq!(a.upsert(2, ms(0), |_| 1).await.unwrap().value, 1);
    assert_eq!(a.update(&2, |_| unreachable!()).await.unwrap(), None);
    assert_eq!(a.delete_if(&2, |_| unreachable!()).await.unwrap(), None);
}

pub async fn an_update_of_a_missing_key_beats_its_load(fleet: &Fleet) {
    let source = Source::new(false);
    let (a, b) = (fleet.loading(0, &source).await, fleet.loading(1, &source).await);
    let (loaded, ()) = join!(a.get(&1), async {
        source.called(1).await;
        assert_eq!(b.update(&1, |n| n + 1).await.unwrap(), None);
        source.is_open.send_replace(true);
    });
    assert_eq!((loaded.unwrap(), fleet.stored(1).await, source.calls()), (Some(1), None, 1));
}

pub async fn each_increment_gets_its_own_total(fleet: &Fleet) {
    let nodes = join_all((0..3).map(|node| fleet.table::<u32, i64>(node))).await;
    let count = |n: usize| {
        let node = nodes[n % 3].clone();
        tokio::spawn(async move {
            let mut totals = Vec::new();
            // A server adds small steps itself, and large ones must mix with those.
            for by in [1, 1, 1, if n < 3 { 1 << 40 } else { 1 }, 1] {
                totals.push(node.increment(1, by, HOUR).await.unwrap().value);
            }
            totals
        })
    };
    let totals = BTreeSet::from_iter(try_join_all((0..300).map(count)).await.unwrap().concat());
    assert_eq!((totals.len(), totals.last()), (1_500, Some(&((3 << 40) + 1_497))));
    assert_eq!(nodes[0].get(&1).await.unwrap().as_ref(), totals.last());
}

pub async fn counters_saturate_and_keep_their_first_deadline(fleet: &Fleet) {
    let (a, b): (SharedTable<u32, i64>, _) = (fleet.table(0).await, fleet.table(1).await);
    for start in
        [0, -33, 200, 1 << 31, (1 << 52) - 1, -(1 << 52) + 1, (1 << 53) + 1, i64::MAX - 1, i64::MIN]
    {
        a.set(1, start).await.unwrap();
        let mut expected = start;
        for by in [-2, 5, (1 << 32) - 1, i64::MIN] {
            expected = expected.saturating_add(by);
            assert_eq!(b.increment(1, by, ms(1)).await.unwrap().value, expected);
        }
        assert_eq!(b.ttl(&1).await.unwrap(), Some(Ttl::Never));
    }
    let first = a.increment(2, 3, ms(1_000)).await.unwrap();
    let second = b.increment(2, 1, HOUR).await.unwrap();
    assert!(
        (first.value, second.value) == (3, 4)
            && second.expires_at <= Some(Instant::now() + ms(1_000))
    );
    sleep(ms(1_050)).await;
    assert_eq!(b.increment(2, -1, ms(0)).await.unwrap().value, -1);
    assert_eq!(a.get(&2).await.unwrap(), None);
}

pub async fn keys_are_those_that_are_live_in_the_store(fleet: &Fleet) {
    let (source, large) = (Source::new(false), "v".repeat(400_000));
    let table = fleet.table::<u32, String>(0).await;
    let builder = fleet.builder::<u32, String>().tags_by(|key, _| [(key % 2).to_string()]);
    let tagged = builder.build_shared(&fleet.stores[1]).await.unwrap();
    tagged
        .set_many((0..1_500).map(|key| (key, if key < 2 { large.clone() } else { String::new() })))
        .await
        .unwrap();
    table.set(2_000, String::new()).await.unwrap();
    table.set_with(2_001, String::new(), ms(1)).await.unwrap();
    tagged.invalidate_tag("1").await.unwrap();
    let loading = fleet.loading(2, &source).await;
    let (_, ()) = join!(loading.get(&2_002), async {
        source.called(1).await;
        sleep(ms(5)).await;
        let mut expected = BTreeSet::from_iter((0..1_500).step_by(2));
        assert_eq!(tagged.keys().try_collect::<BTreeSet<_>>().await.unwrap(), expected);
        expected.insert(2_000);
        assert_eq!(table.keys().try_collect::<BTreeSet<_>>().await.unwrap(), expected);
        source.is_open.send_replace(true);
    });
}
