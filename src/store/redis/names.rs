//! The names of Redis keys and members. `docs/stored-format.md` lists them.

use std::collections::HashMap;
use std::sync::LazyLock;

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

/// A key in the entry's slot, which no scan of its table finds.
fn beside(entry: &[u8], rest: &[&[u8]]) -> Vec<u8> {
    let tag = format!("{{{}}}", HASH_TAGS[&Slot::for_key(entry)]);
    [&[split(entry).0, tag.as_bytes()], rest].concat().concat()
}

pub(super) fn reports_key(entry: &[u8]) -> Vec<u8> {
    beside(entry, &[b"/", split(entry).1])
}

pub(super) fn receipt_key(entry: &[u8], stamp: Token) -> Vec<u8> {
    beside(entry, &[format!(":{stamp:x}").as_bytes()])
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
