//! What any format put in a store must open in every release. The fixtures never change.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use ebbcache::{Key, SharedTable, Store, Table, Ttl, Value};
use futures::TryStreamExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::fleet::*;
use crate::servers::process::Process;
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

async fn table<K, V>(url: &str, name: &str) -> SharedTable<K, V>
where
    K: Key + Serialize + DeserializeOwned,
    V: Value + Serialize + DeserializeOwned,
{
    Fleet { stores: vec![Store::connect(url).await.unwrap()], name: name.into() }.table(0).await
}

async fn assert_format_1_opens(url: &str) {
    let (table, (keys, tide)) = (table::<Place, Tide>(url, "tides:uk").await, contents());
    for key in keys {
        assert_eq!(table.get(&key).await.unwrap().as_ref(), Some(&tide), "{key:?}");
        let is_timed = matches!(table.ttl(&key).await.unwrap(), Some(Ttl::In(_)));
        assert_eq!(is_timed, matches!(key, Place::Number(_)), "{key:?}");
        assert!(table.delete(&key).await.unwrap());
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Gauge {
    Remote { address: IpAddr, metres: f64 },
}

/// Beside it is a `Vec<u8>` as a byte string, which came in with format 2.
async fn assert_format_2_opens(url: &str) {
    let gauge = Gauge::Remote { address: [192, 0, 2, 7].into(), metres: 0.1 + 0.2 };
    let gauges = table::<u8, Gauge>(url, "gauges").await;
    assert_eq!(gauges.get(&1).await.unwrap(), Some(gauge));
    let charts = table::<u8, Vec<u8>>(url, "charts").await;
    assert_eq!(charts.get(&1).await.unwrap(), Some(vec![0, 128, 255]));
}

async fn assert_format_3_opens(url: &str) {
    let builder = Table::<u8, String>::builder().name("moorings").report_expirations(Duration::MAX);
    let builder = builder.tags_by(|_, port| [format!("port:{port}"), "all".into()]);
    let table = builder.build_shared(&Store::connect(url).await.unwrap()).await.unwrap();
    let moorings = [(1, "dover".into()), (2, "calais".into())];
    assert_eq!(table.get_many(1..=3).await.unwrap(), moorings.into());
    assert_eq!(table.expirations().unwrap().recv().await, Some((3, "dieppe".into())));
    table.invalidate_tag("port:calais").await.unwrap();
    assert_eq!(table.get_many(1..=3).await.unwrap(), [(1, "dover".into())].into());
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Berth {
    metres: u8,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    ship: Option<String>,
}

/// A loaded value with a skipped field, under a long key.
async fn assert_format_4_opens(url: &str) {
    let (berths, key) = (table::<String, Berth>(url, "berths").await, "k".repeat(1_025));
    assert_eq!(berths.get(&key).await.unwrap(), Some(Berth { metres: 90, ship: None }));
    assert_eq!(berths.keys().try_collect::<Vec<_>>().await.unwrap(), [key]);
}

/// Each line has a key, its record and its deadline.
fn redis_with(fixture: &str) -> Process {
    let server = redis::server(&[]);
    let mut connection = redis::connection(&server);
    for line in fixture.lines() {
        let [key, record, deadline] = Vec::from_iter(line.split(' '))[..] else { panic!("{line}") };
        let mut set = ::redis::cmd("SET");
        set.arg(hex::decode(key).unwrap()).arg(hex::decode(record).unwrap());
        set.arg((deadline != "-1").then_some(("PXAT", deadline))).exec(&mut connection).unwrap();
    }
    server
}

#[tokio::test(flavor = "multi_thread")]
async fn every_format_opens_on_redis() {
    let fixtures = [
        include_str!("../fixtures/format-1.redis"),
        include_str!("../fixtures/format-2.redis"),
        include_str!("../fixtures/format-4.redis"),
    ];
    let server = redis_with(&fixtures.concat());
    assert_format_1_opens(&redis::url(&server)).await;
    assert_format_2_opens(&redis::url(&server)).await;

    // Each line is a command, with its arguments in hex.
    for line in include_str!("../fixtures/format-3.redis").lines() {
        let (verb, arguments) = line.split_once(' ').unwrap();
        let arguments = Vec::from_iter(arguments.split(' ').map(|it| hex::decode(it).unwrap()));
        ::redis::cmd(verb).arg(arguments).exec(&mut redis::connection(&server)).unwrap();
    }
    assert_format_3_opens(&redis::url(&server)).await;
    assert_format_4_opens(&redis::url(&server)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_format_opens_on_postgres() {
    let fixtures = [
        include_str!("../fixtures/format-1.sql"),
        include_str!("../fixtures/format-2.sql"),
        include_str!("../fixtures/format-3.sql"),
        include_str!("../fixtures/format-4.sql"),
    ];
    let server = postgres::server(&[], &[]);
    postgres::client(&server).await.batch_execute(&fixtures.concat()).await.unwrap();
    assert_format_1_opens(&postgres::url(&server)).await;
    assert_format_2_opens(&postgres::url(&server)).await;
    assert_format_3_opens(&postgres::url(&server)).await;
    assert_format_4_opens(&postgres::url(&server)).await;
}
