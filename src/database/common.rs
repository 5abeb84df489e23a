//! What a database's handles and its task share.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::answers::within;
use super::names::{LogNames, Trigger};
use super::watch::Watch;
use crate::Error;
use crate::store::contract::Reply;
use crate::store::{Dialer, SqlConnection};

pub(super) const CONNECT_LIMIT: Duration = Duration::from_secs(4);

/// The last poll that proved the tables right, or failed.
#[derive(Clone)]
pub(super) struct PollOutcome {
    pub(super) began: Instant,
    pub(super) result: Result<(), Error>,
}

pub(super) struct Common {
    pub(super) dialer: Dialer,
    pub(super) names: LogNames,
    /// The one that this node logged in as.
    pub(super) role: String,
    watches: Mutex<Vec<Weak<Watch>>>,
    /// Someone waits for a poll that proves.
    pub(super) is_awaited: AtomicBool,
    pub(super) poll_now: Notify,
    pub(super) trim_now: Notify,
    /// There was no second connection to trim on.
    pub(super) poller_must_trim: AtomicBool,
    /// A trigger that was enabled again, but not for replication.
    pub(super) to_enable: watch::Sender<Option<Arc<Trigger>>>,
}

impl Common {
    pub(super) fn new(dialer: Dialer, names: LogNames, role: String) -> Self {
        Self {
            dialer,
            names,
            role,
            watches: Mutex::default(),
            is_awaited: AtomicBool::new(false),
            poll_now: Notify::new(),
            trim_now: Notify::new(),
            poller_must_trim: AtomicBool::new(false),
            to_enable: watch::Sender::new(None),
        }
    }

    pub(super) async fn connect(&self) -> Reply<SqlConnection> {
        within(CONNECT_LIMIT, self.dialer.open()).await
    }

    /// Those that a `Rows` or a table still holds.
    pub(super) fn watches(&self) -> Vec<Arc<Watch>> {
        self.watches.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn watch(&self, trigger: Trigger) -> Arc<Watch> {
        let mut watches = self.watches.lock();
        watches.retain(|watch| watch.strong_count() > 0);
        let known = watches.iter().filter_map(Weak::upgrade).find(|it| it.trigger.id == trigger.id);
        known.unwrap_or_else(|| {
            let watch = Arc::new(Watch::new(Arc::new(trigger)));
            watches.push(Arc::downgrade(&watch));
            watch
        })
    }
}
