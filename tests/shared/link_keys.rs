//! A linked table's `delete` names its key to the others, though it is given only a borrowed one.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ebbcache::{Key, Store, Table};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::Level;

use crate::fleet::fill;
use crate::log::Log;

fn pair<K: Key + Serialize + DeserializeOwned>() -> [Table<K, u8>; 2] {
    let store = Store::memory();
    [(); 2].map(|()| Table::builder().link(&store, "keys").build())
}

/// The node that deletes does not hold the key, and the other keeps its `bystander`.
async fn is_named<K, Q>(key: K, bystander: K)
where
    K: Key + Debug + Serialize + DeserializeOwned + Borrow<Q>,
    Q: Hash + Eq + Sync + ?Sized,
{
    let [here, there] = pair::<K>();
    fill(&there, key.clone(), 1).await;
    fill(&there, bystander.clone(), 1).await;
    here.delete::<Q>(key.borrow()).await;
    assert_eq!(Vec::from_iter(there.iter().map(|(key, _)| key)), [bystander], "{key:?}");
}

async fn is_named_as_itself<K: Key + Debug + Serialize + DeserializeOwned>(key: K, bystander: K) {
    is_named::<K, K>(key, bystander).await;
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Owner {
    Nobody,
    User(u64),
    Team { id: i16, path: Vec<String> },
    Pair(bool, char),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Page {
    owner: Owner,
    number: Option<usize>,
    digest: [u8; 4],
}

#[tokio::test]
async fn keys_of_every_usual_shape_are_named() {
    for text in ["", "dover", "42", "ÿé\u{10ffff}"] {
        is_named::<String, str>(text.into(), "other".into()).await;
    }
    is_named::<Box<str>, str>("dover".into(), "other".into()).await;
    is_named::<Vec<u8>, [u8]>(vec![0, 255, 7], vec![0]).await;
    is_named::<Vec<u32>, [u32]>(vec![1, u32::MAX], vec![]).await;
    for path in ["/etc/tides.toml", "tides/dover", "dover"] {
        is_named::<PathBuf, Path>(path.into(), "other".into()).await;
    }
    is_named_as_itself(-7_i64, 7).await;
    is_named_as_itself(u128::MAX, 0).await;
    is_named_as_itself((2_usize, String::from("a")), (2, "b".into())).await;
    is_named_as_itself(IpAddr::from([192, 0, 2, 7]), [192, 0, 2, 8].into()).await;
    is_named_as_itself(BTreeMap::from([(1_u8, String::from("a"))]), BTreeMap::new()).await;

    let page = |owner, number| Page { owner, number, digest: [1, 2, 255, 4] };
    let team = Owner::Team { id: -3, path: vec!["a".into(), String::new()] };
    for owner in [Owner::Nobody, Owner::User(9), team, Owner::Pair(true, 'é')] {
        is_named_as_itself(page(owner.clone(), Some(3)), page(owner.clone(), None)).await;
        is_named_as_itself(page(owner.clone(), None), page(owner, Some(0))).await;
    }
}

/// Its hash shows only half of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Terse(u8, u8);

impl Hash for Terse {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.hash(hasher);
    }
}

#[tokio::test]
async fn a_key_that_its_hash_does_not_show_is_named_if_held_and_else_takes_the_table() {
    let log = Log::start(Level::WARN);
    let [here, there] = pair();
    for key in 1..=3 {
        fill(&there, Terse(1, key), 1).await;
    }
    fill(&here, Terse(1, 1), 1).await;
    here.delete(&Terse(1, 1)).await;
    assert_eq!((there.len(), log.text()), (2, String::new()));

    here.delete(&Terse(1, 2)).await;
    assert!(there.is_empty());
    here.delete(&Terse(1, 3)).await;
    assert_eq!(log.text().matches("a key cannot be encoded").count(), 1);
}

/// The embedded store delivers it on the thread that holds the lock.
#[tokio::test]
async fn a_delete_that_arrives_under_a_tables_own_lock_takes_the_table() {
    let [here, there] = pair::<u8>();
    fill(&here, 1, 1).await;
    fill(&here, 2, 1).await;
    here.update(&1, |_| there.sync().delete(&2).unwrap_or(0)).await;
    assert_eq!(here.get(&2).await, None);
}

#[tokio::test]
async fn a_key_that_is_too_large_to_send_takes_the_table() {
    let [here, there] = pair();
    let large = "k".repeat(100_000);
    fill(&there, large.clone(), 1).await;
    here.set(large.clone(), 2).await;
    assert_eq!([here.get(&large).await, there.get(&large).await], [Some(2), None]);
}
