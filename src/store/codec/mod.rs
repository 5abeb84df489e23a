//! Keys and values as a store holds them. It writes one format, and reads them all.
//! `docs/contributing/stored-format.md` describes the bytes.

mod envelope;
#[cfg(test)]
mod field_tests;
mod fields;
mod fingerprint;
mod key;
mod merge;
mod packing;
mod readable;
mod rebuild;
#[cfg(test)]
mod tests;
mod value;
#[cfg(test)]
mod value_tests;
mod versions;

pub(crate) use envelope::{Envelope, digest};
pub(crate) use key::{decode_key, decode_reported_key, encode_key};
pub(crate) use rebuild::rebuild_key;
pub(crate) use value::{Encoded, Serde, decode_value, encode_value, value_header};
pub(crate) use versions::{keep_unknown_fields, lacks_fields};
