//! The subscribers that hold more than their buffers. The expirer reviews them, so that one that
//! has stopped gives its memory back although no more events come.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use super::Burst;
use super::inbox::{Inbox, Pressure};
use crate::clock::{self, MILLISECOND, NEVER, SECOND, Tick};
use crate::sync::{AtomicU64, Mutex};
use crate::{Key, Value};

const REVIEW_PERIOD: Tick = 250 * MILLISECOND;
/// A review that is this late has no expirer to make it, and a write does.
const ABANDONED_AFTER: Tick = 5 * SECOND;

pub(crate) struct Backlogs<K, V> {
    inboxes: Mutex<Vec<Weak<Inbox<K, V>>>>,
    /// When the next review is. It changes only under the lock.
    due: AtomicU64,
}

/// One flush: what its subscribers are told, and what it has learnt of them.
pub(crate) struct Flush {
    pub(super) burst: Burst,
    pub(super) now: Tick,
    /// A subscriber is short of the processor, so the writer should yield.
    pub(crate) is_crowded: bool,
    /// The expirer must look at `Backlogs::due` again.
    pub(crate) has_new_backlog: bool,
}

impl<K: Key, V: Value> Backlogs<K, V> {
    pub(super) fn new() -> Self {
        Self { inboxes: Mutex::new(Vec::new()), due: AtomicU64::new(NEVER) }
    }

    pub(crate) fn due(&self) -> Tick {
        self.due.load(SeqCst)
    }

    pub(super) fn note(&self, inbox: &Arc<Inbox<K, V>>, pressure: Pressure, flush: &mut Flush) {
        flush.is_crowded |= pressure.is_crowded && flush.burst == Burst::NONE;
        if pressure.has_new_backlog {
            let mut inboxes = self.inboxes.lock();
            inboxes.push(Arc::downgrade(inbox));
            self.due.fetch_min(clock::after(flush.now, REVIEW_PERIOD), SeqCst);
            flush.has_new_backlog = true;
        }
    }

    pub(super) fn review_if_due(&self, now: Tick) {
        let mut inboxes = self.inboxes.lock();
        match now.checked_sub(self.due()) {
            None => {}
            Some(..REVIEW_PERIOD) => self.review(&mut inboxes, now),
            // The runtime was blocked, by a sync `clear` perhaps, and no subscriber could read.
            Some(_) => self.due.store(clock::after(now, REVIEW_PERIOD), SeqCst),
        }
    }

    pub(super) fn review_if_abandoned(&self, now: Tick) {
        if self.due() + ABANDONED_AFTER <= now {
            self.review(&mut self.inboxes.lock(), now);
        }
    }

    fn review(&self, inboxes: &mut Vec<Weak<Inbox<K, V>>>, now: Tick) {
        inboxes.retain(|inbox| inbox.upgrade().is_some_and(|inbox| inbox.review(now)));
        inboxes.shrink_to_fit();
        let next = if inboxes.is_empty() { NEVER } else { clock::after(now, REVIEW_PERIOD) };
        self.due.store(next, SeqCst);
    }
}
