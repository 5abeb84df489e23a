//! Two versions of the user's types, and of `tags_by`, side by side.

use std::collections::BTreeSet;

use ebbcache::{ErrorKind, Key, SharedTable, Value};
use futures::StreamExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::fleet::*;

macro_rules! types {
    ($($item:item)+) => {$(
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        $item
    )+};
}

types! {
    struct OldUser {
        visits: u32,
    }
    struct NewUser {
        visits: u32,
        banned_at: Option<u64>,
    }
    enum OldKind {
        Login(u32),
    }
    enum NewKind {
        Login(u32),
        Order(u32),
    }
}

const BANNED: NewUser = NewUser { visits: 1, banned_at: Some(5) };

/// It keeps no copies, so each read shows what it makes of the store.
async fn uncached<K, V>(fleet: &Fleet, node: usize) -> SharedTable<K, V>
where
    K: Key + Serialize + DeserializeOwned,
    V: Value + Serialize + DeserializeOwned,
{
    let builder = fleet.builder().local_ttl(ms(0)).report_expirations(HOUR);
    builder.build_shared(&fleet.stores[node]).await.unwrap()
}

pub async fn a_loaded_value_that_lacks_a_field_is_a_miss(fleet: &Fleet) {
    let (old, new) =
        (uncached::<u8, OldUser>(fleet, 0).await, uncached::<u8, NewUser>(fleet, 1).await);
    for key in [1, 2] {
        old.get_or_init(&key, || async { OldUser { visits: 1 } }).await;
    }
    old.set(3, OldUser { visits: 1 }).await.unwrap();

    assert_eq!(new.get_or_init(&1, || async { BANNED }).await, BANNED);
    assert_eq!(new.get(&1).await.unwrap(), Some(BANNED));
    assert_eq!(old.get(&1).await.unwrap(), Some(OldUser { visits: 1 }), "it loads no more");
    assert_eq!(new.get(&3).await.unwrap(), Some(NewUser { visits: 1, banned_at: None }));

    // The row has changed, so the old version must not go on reading it.
    assert_eq!(new.update(&2, |_| BANNED).await.unwrap(), None);
    assert_eq!(old.get(&2).await.unwrap(), None);
}

pub async fn an_atomic_change_keeps_what_it_does_not_know(fleet: &Fleet) {
    let (old, new) =
        (uncached::<u8, OldUser>(fleet, 0).await, uncached::<u8, NewUser>(fleet, 1).await);
    new.set(1, BANNED).await.unwrap();
    old.update(&1, |user| OldUser { visits: user.visits + 1 }).await.unwrap();
    old.upsert(1, HOUR, |user| OldUser { visits: user.unwrap().visits + 1 }).await.unwrap();
    assert_eq!(new.get(&1).await.unwrap(), Some(NewUser { visits: 3, ..BANNED }));
}

pub async fn an_atomic_change_never_overwrites_what_it_cannot_read(fleet: &Fleet) {
    let (old, new) = (fleet.table::<u8, i64>(0).await, fleet.table::<u8, NewUser>(1).await);
    new.set(1, BANNED).await.unwrap();
    let errors = [
        old.increment(1, 1, HOUR).await.unwrap_err(),
        old.upsert(1, HOUR, |_| 1).await.unwrap_err(),
        old.update(&1, |_| 1).await.unwrap_err(),
        old.delete_if(&1, |_| true).await.unwrap_err(),
    ];
    assert_eq!(errors.map(|error| error.kind()), [ErrorKind::Codec; 4]);
    let tagged = fleet.builder::<u8, i64>().tags_by(|_, _| ["all"]);
    for node in [old, tagged.build_shared(&fleet.stores[0]).await.unwrap()] {
        assert!(!node.set_if_absent(1, 1, HOUR).await.unwrap());
    }
    assert_eq!(uncached::<u8, NewUser>(fleet, 2).await.get(&1).await.unwrap(), Some(BANNED));
}

pub async fn each_version_of_tags_by_sees_every_invalidation(fleet: &Fleet) {
    let build = async |node: usize, tags: &'static [&str]| -> Node {
        let builder = fleet.builder().tags_by(move |_, _| tags.iter().copied());
        builder.build_shared(&fleet.stores[node]).await.unwrap()
    };
    let (old, new) = (build(0, &["old"]).await, build(1, &["old", "new"]).await);
    old.set(1, 1).await.unwrap();
    assert_eq!(new.get(&1).await.unwrap(), None);

    for (key, older) in [(2, old), (3, fleet.node(0).await)] {
        new.set(key, 1).await.unwrap();
        assert_eq!(older.update(&key, |count| count + 1).await.unwrap(), Some(2));
        eventually(async || new.get(&key).await.unwrap() == Some(2)).await;
        assert_eq!(older.get(&key).await.unwrap(), Some(2));
        new.invalidate_tag("new").await.unwrap();
        assert_eq!((older.get(&key).await.unwrap(), new.get(&key).await.unwrap()), (None, None));
    }
}

pub async fn a_report_waits_for_a_listener_that_can_read_it(fleet: &Fleet) {
    let old = uncached::<OldKind, OldKind>(fleet, 0).await;
    let new = uncached::<NewKind, NewKind>(fleet, 1).await;
    let unreadable =
        [(NewKind::Login(1), NewKind::Order(1)), (NewKind::Order(2), NewKind::Login(2))];
    for (key, value) in unreadable.clone() {
        new.set_with(key, value, ms(1)).await.unwrap();
    }
    let mut old_listener = old.expirations().unwrap();
    let has_met_both = eventually(async || old.local().stats().decode_errors >= 2);
    tokio::select! {
        report = old_listener.recv() => panic!("{report:?}"),
        () = has_met_both => {}
    }
    let reports = new.expirations().unwrap().take(2).collect::<BTreeSet<_>>();
    tokio::select! {
        biased;
        report = old_listener.recv() => panic!("{report:?}"),
        reports = timeout(ms(30_000), reports) => assert_eq!(reports, Ok(unreadable.into())),
    }
}

pub async fn a_key_that_a_node_cannot_read_drops_no_other(fleet: &Fleet) {
    let (old, new) = (fleet.table::<OldKind, u8>(0).await, fleet.table::<NewKind, u8>(1).await);
    let (kept, last) = (OldKind::Login(1), OldKind::Login(2));
    let has_copies = async || {
        old.set_many([(kept.clone(), 1), (last.clone(), 1)]).await.unwrap();
        sleep(ms(150)).await;
        old.local().len() == 2
    };
    eventually(has_copies).await;
    new.set(NewKind::Order(1), 1).await.unwrap();
    new.delete(&NewKind::Login(2)).await.unwrap();
    eventually(async || !old.local().contains(&last)).await;
    sleep(ms(150)).await;
    assert!(old.local().contains(&kept));
}
