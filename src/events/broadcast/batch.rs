//! Events that cross the channel together.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::clock::Tick;
use crate::events::host::discard_all;
use crate::events::{Burst, PackedEvent};
use crate::{Key, Value};

/// A stamp is at least the time, shifted by this. So different keys' events keep roughly in order.
pub(super) const STAMPS_PER_TICK_BITS: u32 = 8;

pub(super) struct Stamped<K, V> {
    /// It is higher than that of every earlier event of its shard, and of its thread.
    pub(super) stamp: u64,
    /// `None` if a `Clone` panicked.
    pub(super) event: Option<PackedEvent<K, V>>,
}

pub(super) struct EventBatch<K, V> {
    pub(super) events: Vec<Stamped<K, V>>,
    pub(super) burst: Burst,
}

impl<K, V> EventBatch<K, V> {
    /// When its first event was written. It may have been staged for long before it was sent.
    pub(super) fn written(&self) -> Tick {
        self.events.first().map_or(0, |first| first.stamp >> STAMPS_PER_TICK_BITS)
    }
}

/// What one subscriber has left of a batch.
pub(super) enum Unread<K, V> {
    /// No other subscriber needs them, so they are moved out and not cloned.
    Own(VecDeque<Stamped<K, V>>),
    Shared {
        batch: Arc<EventBatch<K, V>>,
        next: usize,
    },
}

impl<K: Key, V: Value> Unread<K, V> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Own(events) => events.len(),
            Self::Shared { batch, next } => batch.events.len() - next,
        }
    }

    /// The next event. It is `None` if there is none, or if a `Clone` has panicked.
    #[inline]
    pub(super) fn take(&mut self) -> Option<PackedEvent<K, V>> {
        match self {
            Self::Own(events) => events.pop_front()?.event,
            Self::Shared { batch, next } => {
                let event = &batch.events.get(*next)?.event;
                *next += 1;
                catch_unwind(AssertUnwindSafe(|| event.clone())).ok()?
            }
        }
    }

    /// Passes over this many events. If the batch has become its own, it discards all that it has
    /// passed.
    pub(super) fn skip(&mut self, mut count: usize) {
        if let Self::Shared { batch, next } = self {
            *next += count;
            let Some(batch) = Arc::get_mut(batch) else { return };
            count = *next;
            *self = Self::Own(std::mem::take(&mut batch.events).into());
        }
        if let Self::Own(events) = self
            && count > 0
        {
            discard_all(Vec::from_iter(events.drain(..count)).into_iter());
        }
    }

    /// A plain drop could run the last `Drop` of a value under a lock, or let its panic out.
    pub(super) fn discard(self) {
        let events = match self {
            Self::Own(events) => Some(events),
            Self::Shared { batch, .. } => Arc::into_inner(batch).map(|batch| batch.events.into()),
        };
        if let Some(events) = events.filter(|events| !events.is_empty()) {
            discard_all(events.into_iter());
        }
    }
}
