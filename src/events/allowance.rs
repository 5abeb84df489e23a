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

/// What the sender of an event learns of a subscriber.
#[derive(Clone, Copy)]
pub(super) struct Pressure {
    /// It is short of the processor, so writers would help it by yielding.
    pub(super) is_crowded: bool,
    /// It would get no room for having to wait for the processor.
    pub(super) lacks_slack: bool,
    /// It has begun to hold more than its buffer.
    pub(super) has_new_backlog: bool,
}

pub(super) struct Allowance {
    buffer: Buffer,
    extra: usize,
    /// When it last read or had nothing to read. Until it first reads, when it subscribed.
    last_read: Tick,
    has_read: bool,
    /// When it was last seen to keep up. `None` if it has never waited for an event.
    kept_up_at: Option<Tick>,
    /// It is among the table's `Backlogs`.
    has_backlog: bool,
}

impl Allowance {
    pub(super) fn new(buffer: Buffer, now: Tick) -> Self {
        Self {
            buffer,
            extra: 0,
            last_read: now,
            has_read: false,
            kept_up_at: None,
            has_backlog: false,
        }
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
        // A subscriber may take delivery of a batch some time after it was sent.
        if unread == 0 && self.has_read {
            self.last_read = self.last_read.max(now);
        }
        if self.has_stopped(now) {
            return;
        }
        self.extra = self.extra.max(burst.0);
        if unread < self.buffer.events / 2 && self.kept_up_at.is_some() {
            self.kept_up_at = self.kept_up_at.max(Some(now));
        }
    }

    pub(super) fn end_extra_room(&mut self) {
        self.extra = 0;
    }

    fn has_stopped(&self, now: Tick) -> bool {
        self.last_read + LONGEST_PAUSE <= now
    }

    fn awaits_the_processor(&self, now: Tick) -> bool {
        self.kept_up_at.is_some_and(|kept_up_at| now < kept_up_at + SCHEDULING_DELAY)
    }

    pub(super) fn pressure(&mut self, unread: usize, now: Tick) -> Pressure {
        let has_new_backlog = !self.has_backlog && unread > self.buffer.events;
        self.has_backlog |= has_new_backlog;
        let keeps_up = self.awaits_the_processor(now);
        Pressure {
            is_crowded: keeps_up && unread > self.buffer.events / 2,
            lacks_slack: !keeps_up || self.buffer.slack == 0,
            has_new_backlog,
        }
    }

    /// How many of the events that are `unread` it keeps in a review, and whether they are still a
    /// backlog. One that has stopped keeps only its buffer.
    pub(super) fn review(&mut self, mut unread: usize, now: Tick) -> (usize, bool) {
        if self.has_stopped(now) {
            self.end_extra_room();
            unread = unread.min(self.buffer.events);
        }
        self.has_backlog = unread > self.buffer.events;
        (unread, self.has_backlog)
    }

    /// How many of the events that are `unread` it may keep.
    pub(super) fn admit(&mut self, unread: usize, now: Tick) -> usize {
        if self.awaits_the_processor(now) {
            let excess = unread.saturating_sub(self.buffer.events);
            self.extra = self.extra.max(excess.min(self.buffer.slack));
        }
        unread.min(self.buffer.events.saturating_add(self.extra))
    }
}
