//! How calls wait in the queue, and the task that runs those that start together.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{Either, select};
use tokio::runtime::Handle;
use tracing::Instrument;

use super::call::{Call, CallTurn};
use super::query::{Loaded, Part, ask, deliver, first_step};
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

    /// Loads that time out together pass their turns down the queue. Each must then time out too,
    /// and not send one more query to a source that has stalled.
    fn is_late(&self) -> bool {
        self.job.is_queued && self.job.time_left().is_zero()
    }

    fn drop_deserted_keys(&mut self) {
        if self.is_held_back {
            self.positions.retain(|position| !Self::gives_up(&self.job, *position));
        }
    }

    /// Runs it in one batch with `others`, in its own caller's span and on its runtime.
    pub(super) fn spawn(self, others: Vec<Self>, turn: Option<CallTurn<K, V>>) {
        if self.job.engine().strong_count() == 0 {
            return;
        }
        let (job, span) = (self.job.clone(), self.job.span.clone());
        // Tokio copies a task several times, and aligns it, which glibc's allocator is slow to do
        // for a large one. So the future is boxed, and that of one key is kept small.
        if others.is_empty() && self.positions.len() == 1 {
            job.runtime.spawn(Box::pin(self.run_alone(turn).instrument(span)));
        } else {
            let calls = [self].into_iter().chain(others).collect();
            job.runtime.spawn(Box::pin(Self::run_together(calls, turn).instrument(span)));
        }
    }

    #[expect(clippy::manual_async_fn, reason = "an `async fn` would hold its arguments twice")]
    fn run_alone(mut self, mut turn: Option<CallTurn<K, V>>) -> impl Future<Output = ()> {
        async move {
            self.drop_deserted_keys();
            let loaded = match self.positions[..] {
                [] => return,
                _ if self.is_late() => Err(Error::timed_out(self.job.timeout())),
                // A key's `Clone` may panic.
                _ => match catch_unwind(AssertUnwindSafe(|| first_step(&[self.whole()]))) {
                    Ok(step) => {
                        let load = pin!(ask(&self, step.keys()));
                        let Some(ended) = self.supervise(step.run(load)).await else { return };
                        ended.and_then(|loaded| loaded)
                    }
                    Err(panic) => Err(Error::from_panic(panic)),
                },
            };
            drop(turn.take());
            deliver(&[self.whole()], loaded).await;
        }
    }

    async fn run_together(mut calls: Vec<Self>, turn: Option<CallTurn<K, V>>) {
        calls.iter_mut().for_each(Self::drop_deserted_keys);
        calls.retain(|call| !call.positions.is_empty());
        calls.sort_by_key(|call| call.job.started);
        let late = Vec::from_iter(calls.drain(..calls.partition_point(Self::is_late)));
        if let Some(first) = late.first() {
            let parts = Vec::from_iter(late.iter().map(Self::whole));
            deliver(&parts, Err(Error::timed_out(first.job.timeout()))).await;
        }
        if calls.iter().map(|call| call.positions.len()).sum::<usize>() <= 1 {
            if let Some(only) = calls.pop() {
                only.run_alone(turn).await;
            }
            return;
        }
        let batch = Vec::from_iter(calls.iter().map(Self::whole));
        if let Some(loaded) = load_many(&batch, turn.as_ref()).await {
            drop(turn);
            deliver(&batch, loaded).await;
        }
    }

    /// Turns a panic in `work`, or the end of the call's time, into an error. It gives `None` if
    /// the table is dropped first.
    #[expect(clippy::manual_async_fn, reason = "an `async fn` would hold its arguments twice")]
    fn supervise<F: Future + Unpin>(
        &self,
        mut work: F,
    ) -> impl Future<Output = Option<Result<F::Output, Error>>> {
        async move {
            if !self.watchdog.has_barked() && self.job.lasts_until(self.watchdog.due) {
                let work = AssertUnwindSafe(&mut work).catch_unwind();
                if let Either::Left((ended, _)) = select(work, pin!(self.watchdog.barked())).await {
                    return Some(ended.map_err(Error::from_panic));
                }
            }
            let limited =
                Box::pin(self.job.engine().upgrade()?.tasks.while_alive(self.job.limit(&mut work)));
            limited.await
        }
    }
}

/// `None` if the batch failed, and its callers have been answered one way or another, or if the
/// table is gone.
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
    let ended = within_timeouts(batch, step.run(load)).await?;
    ended.unwrap_or_else(|error| Some(Err(error)))
}

/// Each call keeps its own timeout, and `work` runs for as long as any has time left. The parts
/// come in the order of their timeouts. The error is for the last of them. It gives `None` if the
/// table is dropped first.
async fn within_timeouts<K: Key, V: Value, T>(
    mut parts: &[Part<'_, K, V>],
    mut work: impl Future<Output = T> + Unpin,
) -> Option<Result<T, Error>> {
    loop {
        match parts[0].call.supervise(&mut work).await? {
            Err(error) if error.kind() == ErrorKind::TimedOut && parts.len() > 1 => {
                deliver(&parts[..1], Err(error)).await;
                parts = &parts[1..];
            }
            ended => return Some(ended),
        }
    }
}

impl<K: Key, V: Value> Queued for Box<Call<K, V>> {
    fn places(&self) -> impl Iterator<Item = &AtomicU64> {
        self.whole().claims().map(|claim| &claim.flight.queued_at)
    }

    fn hold_back(&mut self) {
        self.is_held_back = true;
    }

    fn is_deserted(&mut self) -> bool {
        let Call { job, positions, is_held_back, .. } = &mut **self;
        while *is_held_back && positions.last().is_some_and(|at| Call::gives_up(job, *at)) {
            positions.pop();
        }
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
        Call::spawn(*self, others.into_iter().map(|call| *call).collect(), turn);
    }
}
