//! Writes and reads MessagePack, within limits on its size and its depth.

use std::io::{self, Write};

use rmp_serde::config::BytesMode;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::readable::Readable;
use crate::{BoxError, Error, ErrorKind};

const MAX_DEPTH: usize = 128;

pub(super) fn too_large(what: &str, limit: &str) -> Error {
    Error::new(ErrorKind::TooLarge, format!("the encoded {what} is over the limit of {limit}"))
}

pub(super) fn unserializable(cause: impl Into<BoxError>) -> Error {
    Error::caused(ErrorKind::Codec, "cannot serialize", cause)
}

#[derive(Clone, Copy)]
pub(super) enum Form {
    /// Types write what they would write to a binary format. Keys have this form.
    Binary,
    /// Types write what they would write to JSON, which is what serde expects inside `flatten`,
    /// `tag` and `untagged`. Values have this form.
    Readable(BytesMode),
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
pub(super) fn pack(
    data: &impl Serialize,
    form: Form,
    header: &[u8],
    limit: usize,
) -> Result<Option<Vec<u8>>, Error> {
    let mut out = Capped { bytes: Vec::with_capacity(128), limit, is_over: false };
    out.bytes.extend_from_slice(header);
    let mut writer = rmp_serde::Serializer::new(&mut out).with_struct_map();
    let written = match form {
        Form::Binary => data.serialize(&mut writer),
        Form::Readable(bytes) => Readable(data).serialize(&mut writer.with_bytes(bytes)),
    };
    let Capped { bytes, is_over, .. } = out;
    if is_over {
        return Ok(None);
    }
    written.map_err(unserializable)?;
    if !is_shallow(&bytes[header.len()..]) {
        let cause = format!("the data nests more than {MAX_DEPTH} deep");
        return Err(Error::new(ErrorKind::TooLarge, cause));
    }
    Ok(Some(bytes))
}

pub(super) fn unpack<T: DeserializeOwned>(packed: &[u8]) -> Option<T> {
    is_shallow(packed).then(|| rmp_serde::from_slice(packed).ok())?
}

/// Decoding recurses, and the decoder's own limit is enough to overflow a stack.
pub(super) fn is_shallow(packed: &[u8]) -> bool {
    let mut reader = rmp_serde::Deserializer::from_read_ref(packed);
    reader.set_max_depth(MAX_DEPTH + 1);
    packed.len() <= MAX_DEPTH || IgnoredAny::deserialize(&mut reader).is_ok()
}
