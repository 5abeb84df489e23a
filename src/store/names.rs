//! Escapes prefixes and tables' names, so that no two pairs of them give the same path.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::Error;

const MAX_NAME_BYTES: usize = 255;
/// A slash ends a table's name, and braces would pin a whole table to one Redis Cluster slot.
const ESCAPED_IN_PREFIX: &AsciiSet = &CONTROLS.add(b'%').add(b'/').add(b'{').add(b'}');
const ESCAPED_IN_TABLE: &AsciiSet = &ESCAPED_IN_PREFIX.add(b':');

pub(super) fn escape_prefix(prefix: &str) -> Result<String, Error> {
    escape("a store's prefix", prefix, ESCAPED_IN_PREFIX)
}

pub(super) fn escape_table(name: &str) -> Result<String, Error> {
    if name.is_empty() {
        return Err(Error::config("a shared table needs a name: give its builder `.name(..)`"));
    }
    escape("a shared table's name", name, ESCAPED_IN_TABLE)
}

fn escape(what: &str, name: &str, escaped: &'static AsciiSet) -> Result<String, Error> {
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
        let cause = format!("{what} must be 1 to {MAX_NAME_BYTES} bytes, not {}", name.len());
        return Err(Error::config(cause));
    }
    Ok(utf8_percent_encode(name, escaped).to_string())
}
