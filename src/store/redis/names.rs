//! The names of Redis keys and members. `docs/contributing/stored-format.md` lists them.

use std::collections::HashMap;
use std::sync::LazyLock;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use redis::cluster_routing::Slot;

use crate::store::contract::{Digest, EntryId, Token};

/// A table's times are in this many sets, which a cluster spreads over its shards.
pub(super) const SEGMENTS: u64 = 8;

/// For each slot, the least number that hashes to it.
static HASH_TAGS: LazyLock<HashMap<Slot, u32>> = LazyLock::new(|| {
    let mut tags = HashMap::new();
    let mut number = 0_u32;
    while tags.len() < 16_384 {
        tags.entry(Slot::for_key(number.to_string())).or_insert(number);
        number += 1;
    }
    tags
});

pub(super) fn entry_key(entry: &EntryId) -> Vec<u8> {
    [entry.space.path.as_bytes(), b"/", &entry.key].concat()
}

/// The path and the encoded key. A path has no slash.
pub(super) fn split(entry: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = entry.splitn(2, |byte| *byte == b'/');
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}

/// How the keys in an entry's slot are named.
#[derive(Clone, Copy)]
pub(super) enum Naming {
    Usual,
    /// For an entry whose usual names the server puts in other slots. Redis Enterprise's standard
    /// policy does that to some keys with a `}`, since it ends a hash tag at the last one.
    Greedy,
}

/// A key in the entry's slot, which no scan of its table finds.
fn beside(entry: &[u8], kind: &str, usual_end: &[u8], naming: Naming) -> Vec<u8> {
    let path = split(entry).0;
    let tag = format!("{{{}}}", HASH_TAGS[&Slot::for_key(entry)]);
    let Naming::Greedy = naming else { return [path, tag.as_bytes(), usual_end].concat() };
    let prefix = &path[..path.iter().rposition(|byte| *byte == b':').unwrap_or(0)];
    let start = [prefix, b":/", kind.as_bytes(), b"/"].concat();
    let has_own_tag = entry.iter().skip_while(|byte| **byte != b'{').any(|byte| *byte == b'}');
    if has_own_tag {
        return [&start, entry].concat();
    }
    [start, tag.into(), percent_encode(entry, NON_ALPHANUMERIC).to_string().into()].concat()
}

pub(super) fn reports_key(entry: &[u8], naming: Naming) -> Vec<u8> {
    beside(entry, "reports", &[b"/", split(entry).1].concat(), naming)
}

pub(super) fn receipt_key(entry: &[u8], stamp: Token, naming: Naming) -> Vec<u8> {
    beside(entry, &format!("receipt/{stamp:x}"), format!(":{stamp:x}").as_bytes(), naming)
}

pub(super) fn log_key(prefix: &str) -> Vec<u8> {
    format!("{prefix}:/tags").into()
}

pub(super) fn tag_key(prefix: &str, digest: &Digest) -> Vec<u8> {
    format!("{prefix}:/tag/{:032x}", u128::from_be_bytes(*digest)).into()
}

pub(super) fn segment_key(prefix: &str, path: &[u8], segment: u64) -> Vec<u8> {
    [format!("{prefix}:/due/{segment}/").as_bytes(), path].concat()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IndexKind {
    Tag,
    Segment,
}

/// `None` for a key that is no index of this prefix.
pub(super) fn index_kind(prefix: &str, key: &[u8]) -> Option<IndexKind> {
    match key.strip_prefix(prefix.as_bytes())?.get(..6)? {
        b":/tag/" => Some(IndexKind::Tag),
        b":/due/" => Some(IndexKind::Segment),
        _ => None,
    }
}

/// The segment that has a value's time. One load gives many keys the same stamp.
pub(super) fn segment_key_of(prefix: &str, entry: &[u8], stamp: Token) -> Vec<u8> {
    let (path, key) = split(entry);
    let sum = key.iter().fold(stamp as u64 / 2, |sum, byte| sum + u64::from(*byte));
    segment_key(prefix, path, sum % SEGMENTS)
}

/// What stands for a stored value in a set.
pub(super) fn member(entry: &[u8], stamp: Token) -> Vec<u8> {
    [&stamp.to_be_bytes(), entry].concat()
}

pub(super) fn parse_member(member: &[u8]) -> Option<(&[u8], Token)> {
    member.split_first_chunk().map(|(stamp, entry)| (entry, Token::from_be_bytes(*stamp)))
}
