//! How calls wait in the queue, and the task that runs those that start together.

use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::runtime::Handle;

use super::call::{Call, CallTurn};
use super::query::{Loaded, Part, ask, deliver, first_step, query_alone};
use super::queue::Queued;
use super::{Job, Purpose, rescue, retry};
use crate::sync::AtomicU64;
use crate::{Error, ErrorKind, Key, Value};

impl<K: Key, V: Value> Call<K, V> {
    fn whole(&self) -> Part<'_, K, V> {
        Part { call: self, positions: &self.positions }
    }

    /// A key that was held back, and that all callers have left, never loads.
    fn gives_up(job: &Job<K, V>, position: usize) -> bool {
        job.purpose == Purpose::Miss && job.claims[position].withdraw()
    }

    async fn run(mut calls: Vec<Self>, turn: Option<CallTurn<K, V>>) {
        for Self { job, positions, .. } in calls.iter_mut().filter(|call| call.is_held_back) {
            positions.retain(|position| !Self::gives_up(job, *position));
        }
        calls.retain(|call| !call.positions.is_empty());
        calls.sort_by_key(|call| call.job.started);
        let parts = SmallVec::<[_; 1]>::from_iter(calls.iter().map(Self::whole));
        // Loads that time out together pass their turns down the queue. Each must then time out
        // too, and not send one more query to a source that has stalled.
        let is_late = |call: &Self| call.job.is_queued && call.job.time_left().is_zero();
        let (late, batch) = parts.split_at(calls.partition_point(is_late));
        if let Some(first) = late.first() {
            deliver(late, Err(Error::timed_out(first.call.job.timeout()))).await;
        }
        let loaded = match batch {
            [] => return,
            [only] if only.positions.len() == 1 => {
                within_timeouts(batch, query_alone(batch)).await.and_then(|loaded| loaded)
            }
            // Boxed, so that the task of a single key stays small.
            _ => match Box::pin(load_many(batch, turn.as_ref())).await {
                Some(loaded) => loaded,
                None => return,
            },
        };
        drop(turn);
        deliver(batch, loaded).await;
    }
}

/// `None` if the batch failed, and its callers have been answered one way or another.
async fn load_many<K: Key, V: Value>(
    batch: &[Part<'_, K, V>],
    turn: Option<&CallTurn<K, V>>,
) -> Option<Loaded<V>> {
    let step = first_step(batch);
    let load = async {
        match ask(batch[0].call, step.keys()).await {
            Ok(values) => Some(Ok(values)),
            Err(error) => {
                retry::isolate(batch, error, turn).await;
                None
            }
        }
    };
    let load = pin!(rescue::with_rescue(batch, turn, load));
    let ended = within_timeouts(batch, step.clone().run(load)).await;
    ended.unwrap_or_else(|error| Some(Err(error)))
}

/// Each call keeps its own timeout, and `work` runs for as long as any has time left. The parts
/// come in the order of their timeouts. The error is for the last of them.
async fn within_timeouts<K: Key, V: Value, T>(
    mut parts: &[Part<'_, K, V>],
    work: impl Future<Output = T>,
) -> Result<T, Error> {
    let mut work = pin!(work);
    loop {
        match parts[0].call.job.limit(work.as_mut()).await {
            Err(error) if error.kind() == ErrorKind::TimedOut && parts.len() > 1 => {
                deliver(&parts[..1], Err(error)).await;
                parts = &parts[1..];
            }
            ended => return ended,
        }
    }
}

impl<K: Key, V: Value> Queued for Box<Call<K, V>> {
    fn places(&self) -> Vec<&AtomicU64> {
        self.whole().claims().map(|claim| &claim.flight.queued_at).collect()
    }

    fn hold_back(&mut self) {
        self.is_held_back = true;
    }

    fn is_deserted(&mut self) -> bool {
        let Call { job, positions, is_held_back, .. } = &mut **self;
        while *is_held_back && positions.pop_if(|at| Call::gives_up(job, *at)).is_some() {}
        positions.is_empty()
    }

    fn is_awaited(&self) -> bool {
        self.job.purpose == Purpose::Miss
            || self.whole().claims().any(|claim| claim.flight.waiters.load(SeqCst) > 0)
    }

    fn runtime(&self) -> &Handle {
        &self.job.runtime
    }

    fn time_left(&self) -> Duration {
        self.job.time_left()
    }

    fn start(self, others: Vec<Self>, turn: Option<CallTurn<K, V>>) {
        let job = self.job.clone();
        let calls = [self].into_iter().chain(others).map(|call| *call).collect();
        job.spawn(Call::run(calls, turn));
    }
}
