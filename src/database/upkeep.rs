//! The jobs that may take long. Each opens a connection of its own, so that no poll waits for it.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio_postgres::Client;

use super::answers::within;
use super::common::Common;
use super::shape::Flaw;
use super::{log, setup};

/// A bulk update can leave many millions of rows.
const TRIM_LIMIT: Duration = Duration::from_secs(600);
/// After an attempt to enable a trigger has failed.
const ENABLE_PAUSE: Duration = Duration::from_secs(20);

/// What one trim leaves, the next takes.
pub(super) async fn keep_trimming(common: &Common) {
    loop {
        common.trim_now.notified().await;
        match common.connect().await {
            Ok(client) => trim(common, &client, TRIM_LIMIT).await,
            // The log has to stay bounded on a server that is full, too.
            Err(_) => common.poller_must_trim.store(true, SeqCst),
        }
    }
}

pub(super) async fn trim(common: &Common, client: &Client, limit: Duration) {
    if let Err(fault) = within(limit, log::trim(client, &common.names)).await {
        tracing::warn!(cause = %fault.error, "cannot trim the database's log");
    }
}

/// Bulk loaders disable a table's triggers and enable them again, which loses our `ALWAYS`. Whoever
/// did that wants the trigger on. One that is disabled or gone is left as its owner left it.
pub(super) async fn keep_enabling(common: &Common) {
    let mut wanted = common.to_enable.subscribe();
    while wanted.changed().await.is_ok() {
        let Some(trigger) = wanted.borrow_and_update().clone() else { continue };
        let is_to_mend = |flaw: &Flaw| matches!(flaw, Flaw::OffForReplication(_));
        let enable =
            async { setup::mend(common, &*common.connect().await?, &trigger, is_to_mend).await };
        if let Err(fault) = within(setup::SETUP_LIMIT, enable).await {
            // `health` has the cause, and this repeats.
            tracing::debug!(cause = %fault.error, "cannot enable a trigger");
            tokio::time::sleep(ENABLE_PAUSE).await;
        }
    }
}
