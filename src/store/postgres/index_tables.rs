//! Whether the tables for tags and reports are there. Only a store that uses them needs them, or
//! rights to them.

use tokio::sync::{Notify, watch};

use crate::store::contract::Reply;

#[derive(Default)]
pub(super) struct IndexTables {
    pub(super) wanted: Notify,
    /// That of the last attempt to find or create them.
    pub(super) outcome: watch::Sender<Option<Reply<()>>>,
}

impl IndexTables {
    pub(super) async fn ready(&self) -> Reply<()> {
        let mut outcome = self.outcome.subscribe();
        loop {
            if let Some(outcome) = outcome.borrow_and_update().clone() {
                return outcome;
            }
            self.wanted.notify_one();
            _ = outcome.changed().await;
        }
    }

    pub(super) fn are_ready(&self) -> bool {
        matches!(*self.outcome.borrow(), Some(Ok(())))
    }
}
