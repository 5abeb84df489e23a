//! This node's writes that are on their way to the store.

use std::collections::HashMap;

use super::store::Token;
use crate::sync::Mutex;

/// A write may keep its value as a copy only if nothing else happened to its key meanwhile, since
/// it cannot know which came last in the store. So each encoded key has room for one write.
#[derive(Default)]
pub(super) struct PendingWrites(Mutex<HashMap<Vec<u8>, Token>>);

impl PendingWrites {
    pub(super) fn begin(&self, key: &[u8], write: Token) {
        self.0.lock().insert(key.into(), write);
    }

    /// Gives the write that was pending, which may now keep no copy.
    pub(super) fn end(&self, key: &[u8]) -> Option<Token> {
        let mut writes = self.0.lock();
        if writes.len() < writes.capacity() / 8 {
            writes.shrink_to(64);
        }
        writes.remove(key)
    }

    pub(super) fn end_all(&self) {
        self.0.lock().clear();
    }
}
