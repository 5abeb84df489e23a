//! Reads the header that `record.lua` writes before each value.

use std::time::Duration;

use crate::store::contract::{Stored, Token};

const MAGIC: &[u8] = b"e1";
pub(super) const HEADER_BYTES: usize = 50;

/// The value in a record, at `now` on the server's clock. `None` if it has none, or is not
/// ours. It has `left` until its fixed deadline, or until Redis drops its key if that is sooner.
pub(super) fn parse(record: Vec<u8>, now: u64, key_left: Option<Duration>) -> Option<Stored> {
    parse_any(record, now, key_left).filter(|stored| stored.fixed != Some(Duration::ZERO))
}

/// It also gives a value that is past its fixed deadline.
pub(super) fn parse_any(
    mut record: Vec<u8>,
    now: u64,
    key_left: Option<Duration>,
) -> Option<Stored> {
    let (fields, _) = record.get(..HEADER_BYTES)?.strip_prefix(MAGIC)?.as_chunks();
    let [stamp, written, ends, idle] = [0, 1, 2, 3].map(|field| u64::from_be_bytes(fields[field]));
    record.drain(..HEADER_BYTES);
    let fixed = (ends != 0).then(|| Duration::from_millis(ends.saturating_sub(now)));
    (stamp != 0).then(|| Stored {
        bytes: record,
        stamp: stamp as Token,
        age: Duration::from_millis(now.saturating_sub(written)),
        left: fixed.into_iter().chain(key_left).min(),
        fixed,
        idle: (idle != 0).then(|| Duration::from_millis(idle)),
    })
}
