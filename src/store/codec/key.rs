//! Keys. Text and integers stay readable to other tools.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::packing::{Form, pack, too_large, unpack};
use crate::Error;

const MAX_KEY_BYTES: usize = 64 << 10;

/// Starts a key that is neither text nor an integer. No UTF-8 text has this byte.
const PACKED_KEY: u8 = 0xFF;
/// Starts a text key that would otherwise read as an integer.
const QUOTE: char = '\'';
/// The most that MessagePack puts before a string.
const STRING_HEADER: usize = 5;

pub(crate) fn encode_key(key: &impl Serialize) -> Result<Vec<u8>, Error> {
    let packed = pack(key, Form::Binary, &[PACKED_KEY], 1 + STRING_HEADER + MAX_KEY_BYTES)?;
    let key = packed.map(|packed| as_text(&packed[1..]).map_or(packed, String::into_bytes));
    key.filter(|key| key.len() <= MAX_KEY_BYTES).ok_or_else(|| too_large("key", "64 KiB"))
}

fn as_text(mut packed: &[u8]) -> Option<String> {
    if let Ok((text, _)) = rmp::decode::read_str_from_slice(packed) {
        let is_ambiguous = text.starts_with(QUOTE) || text.parse::<i128>().is_ok();
        return Some(if is_ambiguous { format!("{QUOTE}{text}") } else { text.into() });
    }
    rmp::decode::read_int::<i128, _>(&mut packed).ok().map(|integer| integer.to_string())
}

pub(crate) fn decode_key<K: DeserializeOwned>(bytes: &[u8]) -> Option<K> {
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
