//! Waiting until the store has this node's invalidations: for a `flush`, and at a close.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::queue::Caller;
use super::state::Client;
use crate::store::contract::Backend;
use crate::{Error, ErrorKind};

const TIMEOUTS_PER_FLUSH: u32 = 5;
/// How often a closing store looks whether it has sent everything.
const CLOSE_PAUSE: Duration = Duration::from_millis(2);
/// How often a `flush` looks at the repeats, which may be a million.
const REPEATS_PAUSE: Duration = Duration::from_millis(20);

impl<B: Backend> Client<B> {
    pub(super) async fn flush(&self) -> Result<(), Error> {
        if let Some(refusal) = self.refusal(Caller::User).filter(|_| self.is_ending()) {
            return Err(refusal);
        }
        let place = self.announcements.lock().last_place();
        let number = self.with_queue(|queue| queue.next_number());
        let deliver = async {
            loop {
                // Made before the look, so that it hears of a delivery in between.
                let delivery = self.has_announced.notified();
                if self.announcements.lock().has_delivered(place) {
                    break;
                }
                delivery.await;
            }
            while self.with_queue(|queue| queue.has_pending_from_before(number)) {
                sleep(REPEATS_PAUSE).await;
            }
        };
        let delivered = timeout(self.timeout * TIMEOUTS_PER_FLUSH, deliver).await;
        let mut tables = self.with_queue(|queue| queue.undelivered(delivered.is_err()));
        if delivered.is_ok() && tables.is_empty() {
            return Ok(());
        }
        tables.extend(self.announcements.lock().tables());
        let outage = self.refusal(Caller::Store).map(|cause| format!(": {cause}"));
        let cause = format!("invalidations are undelivered for {tables:?}");
        Err(Error::new(ErrorKind::Store, cause + &outage.unwrap_or_default()))
    }

    fn is_ending(&self) -> bool {
        self.closing.is_cancelled() || self.ended.is_cancelled()
    }

    /// It ends once the store is closing, and has sent what it can.
    pub(super) async fn finish_calls(&self) {
        self.closing.cancelled().await;
        let finish = async {
            while !self.announcements.lock().has_delivered(u64::MAX)
                || !self.with_queue(|queue| queue.is_idle())
            {
                sleep(CLOSE_PAUSE).await;
            }
            self.backend.finish().await;
        };
        _ = timeout(self.timeout * TIMEOUTS_PER_FLUSH, finish).await;
        // A store that was dropped has no caller to tell.
        let tables = self.give_up();
        if !tables.is_empty() {
            tracing::error!(
                ?tables,
                "the shared store closed before it could send every invalidation"
            );
        }
    }

    /// For a store that is closing.
    pub(super) async fn closed(&self) -> Result<(), Error> {
        // The store's own runtime may have stalled.
        _ = timeout(self.timeout * (TIMEOUTS_PER_FLUSH + 1), self.ended.cancelled()).await;
        let tables = self.give_up();
        if tables.is_empty() {
            return Ok(());
        }
        let cause = format!("the store closed with invalidations undelivered for {tables:?}");
        Err(Error::new(ErrorKind::Store, cause))
    }

    /// Gives the tables whose invalidations were not all delivered.
    fn give_up(&self) -> BTreeSet<Arc<str>> {
        let mut tables = self.with_queue(|queue| queue.give_up());
        tables.extend(self.announcements.lock().tables());
        tables
    }
}
