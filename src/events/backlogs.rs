//! The subscribers that hold more than their buffers. The expirer reviews them, so that one that
//! has stopped gives its memory back although no more events come.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use super::allowance::Pressure;
use crate::clock::{self, MILLISECOND, NEVER, SECOND, Tick};
use crate::sync::{AtomicU64, Mutex};

const REVIEW_PERIOD: Tick = 250 * MILLISECOND;
/// A review that is this late has no expirer to make it, and a write does.
const ABANDONED_AFTER: Tick = 5 * SECOND;

/// One subscriber's unread events.
pub(super) trait Backlogged: Send + Sync {
    /// Cuts them down to the buffer if it has stopped, and says whether a backlog is left.
    fn review(&self, now: Tick) -> bool;
}

pub(crate) struct Backlogs {
    subscribers: Mutex<Vec<Weak<dyn Backlogged>>>,
    /// When the next review is. It changes only under the lock.
    due: AtomicU64,
}

/// What sending some events has shown of their subscribers.
#[derive(Default)]
pub(super) struct Findings {
    /// A subscriber is short of the processor, so the writer should yield.
    pub(super) is_crowded: bool,
    /// A subscriber has only its buffer, so writers should take short turns.
    pub(super) lacks_slack: bool,
    /// The expirer must look at `Backlogs::due` again.
    pub(super) has_new_backlog: bool,
}

impl Backlogs {
    pub(super) fn new() -> Self {
        Self { subscribers: Mutex::new(Vec::new()), due: AtomicU64::new(NEVER) }
    }

    #[inline]
    pub(crate) fn due(&self) -> Tick {
        self.due.load(SeqCst)
    }

    pub(super) fn note(
        &self,
        subscriber: &Arc<impl Backlogged + 'static>,
        pressure: Pressure,
        now: Tick,
        findings: &mut Findings,
    ) {
        findings.is_crowded |= pressure.is_crowded;
        findings.lacks_slack |= pressure.lacks_slack;
        if pressure.has_new_backlog {
            let mut subscribers = self.subscribers.lock();
            subscribers.push(Arc::downgrade(subscriber) as _);
            self.due.fetch_min(clock::after(now, REVIEW_PERIOD), SeqCst);
            findings.has_new_backlog = true;
        }
    }

    pub(super) fn review_if_due(&self, now: Tick) {
        let mut subscribers = self.subscribers.lock();
        match now.checked_sub(self.due()) {
            None => {}
            Some(..REVIEW_PERIOD) => self.review(&mut subscribers, now),
            // The runtime was blocked, by a sync `clear` perhaps, and no subscriber could read.
            Some(_) => self.due.store(clock::after(now, REVIEW_PERIOD), SeqCst),
        }
    }

    #[inline]
    pub(super) fn are_abandoned(&self, now: Tick) -> bool {
        self.due() + ABANDONED_AFTER <= now
    }

    pub(super) fn review_now(&self, now: Tick) {
        self.review(&mut self.subscribers.lock(), now);
    }

    fn review(&self, subscribers: &mut Vec<Weak<dyn Backlogged>>, now: Tick) {
        subscribers.retain(|one| one.upgrade().is_some_and(|one| one.review(now)));
        subscribers.shrink_to_fit();
        let next = if subscribers.is_empty() { NEVER } else { clock::after(now, REVIEW_PERIOD) };
        self.due.store(next, SeqCst);
    }
}
