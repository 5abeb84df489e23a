//! Sends linked tables' announcements, in order, until the store has them.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::queue::Caller;
use super::state::Client;
use crate::store::announcement::{self, Announcement};
use crate::store::contract::{Announce, Backend, Space};

/// After a failure.
const PAUSE: Duration = Duration::from_millis(50);

impl<B: Backend> Client<B> {
    pub(super) fn announce(&self, announcement: Announcement) {
        let now = Instant::now();
        let mut announcements = self.announcements.lock();
        let is_alone = announcements.add(announcement, now);
        let must_warn = std::mem::take(&mut announcements.must_warn);
        drop(announcements);
        if is_alone {
            self.has_announcements.notify_one();
        }
        if must_warn {
            tracing::error!("the store is closed; writes to linked tables reach no other node");
        }
    }

    pub(super) async fn send_announcements(&self) {
        let space = Arc::new(Space::default());
        loop {
            self.backend.liveness().up().await;
            let Some(next) = self.announcements.lock().next() else {
                self.has_announcements.notified().await;
                continue;
            };
            let announce = Announce { space: space.clone(), notice: announcement::encode(&next) };
            let sent = Instant::now();
            // An answer on a connection that has been given up may be from an old primary.
            if let [Ok(_)] = self.call(vec![announce.into()], Caller::Store).await[..]
                && !self.has_recycled_since(sent)
            {
                self.announcements.lock().note_delivery();
                self.has_announced.notify_waiters();
            } else {
                sleep(PAUSE).await;
            }
        }
    }

    /// For when the feed is lost, so that a `flush` or a close waits for them, and again when it
    /// is back. The recent announcements may have gone to a server that other nodes had left.
    pub(super) fn announce_again(&self) {
        self.announcements.lock().repeat_recent_deliveries();
        self.has_announcements.notify_one();
    }
}
