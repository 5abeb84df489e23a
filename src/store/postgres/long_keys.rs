//! A key that is too long for an index is stored as its hash. The key itself then follows the
//! value, where readers ignore it, so that `keys` can give it.

use std::borrow::Cow;

use sha2::{Digest, Sha256};

/// An index entry holds about 2,700 bytes, the space included.
const MAX_PLAIN_KEY: usize = 1_024;
/// Starts a hashed key. No encoded key starts with it.
const HASHED_KEY: u8 = 0xFE;
/// Comes between a value and its key. No MessagePack starts with it.
const SEPARATOR: u8 = 0xC1;
/// The key's length follows it in this many bytes.
const LENGTH_BYTES: usize = 3;

pub(super) fn row_key(key: &[u8]) -> Cow<'_, [u8]> {
    if key.len() <= MAX_PLAIN_KEY {
        key.into()
    } else {
        [&[HASHED_KEY][..], &Sha256::digest(key)].concat().into()
    }
}

pub(super) fn is_hashed(row_key: &[u8]) -> bool {
    row_key.starts_with(&[HASHED_KEY])
}

pub(super) fn row_value<'a>(key: &[u8], value: &'a [u8]) -> Cow<'a, [u8]> {
    if key.len() <= MAX_PLAIN_KEY {
        return value.into();
    }
    let length = (key.len() as u32).to_be_bytes();
    [value, &[SEPARATOR], key, &length[length.len() - LENGTH_BYTES..]].concat().into()
}

/// `tail` is a row's value from its separator on. `None` for a value that an earlier release wrote.
pub(super) fn full_key<'a>(hashed: &[u8], tail: &'a [u8]) -> Option<&'a [u8]> {
    let (key, _) = tail.strip_prefix(&[SEPARATOR])?.split_last_chunk::<LENGTH_BYTES>()?;
    (row_key(key) == hashed).then_some(key)
}
