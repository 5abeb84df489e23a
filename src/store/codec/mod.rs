//! Keys and values as a store holds them. It writes one format, and reads them all.
//! `docs/stored-format.md` describes the bytes.

mod envelope;
mod fingerprint;
mod key;
mod packing;
mod readable;
#[cfg(test)]
mod tests;
mod value;
#[cfg(test)]
mod value_tests;

pub(crate) use envelope::{Envelope, digest};
pub(crate) use key::{decode_key, encode_key};
pub(crate) use value::{Serde, decode_value, encode_value, value_header};
