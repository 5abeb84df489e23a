//! Names, keys and values.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ebbcache::{ErrorKind, SharedTable};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::fleet::*;

pub async fn names_and_keys_are_only_data(fleet: &Fleet) {
    let names =
        ["a", "a:b", "a/b", "a%3Ab", "*", "[a]", "{a}", "a\\", "'; DROP TABLE x; --", "\0é"];
    let keys = ["c", "b:c", "b/c", "", "42", "'42", "\0\r\n", "{x}", "$1 ' \" *"].map(String::from);
    let mut tables: Vec<[SharedTable<String, (String, String)>; 2]> = Vec::new();
    for name in names {
        let fleet = Fleet { name: name.into(), ..fleet.clone() };
        let pair = [fleet.table(0).await, fleet.table(1).await];
        for key in &keys {
            pair[0].set(key.clone(), (name.into(), key.clone())).await.unwrap();
        }
        tables.push(pair);
    }
    for (name, [writer, reader]) in names.iter().zip(tables).rev() {
        for key in &keys {
            assert_eq!(reader.get(key).await.unwrap(), Some((name.to_string(), key.clone())));
        }
        writer.clear().await.unwrap();
    }
}

pub async fn values_round_trip_and_may_gain_fields(fleet: &Fleet) {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Old {
        floats: (f32, f64, f64),
        bytes: ByteBuf,
        by_pair: BTreeMap<(i8, bool), u128>,
    }
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct New {
        #[serde(default)]
        added: Vec<u8>,
        floats: (f32, f64, f64),
        bytes: ByteBuf,
        by_pair: BTreeMap<(i8, bool), u128>,
    }
    let (floats, bytes, by_pair) = (
        (0.1, f64::INFINITY, 1e-310),
        ByteBuf::from([0, 255]),
        BTreeMap::from([((-1, true), u128::MAX)]),
    );
    let old = Old { floats, bytes: bytes.clone(), by_pair: by_pair.clone() };
    let new = New { added: Vec::new(), floats, bytes, by_pair };
    let (a, b) =
        (fleet.table::<(u8, String), Old>(0).await, fleet.table::<(u8, String), New>(1).await);
    a.set((1, "old".into()), old.clone()).await.unwrap();
    b.set((2, "new".into()), New { added: vec![7], ..new.clone() }).await.unwrap();
    assert_eq!(b.get(&(1, "old".into())).await.unwrap(), Some(new));
    assert_eq!(a.get(&(2, "new".into())).await.unwrap(), Some(old));
}

pub async fn a_value_reads_back_or_is_refused(fleet: &Fleet) {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Visit {
        From {
            address: IpAddr,
        },
        /// Serde can write this, and read it from no format.
        Lasting {
            nanoseconds: u128,
        },
    }
    let visit = Visit::From { address: [10, 0, 0, 1].into() };
    let (a, b) = (fleet.table(0).await, fleet.table::<u8, Visit>(1).await);
    a.set(1_u8, visit.clone()).await.unwrap();
    let error = a.set(1, Visit::Lasting { nanoseconds: 1 }).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Codec && error.to_string().contains("u128"), "{error}");
    assert_eq!(b.get(&1).await.unwrap(), Some(visit));
}

pub async fn a_value_of_another_type_is_a_miss_that_a_load_repairs(fleet: &Fleet) {
    fleet.table(1).await.set(1u32, "text".to_string()).await.unwrap();
    assert_eq!(fleet.stored(1).await, None);
    assert_eq!(fleet.loading(0, &Source::new(true)).await.get(&1).await.unwrap(), Some(1));
    assert_eq!(fleet.stored(1).await, Some(1));
}

pub async fn limits_are_usable_and_enforced(fleet: &Fleet) {
    let [a, b] = [fleet.table::<String, Arc<ByteBuf>>(0).await, fleet.table(1).await];
    // Random, since an index would compress a repeated letter.
    let key: String = std::iter::repeat_with(fastrand::alphabetic).take(64 << 10).collect();
    let value = |len| Arc::new(ByteBuf::from(vec![7; len]));
    a.set(key.clone(), value(1)).await.unwrap();
    assert_eq!(b.get(&key).await.unwrap(), Some(value(1)));
    a.set(key.clone(), value((32 << 20) - 7)).await.unwrap();
    eventually(async || b.get(&key).await.unwrap().unwrap().len() == (32 << 20) - 7).await;

    let errors = [
        a.set(key.clone(), value((32 << 20) - 6)).await.unwrap_err(),
        a.get(&format!("{key}x")).await.unwrap_err(),
        a.delete(&format!("{key}x")).await.unwrap_err(),
    ];
    assert_eq!(errors.map(|error| error.kind()), [ErrorKind::TooLarge; 3]);
    let loaded = a.get_or_load("loaded", || async move { Ok(value(33 << 20)) }).await;
    assert_eq!((loaded.unwrap().len(), b.get("loaded").await.unwrap()), (33 << 20, None));
    assert!(a.delete(&key).await.unwrap(), "a refused write loses nothing");
}
