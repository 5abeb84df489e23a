//! The expirer's `DelayQueue`, with one alarm for each shard that has a deadline.

use std::time::Duration;

use futures::{FutureExt, StreamExt};
use tokio::time::Instant;
use tokio_util::time::{DelayQueue, delay_queue::Key};

use crate::clock::{Clock, NEVER, Tick};

/// A `DelayQueue` panics or runs late on times about two years past its last firing. So no alarm
/// is set further off than this, and no queue is used for longer.
const HORIZON: Duration = Duration::from_secs(24 * 60 * 60);

pub(super) struct Alarms {
    queue: DelayQueue<usize>,
    built: Instant,
    /// A key is forgotten as soon as it fires, since the queue reuses keys.
    set: Vec<Option<(Tick, Key)>>,
}

impl Alarms {
    pub(super) fn new() -> Self {
        Self { queue: DelayQueue::new(), built: Instant::now(), set: Vec::new() }
    }

    /// Makes the alarms match the times at which the shards are due.
    pub(super) fn follow(&mut self, times: impl ExactSizeIterator<Item = Tick>, clock: &Clock) {
        let now = Instant::now();
        if now - self.built > HORIZON {
            *self = Self::new();
        }
        self.set.resize(times.len(), None);
        for (shard, (due, alarm)) in times.zip(&mut self.set).enumerate() {
            if due == alarm.map_or(NEVER, |(armed, _)| armed) {
                continue;
            }
            if let Some((_, key)) = alarm.take() {
                self.queue.remove(&key);
            }
            if let Some(at) = clock.timeline().instant(due) {
                *alarm = Some((due, self.queue.insert_at(shard, at.min(now + HORIZON))));
            }
        }
    }

    /// The next shard to fall due. It waits for ever while no alarm is set.
    pub(super) async fn next(&mut self) -> usize {
        let Some(fired) = self.queue.next().await else { return std::future::pending().await };
        let shard = fired.into_inner();
        self.set[shard] = None;
        shard
    }

    pub(super) fn try_next(&mut self) -> Option<usize> {
        tokio::task::unconstrained(self.next()).now_or_never()
    }
}
