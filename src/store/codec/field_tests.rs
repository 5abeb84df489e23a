//! Values that one version of a type writes, and another reads or changes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::value_tests::encode;
use super::{
    Envelope, Serde, decode_key, decode_reported_key, decode_value, encode_key, encode_value,
    keep_unknown_fields, lacks_fields,
};
use crate::{Error, ErrorKind};

macro_rules! types {
    ($($item:item)+) => {$(#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)] $item)+};
}

types! {
    struct Old {
        id: u8,
    }
    struct New {
        id: u8,
        note: Option<u8>,
    }
    struct Sparse {
        id: u8,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        note: Option<u8>,
    }
    struct Renamed {
        #[serde(alias = "id")]
        number: u8,
    }
    struct Flat<T> {
        #[serde(flatten)]
        inner: T,
    }
    #[serde(tag = "kind")]
    enum Tagged<T> {
        Only { inner: T },
    }
}

fn new(id: u8) -> New {
    New { id, note: Some(id * 10) }
}

fn lacks<Reader: Serde>(written: impl Serde) -> bool {
    let bytes = encode(&written).unwrap();
    lacks_fields(&bytes, &decode_value::<Reader>(&bytes).unwrap())
}

/// What the writer reads after the changer's version has changed its value.
fn changed<Writer: Serde, Changer: Serde + Clone>(
    written: Writer,
    change: impl FnOnce(&mut Changer),
) -> Result<Writer, Error> {
    let stored = encode(&written)?;
    let old: Changer = decode_value(&stored).unwrap();
    let mut made = old.clone();
    change(&mut made);
    let merged = keep_unknown_fields(&stored, &old, encode_value(&made, Envelope::default())?)?;
    Ok(decode_value(&merged.bytes).unwrap())
}

#[test]
fn a_missing_field_shows_at_any_depth() {
    let old = Old { id: 1 };
    assert!(lacks::<New>(old.clone()) && lacks::<Sparse>(old.clone()));
    assert!(lacks::<Vec<Option<New>>>(vec![None, Some(old.clone())]));
    assert!(lacks::<HashMap<u8, New>>(HashMap::from([(1, old.clone())])));
    assert!(lacks::<Flat<New>>(Flat { inner: old.clone() }));
    assert!(lacks::<Tagged<New>>(Tagged::Only { inner: old }));
    assert!(lacks::<Vec<New>>((new(1), Old { id: 2 })));
}

#[test]
fn a_field_that_was_written_or_skipped_is_not_missing() {
    let sparse = |id| Sparse { id, note: (id % 2 == 0).then_some(id) };
    assert!(!lacks::<Old>(new(1)) && !lacks::<Sparse>(New { id: 1, note: None }));
    assert!(!lacks::<Sparse>(sparse(1)) && !lacks::<Old>(sparse(1)));
    assert!(!lacks::<HashSet<Sparse>>(HashSet::<_>::from_iter((0..50).map(sparse))));
    assert!(!lacks::<HashMap<u8, Old>>(HashMap::<_, _>::from_iter(
        (0..20).map(|id| (id, new(id)))
    )));
}

#[test]
fn unknown_fields_stay_with_their_items() {
    let list = || vec![new(1), new(2), new(3)];
    let edit = |change: fn(&mut Vec<Old>)| changed(list(), change);
    let added = New { id: 4, note: None };
    assert_eq!(edit(|it| it.reverse()).unwrap(), [new(3), new(2), new(1)]);
    assert_eq!(edit(|it| _ = it.remove(0)).unwrap(), [new(2), new(3)]);
    assert_eq!(edit(|it| it.insert(0, Old { id: 4 })).unwrap(), [added, new(1), new(2), new(3)]);
    assert_eq!(edit(|it| it[1].id = 9).unwrap(), [new(1), New { id: 9, ..new(2) }, new(3)]);
    let moved_and_changed = edit(|it| {
        it[0].id = 9;
        it.rotate_left(1);
    });
    assert_eq!(moved_and_changed.unwrap_err().kind(), ErrorKind::Codec);

    let set = changed(HashSet::<_>::from_iter((0..20).map(new)), |it: &mut HashSet<Old>| {
        it.remove(&Old { id: 0 });
    });
    assert_eq!(set.unwrap(), (1..20).map(new).collect());
    let map = changed(BTreeMap::from([(1, new(1)), (2, new(2))]), |it: &mut BTreeMap<u8, Old>| {
        it.remove(&1);
    });
    assert_eq!(map.unwrap(), [(2, new(2))].into());
}

#[test]
fn a_field_that_the_changer_reads_is_its_own_to_change() {
    let cleared = changed(new(1), |it: &mut Sparse| it.note = None);
    assert_eq!(cleared.unwrap(), New { id: 1, note: None });

    types! {
        struct Both {
            #[serde(alias = "number")]
            id: u8,
            note: Option<u8>,
        }
    }
    let renamed = changed(Both { id: 1, note: Some(10) }, |it: &mut Renamed| it.number = 2);
    assert_eq!(renamed.unwrap(), Both { id: 2, note: Some(10) });
}

#[test]
fn a_variant_that_was_read_as_other_stays() {
    types! {
        enum OldPlan {
            #[serde(other)]
            Unknown,
        }
        enum NewPlan {
            Team,
        }
    }
    let kept = changed((NewPlan::Team, 1), |it: &mut (OldPlan, u8)| it.1 = 2);
    assert_eq!(kept.unwrap(), (NewPlan::Team, 2));
}

#[test]
fn a_key_of_another_version_is_not_taken_for_one_of_this() {
    let (old, new) = (encode_key(&Old { id: 1 }).unwrap(), encode_key(&new(1)).unwrap());
    assert_eq!((decode_key::<Old>(&new), decode_key::<New>(&old)), (None, None));
    assert_eq!(decode_reported_key::<Old>(&new), None);
    assert_eq!(decode_reported_key(&old), Some(New { id: 1, note: None }));
}

#[test]
fn one_version_changes_its_own_values_whatever_their_order_or_format() {
    let squares = (0..8_u8).flat_map(|x| (0..8_u8).map(move |y| ((x, y), format!("{x} {y}"))));
    let board = HashMap::<_, _>::from_iter(squares);
    let played = changed(board.clone(), |it: &mut HashMap<(u8, u8), String>| it.clear());
    assert!(played.unwrap().is_empty());
    assert_eq!(changed(board.clone(), |_: &mut HashMap<(u8, u8), String>| {}).unwrap(), board);

    let addresses = |first: u8| Vec::from_iter((first..first + 3).map(|n| IpAddr::from([n; 4])));
    let stored = [vec![0xEB, 1], rmp_serde::to_vec_named(&addresses(1)).unwrap()].concat();
    let made = encode_value(&addresses(2), Envelope::default()).unwrap();
    let merged = keep_unknown_fields(&stored, &addresses(1), made).unwrap();
    assert_eq!(decode_value(&merged.bytes), Some(addresses(2)));
}
