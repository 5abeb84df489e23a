//! Format 2: MessagePack that shows a type what `serde_json` would show it.
//!
//! That crate itself must stay out of the library: its `PartialEq` impls break type inference in
//! every program that links it, such as `total == parts.iter().sum()`.

mod reader;
mod writer;

pub(super) use reader::read;
pub(super) use writer::Readable;
