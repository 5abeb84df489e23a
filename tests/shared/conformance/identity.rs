//! Keys that differ stay apart, and every node reads the same value.

use std::collections::BTreeSet;

use ebbcache::{ErrorKind, Expiry};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use crate::fleet::*;

pub async fn keys_that_differ_never_share_an_entry(fleet: &Fleet) {
    #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Owner {
        User(u32),
        Team(u32),
    }
    let (table, team) = (fleet.table::<Owner, i64>(0).await, Owner::Team(7));
    table.set(Owner::User(7), 1).await.unwrap();
    let errors = [
        table.get(&team).await.unwrap_err(),
        table.get_many([team.clone()]).await.unwrap_err(),
        table.get_or_load(&team, || async { Ok(2) }).await.unwrap_err(),
        table.ttl(&team).await.unwrap_err(),
        table.set(team.clone(), 2).await.unwrap_err(),
        table.set_if_absent(team.clone(), 2, HOUR).await.unwrap_err(),
        table.update(&team, |_| 2).await.unwrap_err(),
        table.increment(team.clone(), 2, HOUR).await.unwrap_err(),
        table.expire(&team, ms(1)).await.unwrap_err(),
        table.delete(&team).await.unwrap_err(),
    ];
    assert_eq!(errors.map(|error| error.kind()), [ErrorKind::Codec; 10]);
    // No invalidation could reach such a value, so it is not kept.
    assert_eq!(table.get_or_init(&team, || async { 2 }).await, 2);
    assert_eq!(table.get_or_init(&team, || async { 3 }).await, 3);
    assert_eq!(fleet.table::<Owner, i64>(1).await.get(&Owner::User(7)).await.unwrap(), Some(1));
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Cart {
    #[serde(skip)]
    total: u8,
    coupon: Option<Option<u8>>,
}

pub async fn every_node_reads_the_same_value(fleet: &Fleet) {
    const WRITTEN: Cart = Cart { total: 9, coupon: Some(Some(1)) };
    let read = Cart { total: 0, ..WRITTEN };
    let (a, b) = (fleet.table::<u8, Cart>(0).await, fleet.table::<u8, Cart>(1).await);
    a.set(1, WRITTEN).await.unwrap();
    a.set_many([(2, WRITTEN)]).await.unwrap();
    assert!(a.set_if_absent(3, WRITTEN, HOUR).await.unwrap());
    assert_eq!(a.upsert(4, Expiry::NEVER, |_| WRITTEN).await.unwrap().value, read);
    assert_eq!(a.get_or_load(&5, || async { Ok(WRITTEN) }).await.unwrap(), read);
    assert_eq!(a.get_or_init(&6, || async { WRITTEN }).await, read);
    for (node, key) in [&a, &b].into_iter().flat_map(|node| (1..=6).map(move |key| (node, key))) {
        assert_eq!(node.get(&key).await.unwrap().as_ref(), Some(&read), "{key}");
    }

    let error = a.set(7, Cart { total: 0, coupon: Some(None) }).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Codec);
    // Other nodes would give their copies another tag.
    let by_total = fleet.builder().tags_by(|_: &u8, cart: &Cart| [cart.total.to_string()]);
    let error = by_total.build_shared(&fleet.stores[0]).await.unwrap().set(8, WRITTEN).await;
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Codec);
}

pub async fn keys_of_any_length_are_listed(fleet: &Fleet) {
    let table = fleet.table::<String, i64>(0).await;
    let many = (0..150).map(|nth| format!("{nth:k>2000}"));
    let mut keys = BTreeSet::from_iter(many.chain(["k".into(), "k".repeat((64 << 10) - 1)]));
    table.set_many(keys.iter().map(|key| (key.clone(), 1))).await.unwrap();
    let [loaded, counted] = ["l", "c"].map(|letter| letter.repeat(2_000));
    table.get_or_load(&loaded, || async { Ok(1) }).await.unwrap();
    for total in [1, 2] {
        assert_eq!(table.increment(counted.clone(), 1, HOUR).await.unwrap().value, total);
    }
    keys.extend([loaded, counted]);
    assert!(table.keys().try_collect::<BTreeSet<_>>().await.unwrap() == keys);
}
