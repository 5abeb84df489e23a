//! A value as the embedded store keeps it.

use std::sync::Arc;

use tokio::time::Instant;

use crate::Entry;
use crate::store::contract::{Stored, Token};

#[derive(Clone)]
pub(super) struct Record {
    pub(super) bytes: Arc<[u8]>,
    pub(super) stamp: Token,
    pub(super) written: Instant,
}

pub(super) fn describe(entry: &Entry<Record>) -> Stored {
    let now = Instant::now();
    Stored {
        bytes: entry.value.bytes.to_vec(),
        stamp: entry.value.stamp,
        age: now - entry.value.written,
        left: entry.expires_at.map(|end| end - now),
        fixed: entry.deadline.map(|end| end - now),
        idle: entry.idle,
    }
}
