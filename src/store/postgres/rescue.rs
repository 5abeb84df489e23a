//! Ends the sessions of nodes that were cut off in the middle of a write.
//!
//! Such a session keeps its locks, and every write of the fleet waits for one of them. Between two
//! statements, the server ends it by `idle_in_transaction_session_timeout`. It has no timer for a
//! client that stops within a statement, so the nodes that it blocks must step in.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::time::sleep;

use super::state::Postgres;

const RESCUE_PAUSE: Duration = Duration::from_millis(500);

/// It takes only a session that holds locks for a statement with our `signature`, and
/// that has been waiting for its client since that node gave the statement up. Other roles'
/// sessions do not show.
const END_STRANDED: &str = r"
    SELECT count(pg_terminate_backend(pid)) > 0 FROM pg_stat_activity
    WHERE datname = current_database() AND backend_xid IS NOT NULL
      AND wait_event IN ('ClientRead', 'ClientWrite')
      AND state_change < clock_timestamp() - INTERVAL '1 millisecond' *
          (substring(query FROM '^/\* ebbcache waits (\d{1,9}) ms \*/')::INT8 + 500)";

impl Postgres {
    /// A write that is blocked fails and is repeated, so this looks for as long as the block lasts.
    pub(super) async fn rescue_when_blocked(&self) {
        loop {
            self.may_be_blocked.notified().await;
            sleep(RESCUE_PAUSE).await;
            if self.is_cockroach.load(SeqCst) {
                return;
            }
            match self.chore(END_STRANDED, &[]).await {
                Ok(false) => {}
                Ok(true) => tracing::warn!("ended the write of a node that was cut off"),
                Err(fault) => tracing::debug!(cause = %fault.error, "cannot look for cut writes"),
            }
        }
    }
}
