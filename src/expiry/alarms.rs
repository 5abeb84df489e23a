//! The expirer's `DelayQueue`, with one alarm for each shard that has a deadline.
//!
//! A `DelayQueue` takes 6 KB, which a small table feels. So there is none while every deadline is
//! far off.

use std::time::Duration;

use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep_until};
use tokio_util::time::{DelayQueue, delay_queue::Key};

use crate::clock::{self, Clock, NEVER, SECOND, Tick};

/// A `DelayQueue` panics or runs late on times about two years past its last firing. So no alarm
/// is set further off than this, and no queue is used for longer.
const HORIZON: Duration = Duration::from_secs(24 * 60 * 60);
/// The queue is made this long before the first deadline, and dropped if that is twice as far off.
const LEAD: Tick = SECOND;

pub(super) enum Alarms {
    /// No shard is due before this, or at all.
    Dormant(Option<Instant>),
    Set(Box<AlarmQueue>),
}

pub(super) struct AlarmQueue {
    queue: DelayQueue<usize>,
    built: Instant,
    /// A key is forgotten as soon as it fires, since the queue reuses keys.
    set: Vec<Option<(Tick, Key)>>,
}

impl Alarms {
    /// Makes the alarms match the times at which the shards are due.
    pub(super) fn follow(
        &mut self,
        times: impl ExactSizeIterator<Item = Tick> + Clone,
        clock: &Clock,
    ) {
        let (now, timeline) = (Instant::now(), clock.timeline());
        let first = times.clone().min().unwrap_or(NEVER);
        if first > clock::after(clock.now(), 2 * LEAD) {
            let wake = timeline.instant(first - LEAD).filter(|_| first != NEVER);
            return *self = Self::Dormant(wake.map(|wake| wake.min(now + HORIZON)));
        }
        if !matches!(self, Self::Set(alarms) if now - alarms.built <= HORIZON) {
            let set = vec![None; times.len()];
            *self = Self::Set(Box::new(AlarmQueue { queue: DelayQueue::new(), built: now, set }));
        }
        let Self::Set(alarms) = self else { return };
        let AlarmQueue { queue, set, .. } = &mut **alarms;
        for (shard, (due, alarm)) in times.zip(set).enumerate() {
            if due == alarm.map_or(NEVER, |(armed, _)| armed) {
                continue;
            }
            if let Some((_, key)) = alarm.take() {
                queue.remove(&key);
            }
            if let Some(at) = timeline.instant(due) {
                *alarm = Some((due, queue.insert_at(shard, at.min(now + HORIZON))));
            }
        }
    }

    /// The next shard to fall due, or `None` when it is time to `follow` again. It waits for ever
    /// while no shard has a deadline.
    pub(super) async fn next(&mut self) -> Option<usize> {
        match self {
            Self::Dormant(None) => {}
            Self::Dormant(Some(wake)) => return sleep_until(*wake).map(|()| None).await,
            Self::Set(alarms) => {
                if let Some(fired) = alarms.queue.next().await {
                    let shard = fired.into_inner();
                    alarms.set[shard] = None;
                    return Some(shard);
                }
            }
        }
        std::future::pending().await
    }

    pub(super) fn try_next(&mut self) -> Option<usize> {
        tokio::task::unconstrained(self.next()).now_or_never()?
    }
}
