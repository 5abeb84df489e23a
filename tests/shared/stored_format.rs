//! What format 1 put in a store must open in every release. The fixtures never change.

use std::collections::BTreeMap;

use ebbcache::{SharedTable, Store, Ttl};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::fleet::*;
use crate::servers::{postgres, redis};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Phase {
    Slack,
    Ebb { knots: f32 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Tide {
    metres: f64,
    raw: ByteBuf,
    phases: BTreeMap<i8, Phase>,
    note: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
enum Place {
    Number(i64),
    Name(String),
    Grid(u8, u8),
}

fn contents() -> (Vec<Place>, Tide) {
    let names = ["dover".into(), "42".into(), "k".repeat(1_025)].map(Place::Name);
    let phases = BTreeMap::from([(-1, Phase::Slack), (2, Phase::Ebb { knots: 1.5 })]);
    let tide = Tide { metres: 4.25, raw: ByteBuf::from([0, 255]), phases, note: None };
    (
        names
            .into_iter()
            .chain([Place::Number(42), Place::Number(-7), Place::Grid(1, 2)])
            .collect(),
        tide,
    )
}

async fn table(url: &str) -> SharedTable<Place, Tide> {
    Fleet { stores: vec![Store::connect(url).await.unwrap()], name: "tides:uk".into() }
        .table(0)
        .await
}

async fn assert_opens(url: &str) {
    let (table, (keys, tide)) = (table(url).await, contents());
    for key in keys {
        assert_eq!(table.get(&key).await.unwrap().as_ref(), Some(&tide), "{key:?}");
        let is_timed = matches!(table.ttl(&key).await.unwrap(), Some(Ttl::In(_)));
        assert_eq!(is_timed, matches!(key, Place::Number(_)), "{key:?}");
        assert!(table.delete(&key).await.unwrap());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn format_1_opens_on_redis() {
    let server = redis::server(&[]);
    let mut connection = redis::connection(&server);
    for line in include_str!("../fixtures/format-1.redis").lines() {
        let [key, record, deadline] = Vec::from_iter(line.split(' '))[..] else { panic!("{line}") };
        let mut set = ::redis::cmd("SET");
        set.arg(hex::decode(key).unwrap()).arg(hex::decode(record).unwrap());
        set.arg((deadline != "-1").then_some(("PXAT", deadline))).exec(&mut connection).unwrap();
    }
    assert_opens(&redis::url(&server)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn format_1_opens_on_postgres() {
    let server = postgres::server(&[], &[]);
    postgres::client(&server)
        .await
        .batch_execute(include_str!("../fixtures/format-1.sql"))
        .await
        .unwrap();
    assert_opens(&postgres::url(&server)).await;
}
