//! How many unread events a subscriber may have.
//!
//! The table never waits for a subscriber. It gives one that keeps reading room past its buffer,
//! for the two things that the subscriber cannot help: a burst of bulk work, and having to wait
//! for the processor. The room lasts until the subscriber has caught up, or has stopped.

use crate::clock::{MILLISECOND, SECOND, Tick};

const DEFAULT_BUFFER: usize = 1_024;
/// About what two cores send while the system runs another thread in the subscriber's place.
const DEFAULT_SLACK: usize = 64 * DEFAULT_BUFFER;
/// A subscriber that has been behind for longer than this is slow, and not just unscheduled.
const SCHEDULING_DELAY: Tick = 100 * MILLISECOND;
/// A subscriber that has left its events unread for this long has stopped.
const LONGEST_PAUSE: Tick = SECOND;

#[derive(Clone, Copy)]
pub(crate) struct Buffer {
    pub(super) events: usize,
    /// The most room that waiting for the processor earns. A buffer that the user chose has none.
    pub(super) slack: usize,
}

impl Buffer {
    pub(crate) fn of(chosen: Option<usize>) -> Self {
        match chosen {
            Some(events) => Self { events: events.max(1), slack: 0 },
            None => Self { events: DEFAULT_BUFFER, slack: DEFAULT_SLACK },
        }
    }
}

/// The most events that a job over the whole table may still send: one for each entry.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Burst(usize);

impl Burst {
    /// For the events of a write to one key.
    pub(crate) const NONE: Self = Self(0);

    pub(crate) fn of_up_to(entries: usize) -> Self {
        Self(entries)
    }
}

pub(super) struct Allowance {
    buffer: Buffer,
    extra: usize,
    /// When it last read or had nothing to read. Until it first reads, when it subscribed.
    last_read: Tick,
    has_read: bool,
    /// When it was last seen to keep up. `None` if it has never waited for an event.
    kept_up_at: Option<Tick>,
}

impl Allowance {
    pub(super) fn new(buffer: Buffer, now: Tick) -> Self {
        Self { buffer, extra: 0, last_read: now, has_read: false, kept_up_at: None }
    }

    pub(super) fn buffer(&self) -> usize {
        self.buffer.events
    }

    pub(super) fn note_read(&mut self, now: Tick) {
        self.last_read = now;
        self.has_read = true;
    }

    /// It was waiting for an event until now.
    pub(super) fn note_woken(&mut self, now: Tick) {
        self.last_read = now;
        self.kept_up_at = Some(now);
    }

    /// Notes that more events are coming, while it has this many `unread`.
    pub(super) fn note_arrival(&mut self, unread: usize, burst: Burst, now: Tick) {
        if unread == 0 && self.has_read {
            self.last_read = now;
        }
        if self.has_stopped(now) {
            return;
        }
        self.extra = self.extra.max(burst.0);
        if unread < self.buffer.events / 2 && self.kept_up_at.is_some() {
            self.kept_up_at = Some(now);
        }
    }

    pub(super) fn end_extra_room(&mut self) {
        self.extra = 0;
    }

    pub(super) fn has_stopped(&self, now: Tick) -> bool {
        self.last_read + LONGEST_PAUSE <= now
    }

    fn awaits_the_processor(&self, now: Tick) -> bool {
        self.kept_up_at.is_some_and(|kept_up_at| now < kept_up_at + SCHEDULING_DELAY)
    }

    /// Whether writers would help it by yielding.
    pub(super) fn is_crowded(&self, unread: usize, now: Tick) -> bool {
        unread > self.buffer.events / 2 && self.awaits_the_processor(now)
    }

    pub(super) fn may_pass_its_buffer(&self, now: Tick) -> bool {
        self.extra > 0 || self.buffer.slack > 0 && self.awaits_the_processor(now)
    }

    /// Whether one more event fits beside those that are `unread`.
    pub(super) fn admits(&mut self, unread: usize, now: Tick) -> bool {
        if unread < self.buffer.events.saturating_add(self.extra) {
            return true;
        }
        let grows = self.extra < self.buffer.slack && self.awaits_the_processor(now);
        self.extra += usize::from(grows);
        grows
    }
}
