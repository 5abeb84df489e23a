//! Values of the types that people have, in the places where serde buffers them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Debug;
use std::net::IpAddr;

use chrono::{DateTime, Utc};
use fastrand::Rng;
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use url::Url;
use uuid::Uuid;

use super::{Envelope, Serde, decode_value, encode_value};
use crate::{Error, ErrorKind};

pub(super) fn encode(value: &impl Serde) -> Result<Vec<u8>, Error> {
    encode_value(value, Envelope::default()).map(|encoded| encoded.bytes)
}

macro_rules! types {
    ($($item:item)+) => {$(#[derive(Debug, PartialEq, Serialize, Deserialize)] $item)+};
}

types! {
    enum Tree {
        Address(IpAddr),
        Id(Uuid),
        Time(DateTime<Utc>),
        Price(Decimal),
        Link(Url),
        Json(Value),
        Wide(u128),
        Float(Option<f64>),
        Bytes(Vec<u8>),
        Raw(ByteBuf),
        Pair(u8, char),
        Named { note: Option<String> },
        Nothing,
        Set(HashSet<u32>),
        Marker(Marker),
        List(Vec<Tree>),
        ByNumber(HashMap<i32, Tree>),
        ByAddress(BTreeMap<IpAddr, Tree>),
        ByPair(BTreeMap<(u8, bool), Tree>),
        Flat(Box<Flat>),
        Tagged(Box<Tagged>),
        Adjacent(Box<Adjacent>),
        Untagged(Box<Untagged>),
    }
    struct Marker;
    struct Flat {
        id: u8,
        #[serde(flatten)]
        inner: Inner,
    }
    struct Inner {
        tree: Tree,
    }
    #[serde(tag = "type")]
    enum Tagged {
        Empty,
        Full { tree: Tree },
    }
    #[serde(tag = "type", content = "body")]
    enum Adjacent {
        Full(Tree),
    }
    /// The last takes, as another value, much that the others fail to read.
    #[serde(untagged)]
    enum Untagged {
        Address(IpAddr),
        Text(String),
        Raw(ByteBuf),
        Inner(Inner),
        Anything(Value),
    }
}

fn address(rng: &mut Rng) -> IpAddr {
    if rng.bool() { rng.u32(..).to_be_bytes().into() } else { rng.u128(..).to_be_bytes().into() }
}

fn leaf(rng: &mut Rng) -> Tree {
    match rng.u8(..18) {
        0 => Tree::Address(address(rng)),
        1 => Tree::Id(Uuid::from_u128(rng.u128(..))),
        2 => Tree::Time(DateTime::from_timestamp_nanos(rng.i64(..))),
        3 => Tree::Price(Decimal::new(rng.i64(..), rng.u32(..20))),
        4 => Tree::Link(format!("https://example.com/{}?é", rng.u16(..)).parse().unwrap()),
        5 => Tree::Json(json!({"n": [rng.i64(..), rng.f64(), null], "s": rng.char(..)})),
        6 => Tree::Wide(rng.u128(..) >> rng.u32(..128)),
        7 => Tree::Float(Some(if rng.bool() { rng.f64() * 1e-7 } else { f64::INFINITY })),
        8 => Tree::Bytes((0..rng.u8(..40)).map(|_| rng.u8(..)).collect()),
        9 => Tree::Set((0..9).map(|_| rng.u32(..)).collect()),
        10 => Tree::Marker(Marker),
        11 => Tree::Untagged(Untagged::Address(address(rng)).into()),
        12 => Tree::Raw(ByteBuf::from([rng.u8(..)])),
        13 => Tree::Untagged(Untagged::Raw(ByteBuf::from([rng.u8(..)])).into()),
        14 => Tree::Pair(rng.u8(..), rng.char(..)),
        15 => Tree::Named { note: rng.bool().then(String::new) },
        16 => Tree::Nothing,
        _ => Tree::Untagged(Untagged::Anything(json!({"other": rng.u8(..)})).into()),
    }
}

fn tree(rng: &mut Rng, depth: u8) -> Tree {
    let Some(below) = depth.checked_sub(1) else { return leaf(rng) };
    let (tree, other) = (tree(rng, below), leaf(rng));
    match rng.u8(..9) {
        0 => Tree::List(vec![tree, other]),
        1 => Tree::ByNumber([(rng.i32(..0), tree), (rng.i32(0..), other)].into()),
        2 => Tree::ByAddress([(address(rng), tree)].into()),
        3 => Tree::ByPair([((rng.u8(..), rng.bool()), tree)].into()),
        4 => Tree::Flat(Flat { id: rng.u8(..), inner: Inner { tree } }.into()),
        5 => Tree::Tagged(Tagged::Full { tree }.into()),
        6 => Tree::Adjacent(Adjacent::Full(tree).into()),
        7 => Tree::Untagged(Untagged::Inner(Inner { tree }).into()),
        _ => Tree::List(vec![Tree::Tagged(Tagged::Empty.into()), tree]),
    }
}

#[test]
fn nothing_is_accepted_and_then_lost_and_what_json_carries_is_accepted() {
    let mut rng = Rng::with_seed(14);
    let mut refused = 0;
    for round in 0..6_000_u32 {
        let value = tree(&mut rng, (round % 5) as u8);
        match encode(&value) {
            Ok(bytes) => {
                assert!(bytes.starts_with(&[0xEB, 3, 0, 0xEB, 2]), "there is one format");
                assert_eq!(decode_value::<Tree>(&bytes).as_ref(), Some(&value));
            }
            Err(error) => {
                let text = serde_json::to_vec(&value).unwrap_or_default();
                let through_json = serde_json::from_slice::<Tree>(&text).ok();
                assert_ne!(through_json.as_ref(), Some(&value), "{error}");
                assert_eq!(error.kind(), ErrorKind::Codec);
                refused += 1;
            }
        }
    }
    assert!((200..1_500).contains(&refused), "{refused}");
}

fn read_back<V: Serde>(value: &V) -> V {
    decode_value(&encode(value).unwrap()).unwrap()
}

#[test]
fn a_list_of_bytes_takes_a_byte_for_each() {
    let bytes = vec![200_u8; 100_000];
    assert_eq!(encode(&bytes).unwrap().len(), 100_010);
    let mixed = vec![Some(200_u8), None];
    assert_eq!((read_back(&bytes), read_back(&mixed)), (bytes, mixed));
}

#[test]
fn a_type_loses_only_what_it_asks_to_lose() {
    types! {
        struct Derived {
            #[serde(skip_deserializing)]
            total: u8,
        }
        struct Unreadable {
            #[serde(skip_serializing)]
            password: String,
        }
    }
    assert_eq!(read_back(&Derived { total: 3 }), Derived { total: 0 });
    assert_eq!(encode(&vec![Some(Some(1)), Some(None)]).unwrap_err().kind(), ErrorKind::Codec);
    assert_eq!(encode(&Some(Value::Null)).unwrap_err().kind(), ErrorKind::Codec);
    assert!(read_back(&f64::NAN).is_nan());
    assert_eq!(read_back(&RawValue::from_string("[1, 2]".into()).unwrap()).get(), "[1, 2]");
    let error = encode(&Unreadable { password: "hunter2".into() }).unwrap_err();
    assert!(error.to_string().contains("missing field `password`"), "{error}");
}

#[test]
fn damaged_format_2_is_a_miss() {
    let inner = Inner { tree: Tree::Address([192, 0, 2, 7].into()) };
    let value = vec![Tree::Flat(Flat { id: 1, inner }.into()), Tree::Raw(ByteBuf::from([1, 2]))];
    let bytes = encode(&value).unwrap();
    assert!((0..bytes.len()).all(|kept| decode_value::<Vec<Tree>>(&bytes[..kept]).is_none()));
    assert!(decode_value::<(Tree,)>(&bytes).is_none());
    assert!(decode_value::<Value>(&[&bytes[..5], &[0x91; 100_000]].concat()).is_none());
}
