//! Linked tables' announcements: those that wait, those on their way, and those just delivered.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::backlog::{LinkBacklog, bytes_of};
use crate::store::announcement::Announcement;

/// The weight that one table may have waiting.
const MOST_WAITING: usize = 100_000;
/// The weight of one table's recent announcements that are remembered one by one.
const MOST_RECENT: usize = 10_000;
/// A server that has been replaced may take notices for this long before the node finds out.
const RECENT: Duration = Duration::from_secs(5);
/// A table whose announcements have waited longer, and do not fit the next notice, is invalidated
/// whole. So a slow store makes other nodes miss, and does not leave them with old entries.
const PATIENCE: Duration = Duration::from_secs(1);

/// A notice ends with the announcement that reaches either.
const ANNOUNCEMENTS_PER_NOTICE: usize = 1_024;
const BYTES_PER_NOTICE: usize = 64 << 10;

pub(super) struct Announcements {
    waiting: LinkBacklog,
    /// Those of the one notice that is on its way, and the first of their places.
    sending: Option<(u64, Arc<[Announcement]>)>,
    /// Those that the store took lately. They are sent again if it may have been the wrong server.
    recent: LinkBacklog,
    /// The store's tasks have ended, and no warning has said so yet.
    pub(super) must_warn: bool,
}

impl Default for Announcements {
    fn default() -> Self {
        Self {
            waiting: LinkBacklog::of_up_to(MOST_WAITING),
            sending: None,
            recent: LinkBacklog::of_up_to(MOST_RECENT),
            must_warn: false,
        }
    }
}

impl Announcements {
    /// The place of the latest, for `has_delivered`.
    pub(super) fn last_place(&self) -> u64 {
        self.waiting.last_place()
    }

    /// Whether the store has every announcement up to that place.
    pub(super) fn has_delivered(&self, place: u64) -> bool {
        let sending = self.sending.as_ref().map(|(first, _)| *first);
        sending.or(self.waiting.first().map(|(first, _)| first)).is_none_or(|first| first > place)
    }

    /// The names of the tables with one that is not delivered.
    pub(super) fn tables(&self) -> BTreeSet<Arc<str>> {
        let sending = self.sending.iter().flat_map(|(_, all)| all.iter());
        let tables = sending.flat_map(|it| it.tables.iter()).chain(self.waiting.tables());
        tables.map(|table| table.name.clone()).collect()
    }

    /// Says whether it is the only one that waits.
    pub(super) fn add(&mut self, announcement: Announcement, now: Instant) -> bool {
        let is_alone = self.waiting.first().is_none();
        self.waiting.add(announcement, now);
        is_alone
    }

    /// For the next notice. They are the same as last time, unless those were delivered.
    pub(super) fn next(&mut self) -> Option<Arc<[Announcement]>> {
        if self.sending.is_none() {
            let (first, _) = self.waiting.first()?;
            let (mut taken, mut bytes) = (Vec::new(), 0);
            while taken.len() < ANNOUNCEMENTS_PER_NOTICE
                && bytes < BYTES_PER_NOTICE
                && let Some(announcement) = self.waiting.pop()
            {
                bytes += bytes_of(&announcement.scope);
                taken.push(announcement);
            }
            self.waiting.widen_late(PATIENCE, Instant::now());
            self.sending = Some((first, taken.into()));
        }
        self.sending.as_ref().map(|(_, all)| all.clone())
    }

    pub(super) fn note_delivery(&mut self) {
        let now = Instant::now();
        for announcement in self.sending.take().iter().flat_map(|(_, all)| all.iter()) {
            self.recent.add(announcement.clone(), now);
        }
    }

    pub(super) fn forget_older_deliveries(&mut self) {
        while self.recent.first().is_some_and(|(_, sent)| sent.elapsed() > RECENT) {
            self.recent.pop();
        }
    }

    pub(super) fn repeat_recent_deliveries(&mut self) {
        let now = Instant::now();
        while let Some(announcement) = self.recent.pop() {
            self.waiting.add(announcement, now);
        }
    }
}
