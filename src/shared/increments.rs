//! The increments that wait while their key's last ones are on their way.

use std::collections::HashMap;

use tokio::sync::oneshot;

use crate::store::contract::EncodedKey;
use crate::sync::Mutex;
use crate::{Entry, Error, Expiry};

pub(super) struct WaitingIncrement {
    pub(super) by: i64,
    pub(super) if_new: Expiry,
    pub(super) reply: oneshot::Sender<Result<Entry<i64>, Error>>,
}

/// A key is here for as long as it has a task that sends its increments.
#[derive(Default)]
pub(super) struct Increments(Mutex<HashMap<EncodedKey, Vec<WaitingIncrement>>>);

impl Increments {
    /// Says whether the key needs a task.
    pub(super) fn push(&self, key: &EncodedKey, increment: WaitingIncrement) -> bool {
        let mut all = self.0.lock();
        let is_first = !all.contains_key(key);
        all.entry(key.clone()).or_default().push(increment);
        is_first
    }

    /// Those whose callers still wait. With none, the key has no task any more.
    pub(super) fn take(&self, key: &EncodedKey) -> Option<Vec<WaitingIncrement>> {
        let mut all = self.0.lock();
        let mut batch = std::mem::take(all.get_mut(key)?);
        batch.retain(|increment| !increment.reply.is_closed());
        if batch.is_empty() {
            all.remove(key);
            return None;
        }
        Some(batch)
    }

    /// The key's task has been dropped.
    pub(super) fn fail(&self, key: &EncodedKey) {
        self.0.lock().remove(key);
    }
}
