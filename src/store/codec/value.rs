//! Values. Serde lets a type write what it cannot read, so each is read back before it is stored.

use rmp_serde::config::BytesMode;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::envelope::Envelope;
use super::fingerprint::fingerprint;
use super::packing::{Form, is_shallow, pack, too_large, unpack, unserializable};
use super::readable;
use crate::{BoxError, Error, ErrorKind};

/// It counts the two bytes of the format, and not the envelope.
pub(super) const MAX_VALUE_BYTES: usize = 32 << 20;

/// Each is a byte that marks the value as ours, and the format's number.
pub(super) const FORMAT_1: [u8; 2] = [0xEB, 1];
pub(super) const FORMAT_2: [u8; 2] = [0xEB, 2];

/// What a shared table's keys and values must be.
pub(crate) trait Serde: Serialize + DeserializeOwned {}

impl<T: Serialize + DeserializeOwned> Serde for T {}

/// All that goes before a value's MessagePack.
pub(crate) fn value_header(envelope: Envelope<'_>) -> Vec<u8> {
    envelope.around(&FORMAT_2)
}

pub(crate) struct Encoded<V> {
    pub(crate) bytes: Vec<u8>,
    /// What every node will read from them.
    pub(crate) read_back: V,
}

/// The header, and then the value's MessagePack.
pub(super) fn write(value: &impl Serialize, header: &[u8]) -> Result<Vec<u8>, Error> {
    let limit = MAX_VALUE_BYTES + header.len() - FORMAT_2.len();
    let write = |lists_of_bytes| pack(value, Form::Readable(lists_of_bytes), header, limit);
    let bytes = match write(BytesMode::ForceIterables) {
        // The library takes a list for a byte string if its first item is a byte, and then fails
        // on one such as `[Some(1), None]`.
        Err(error) if error.kind() == ErrorKind::Codec => write(BytesMode::Normal),
        written => written,
    };
    bytes?.ok_or_else(|| too_large("value", "32 MiB"))
}

pub(crate) fn encode_value<V: Serde>(
    value: &V,
    envelope: Envelope<'_>,
) -> Result<Encoded<V>, Error> {
    let header = value_header(envelope);
    let mut bytes = write(value, &header)?;

    let read_back: V = readable::read(&bytes[header.len()..]).map_err(unreadable)?;
    let written = fingerprint(value).map_err(unserializable)?;
    let read = fingerprint(&read_back).map_err(unserializable)?;
    if read.empty_somes < written.empty_somes {
        return Err(unreadable("`Some(None)`, or a `Some` of null, would come back as `None`"));
    }
    if read.hash != written.hash && !changes_itself(value, read.hash) {
        return Err(unreadable("it would come back as another value"));
    }
    // Format 4: a reader can then tell these fields from those that the writer did not have.
    if !read.skipped.is_empty() {
        rmp_serde::encode::write(&mut bytes, &read.skipped).map_err(unserializable)?;
    }
    Ok(Encoded { bytes, read_back })
}

/// Whether the type makes the same change to its value in another form too, as it does with
/// `skip_deserializing`. The change is then its own wish, and no loss of the format's.
fn changes_itself<V: Serde>(value: &V, changed: u64) -> bool {
    let bytes = pack(value, Form::Binary, &[], 2 * MAX_VALUE_BYTES).ok().flatten();
    let read = bytes.and_then(|bytes| unpack::<V>(&bytes));
    read.is_some_and(|read| fingerprint(&read).is_ok_and(|print| print.hash == changed))
}

fn unreadable(cause: impl Into<BoxError>) -> Error {
    Error::caused(ErrorKind::Codec, "the value's type cannot read what it writes", cause)
}

/// The two bytes of a stored value's format, and all that follows them.
pub(super) fn unwrap(bytes: &[u8]) -> Option<(&[u8; 2], &[u8])> {
    Envelope::open(bytes).map_or(bytes, |(_, value)| value).split_first_chunk()
}

pub(crate) fn decode_value<V: DeserializeOwned>(bytes: &[u8]) -> Option<V> {
    match unwrap(bytes)? {
        (&FORMAT_1, packed) => unpack(packed),
        (&FORMAT_2, packed) if is_shallow(packed) => readable::read(packed).ok(),
        _ => None,
    }
}
