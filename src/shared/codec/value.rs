//! Values. Serde lets a type write what it cannot read, so each is read back before it is stored.

use serde::de::DeserializeOwned;

use super::fingerprint::fingerprint;
use super::{Envelope, Form, Serde, is_shallow, pack, readable, too_large, unpack, unserializable};
use crate::{BoxError, Error, ErrorKind};

const MAX_VALUE_BYTES: usize = 32 << 20;

/// A byte that marks the value as ours, and the format's version.
pub(super) const PACKED: [u8; 2] = [0xEB, 1];
const READABLE: [u8; 2] = [0xEB, 2];

/// The bytes, and the fingerprint of what they read back as.
fn round_trip<V: Serde>(value: &V, form: Form) -> Result<(Vec<u8>, u64), Error> {
    let header = if matches!(form, Form::Readable) { READABLE } else { PACKED };
    let bytes = pack(value, form, &header, MAX_VALUE_BYTES)?;
    let bytes = bytes.ok_or_else(|| too_large("value", "32 MiB"))?;
    let read: Result<V, _> = match form {
        Form::Readable => readable::read(&bytes[header.len()..]),
        _ => rmp_serde::from_slice(&bytes[header.len()..]),
    };
    Ok((bytes, fingerprint(&read.map_err(unreadable)?).map_err(unserializable)?))
}

fn unreadable(cause: impl Into<BoxError>) -> Error {
    Error::caused(ErrorKind::Codec, "the value's type cannot read what it writes", cause)
}

/// Format 2 is the last resort, since 0.1.0 cannot read it.
pub(in crate::shared) fn encode_value(value: &impl Serde) -> Result<Vec<u8>, Error> {
    let compact = match round_trip(value, Form::Compact) {
        Err(error) if error.kind() == ErrorKind::TooLarge => return Err(error),
        compact => compact,
    };
    let original = fingerprint(value).map_err(unserializable)?;
    let packed = match compact {
        Ok((bytes, read)) if read == original => return Ok(bytes),
        _ => round_trip(value, Form::Plain),
    };
    match packed {
        Ok((bytes, read)) if read == original => return Ok(bytes),
        _ => {}
    }
    match (packed, round_trip(value, Form::Readable)) {
        (_, Ok((bytes, read))) if read == original => Ok(bytes),
        // The type itself changes the value, as with `skip_deserializing`.
        (Ok((bytes, read)), Ok((_, again))) if read == again => Ok(bytes),
        (_, Err(error)) if error.kind() == ErrorKind::TooLarge => Err(error),
        (Err(error), _) => Err(error),
        (Ok(_), _) => Err(unreadable("it would come back as another value")),
    }
}

pub(in crate::shared) fn decode_value<V: DeserializeOwned>(bytes: &[u8]) -> Option<V> {
    match Envelope::open(bytes).map_or(bytes, |envelope| envelope.value).split_first_chunk()? {
        (&PACKED, packed) => unpack(packed),
        (&READABLE, packed) if is_shallow(packed) => readable::read(packed).ok(),
        _ => None,
    }
}
