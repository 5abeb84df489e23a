//! What is known of the server's state, from all connections.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::Error;

#[derive(Default)]
pub(crate) struct Liveness {
    /// Why the server counts as down.
    pub(crate) outage: watch::Sender<Option<Error>>,
    last_heard: Mutex<Option<Instant>>,
    /// A connection for calls goes to a server that is no primary.
    pub(crate) has_strayed: AtomicBool,
    /// Has the feed prove itself now, and so show whether the server answers.
    pub(crate) probe: Notify,
    /// Someone waits for `caught_up` to move.
    pub(crate) is_awaited: AtomicBool,
    /// Every notice from before this moment has been delivered.
    caught_up: watch::Sender<Option<Instant>>,
}

impl Liveness {
    /// The server has just answered.
    pub(crate) fn heard(&self) {
        *self.last_heard.lock() = Some(Instant::now());
    }

    pub(crate) fn heard_since(&self, moment: Instant) -> bool {
        *self.last_heard.lock() >= Some(moment)
    }

    /// The feed then counts as lost, which drops what was read there and renews the connections.
    pub(crate) fn strayed(&self) {
        self.has_strayed.store(true, SeqCst);
        self.probe.notify_one();
    }

    /// The feed has delivered every notice from before `moment`.
    pub(crate) fn caught_up_to(&self, moment: Instant) {
        self.caught_up.send_replace(Some(moment));
    }

    /// Waits until the feed has delivered every notice from before now.
    pub(crate) async fn catch_up(&self) {
        let began = Some(Instant::now());
        self.is_awaited.store(true, SeqCst);
        self.probe.notify_one();
        _ = self.caught_up.subscribe().wait_for(|moment| *moment >= began).await;
    }

    /// Waits out any outage.
    pub(crate) async fn up(&self) {
        _ = self.outage.subscribe().wait_for(Option::is_none).await;
    }
}
