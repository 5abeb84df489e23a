//! Keys and values as a store holds them. `docs/stored-format.md` describes the bytes.

mod envelope;
mod fingerprint;
mod readable;
mod value;
#[cfg(test)]
mod value_tests;

use std::io::{self, Write};

use rmp_serde::config::BytesMode;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::{BoxError, Error, ErrorKind};
pub(super) use envelope::{Digest, Envelope, digest, digests_in};
pub(super) use value::{decode_value, encode_value};

const MAX_KEY_BYTES: usize = 64 << 10;
const MAX_DEPTH: usize = 128;

/// Starts a key that is neither text nor an integer. No UTF-8 text has this byte.
const PACKED_KEY: u8 = 0xFF;
/// Starts a text key that would otherwise read as an integer.
const QUOTE: char = '\'';
/// The most that MessagePack puts before a string.
const STRING_HEADER: usize = 5;

/// What a shared table's keys and values must be.
pub(super) trait Serde: Serialize + DeserializeOwned {}

impl<T: Serialize + DeserializeOwned> Serde for T {}

pub(super) fn encode_key(key: &impl Serialize) -> Result<Vec<u8>, Error> {
    let packed = pack(key, Form::Plain, &[PACKED_KEY], 1 + STRING_HEADER + MAX_KEY_BYTES)?;
    let key = packed.map(|packed| readable(&packed[1..]).map_or(packed, String::into_bytes));
    key.filter(|key| key.len() <= MAX_KEY_BYTES).ok_or_else(|| too_large("key", "64 KiB"))
}

fn readable(mut packed: &[u8]) -> Option<String> {
    if let Ok((text, _)) = rmp::decode::read_str_from_slice(packed) {
        let is_ambiguous = text.starts_with(QUOTE) || text.parse::<i128>().is_ok();
        return Some(if is_ambiguous { format!("{QUOTE}{text}") } else { text.into() });
    }
    rmp::decode::read_int::<i128, _>(&mut packed).ok().map(|integer| integer.to_string())
}

pub(super) fn decode_key<K: DeserializeOwned>(bytes: &[u8]) -> Option<K> {
    if let Some(packed) = bytes.strip_prefix(&[PACKED_KEY]) {
        return unpack(packed);
    }
    let text = str::from_utf8(bytes).ok()?;
    let packed = match (text.parse::<u64>(), text.parse::<i64>()) {
        (Ok(integer), _) => rmp_serde::to_vec(&integer),
        (_, Ok(integer)) => rmp_serde::to_vec(&integer),
        _ => rmp_serde::to_vec(text.strip_prefix(QUOTE).unwrap_or(text)),
    };
    unpack(&packed.ok()?)
}

fn too_large(what: &str, limit: &str) -> Error {
    Error::new(ErrorKind::TooLarge, format!("the encoded {what} is over the limit of {limit}"))
}

fn unserializable(cause: impl Into<BoxError>) -> Error {
    Error::caused(ErrorKind::Codec, "cannot serialize", cause)
}

#[derive(Clone, Copy)]
enum Form {
    /// A list of bytes takes a byte for each. Inside `flatten`, `tag` or `untagged`, serde cannot
    /// read that.
    Compact,
    Plain,
    /// Types write what they would write to JSON. Inside those three, serde expects that.
    Readable,
}

/// Most writes are one byte, and `bytes::buf::Limit` makes those cost more than all the rest.
struct Capped {
    bytes: Vec<u8>,
    limit: usize,
    is_over: bool,
}

impl Write for Capped {
    fn write(&mut self, more: &[u8]) -> io::Result<usize> {
        self.write_all(more).map(|()| more.len())
    }

    #[inline]
    fn write_all(&mut self, more: &[u8]) -> io::Result<()> {
        self.is_over |= self.bytes.len() + more.len() > self.limit;
        if self.is_over {
            Err(io::ErrorKind::StorageFull.into())
        } else {
            self.bytes.write_all(more)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `None` as soon as it passes `limit`. Fields go by name, so that a type may gain some.
fn pack(
    data: &impl Serialize,
    form: Form,
    header: &[u8],
    limit: usize,
) -> Result<Option<Vec<u8>>, Error> {
    let mut out = Capped { bytes: Vec::with_capacity(128), limit, is_over: false };
    out.bytes.extend_from_slice(header);
    let mut writer = rmp_serde::Serializer::new(&mut out).with_struct_map();
    let written = match form {
        Form::Compact => data.serialize(&mut writer.with_bytes(BytesMode::ForceIterables)),
        Form::Plain => data.serialize(&mut writer),
        Form::Readable => readable::Readable(data).serialize(&mut writer),
    };
    let Capped { bytes, is_over, .. } = out;
    if is_over {
        return Ok(None);
    }
    written.map_err(unserializable)?;
    let too_deep =
        || Error::new(ErrorKind::TooLarge, format!("the data nests more than {MAX_DEPTH} deep"));
    is_shallow(&bytes[header.len()..]).then_some(Some(bytes)).ok_or_else(too_deep)
}

fn unpack<T: DeserializeOwned>(packed: &[u8]) -> Option<T> {
    is_shallow(packed).then(|| rmp_serde::from_slice(packed).ok())?
}

/// Decoding recurses, and the decoder's own limit is enough to overflow a stack.
fn is_shallow(packed: &[u8]) -> bool {
    let mut reader = rmp_serde::Deserializer::from_read_ref(packed);
    reader.set_max_depth(MAX_DEPTH + 1);
    packed.len() <= MAX_DEPTH || IgnoredAny::deserialize(&mut reader).is_ok()
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, HashMap};

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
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
        let valid =
            encode_value(&Value::from([(1, ("tide".into(), vec![None, Some(9)]))])).unwrap();
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..30_000 {
            let mut bytes = valid.clone();
            bytes.resize_with(rng.usize(1..40), || rng.u8(..));
            for _ in 0..rng.usize(..3) {
                let at = rng.usize(..bytes.len());
                bytes[at] = rng.u8(..);
            }
            if let Some(value) = decode_value::<Value>(&bytes) {
                assert_eq!(decode_value(&encode_value(&value).unwrap()), Some(value));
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
            decode_value(&encode_value(&(vec![0; 200], nest(127))).unwrap()),
            Some((vec![0; 200], nest(127)))
        );
        assert_eq!(encode_value(&nest(129)).unwrap_err().kind(), ErrorKind::TooLarge);
        let nested = [&value::PACKED[..], &[0x91; 100_000]].concat();
        assert!(decode_value::<IgnoredAny>(&nested).is_none());
        assert!(decode_value::<Vec<u64>>(&[0xEB, 1, 0xDD, 0xFF, 0xFF, 0xFF, 0xFF]).is_none());
    }
}
