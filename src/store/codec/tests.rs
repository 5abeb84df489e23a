//! Keys, and bytes that no node wrote.

use std::collections::{BTreeMap, HashMap};

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::value_tests::encode;
use super::{decode_key, decode_value, encode_key};
use crate::ErrorKind;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
enum AnyKey {
    Signed(i64),
    Unsigned(u64),
    Text(String),
    List(Vec<u8>),
}

#[test]
fn distinct_keys_stay_distinct_and_come_back() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut seen = HashMap::new();
    for _ in 0..20_000 {
        let text = (0..rng.usize(..4))
            .map(|_| rng.choice("01-+'\0ÿ".chars().collect::<Vec<_>>()).unwrap());
        let text: String = text.collect();
        let key = match rng.u8(..4) {
            0 => AnyKey::Signed(rng.i64(-11..=11)),
            1 => AnyKey::Unsigned(rng.u64(1 << 63..)),
            2 => AnyKey::Text(text),
            _ => AnyKey::List(text.into_bytes()),
        };
        let bytes = encode_key(&key).unwrap();
        assert_eq!(decode_key(&bytes).as_ref(), Some(&key));
        assert!(seen.insert(bytes.clone(), key).is_none_or(|old| old == seen[&bytes]));
    }
}

#[test]
fn arbitrary_bytes_decode_to_something_that_encodes_or_to_nothing() {
    type Value = BTreeMap<i8, (String, Vec<Option<u64>>)>;
    let valid = encode(&Value::from([(1, ("tide".into(), vec![None, Some(9)]))])).unwrap();
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..30_000 {
        let mut bytes = valid.clone();
        bytes.resize_with(rng.usize(1..40), || rng.u8(..));
        for _ in 0..rng.usize(..3) {
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
        }
        if let Some(value) = decode_value::<Value>(&bytes) {
            assert_eq!(decode_value(&encode(&value).unwrap()), Some(value));
        }
        if let Some(key) = decode_key::<AnyKey>(&bytes[1..]) {
            assert_eq!(decode_key(&encode_key(&key).unwrap()), Some(key));
        }
    }
}

#[test]
fn endless_nesting_and_false_lengths_are_refused() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Nest(Vec<Nest>);
    let nest = |depth| (1..depth).fold(Nest(Vec::new()), |inner, _| Nest(vec![inner]));
    assert_eq!(
        decode_value(&encode(&(vec![0; 200], nest(127))).unwrap()),
        Some((vec![0; 200], nest(127)))
    );
    assert_eq!(encode(&nest(129)).unwrap_err().kind(), ErrorKind::TooLarge);
    let nested = [&[0xEB, 1][..], &[0x91; 100_000]].concat();
    assert!(decode_value::<IgnoredAny>(&nested).is_none());
    assert!(decode_value::<Vec<u64>>(&[0xEB, 1, 0xDD, 0xFF, 0xFF, 0xFF, 0xFF]).is_none());
}
