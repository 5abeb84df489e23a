//! Keys. Text and integers stay readable to other tools.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fields::Paths;
use super::packing::{Form, pack, too_large, unpack};
use crate::{Error, ErrorKind};

const MAX_KEY_BYTES: usize = 64 << 10;

/// Starts a key that is neither text nor an integer. No UTF-8 text has this byte.
const PACKED_KEY: u8 = 0xFF;
/// Starts a text key that would otherwise read as an integer.
const QUOTE: char = '\'';
/// The most that MessagePack puts before a string.
const STRING_HEADER: usize = 5;

/// Two keys that differ cannot both read back from the same bytes, and so never share an entry.
pub(crate) fn encode_key<K: Eq + Serialize + DeserializeOwned>(key: &K) -> Result<Vec<u8>, Error> {
    let packed = pack_key(key)?;
    if unpack::<K>(&packed[1..]).as_ref() != Some(key) {
        let cause = "the key does not read back as itself, so it could share another's entry; \
                     look for `untagged` variants that are stored alike, or a skipped field";
        return Err(Error::new(ErrorKind::Codec, cause));
    }
    spell(packed)
}

/// `None` unless these are the very bytes that this version of the type gives one of its keys.
pub(crate) fn decode_key<K: Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<K> {
    read(bytes).filter(|key| write(key).is_ok_and(|own| own == bytes))
}

/// It also takes a key from before its type gained a field, which no later node could take if
/// this one did not. A key with a field that this version would drop is another's to take.
pub(crate) fn decode_reported_key<K: Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<K> {
    let key = read(bytes)?;
    let own = write(&key).ok()?;
    let paths = |bytes: &[u8]| Paths::in_packed(bytes.strip_prefix(&[PACKED_KEY]).unwrap_or(&[]));
    let has_more = paths(bytes).zip(paths(&own)).is_some_and(|(it, own)| it.exceeds(&own));
    (!has_more).then_some(key)
}

fn write(key: &impl Serialize) -> Result<Vec<u8>, Error> {
    spell(pack_key(key)?)
}

/// `PACKED_KEY`, and the key's MessagePack.
fn pack_key(key: &impl Serialize) -> Result<Vec<u8>, Error> {
    let packed = pack(key, Form::Binary, &[PACKED_KEY], 1 + STRING_HEADER + MAX_KEY_BYTES)?;
    packed.ok_or_else(|| too_large("key", "64 KiB"))
}

fn spell(packed: Vec<u8>) -> Result<Vec<u8>, Error> {
    let key = as_text(&packed[1..]).map_or(packed, String::into_bytes);
    if key.len() > MAX_KEY_BYTES { Err(too_large("key", "64 KiB")) } else { Ok(key) }
}

fn as_text(mut packed: &[u8]) -> Option<String> {
    if let Ok((text, _)) = rmp::decode::read_str_from_slice(packed) {
        let is_ambiguous = text.starts_with(QUOTE) || text.parse::<i128>().is_ok();
        return Some(if is_ambiguous { format!("{QUOTE}{text}") } else { text.into() });
    }
    rmp::decode::read_int::<i128, _>(&mut packed).ok().map(|integer| integer.to_string())
}

fn read<K: DeserializeOwned>(bytes: &[u8]) -> Option<K> {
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
