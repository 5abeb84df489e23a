//! Calls of a loader: each queues by itself, and those that start together make one batch.

use std::any::Any;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::mpsc::UnboundedSender;
use tokio::runtime;
use tokio::time::Instant;
use tracing::Instrument;

use super::chain::Step;
use super::{Answer, Claim, Job, Purpose, UserLoader};
use crate::load_queue::{Queued, Turn};
use crate::pace::cooperate;
use crate::stats::Counter;
use crate::sync::AtomicU64;
use crate::{Error, ErrorKind, Key, Value, clock};

/// Takes the answer for the claim at each position.
pub(crate) type Relay<V> = UnboundedSender<(usize, Answer<V>)>;

/// What one job asks of a loader at once.
pub(crate) struct Call<K: Key, V: Value> {
    job: Arc<Job<K, V>>,
    positions: Vec<usize>,
    loader: UserLoader<K, V>,
    relay: Option<Relay<V>>,
    /// `max_concurrent_loads` made it wait.
    is_held_back: bool,
}

impl<K: Key, V: Value> Call<K, V> {
    /// Has `loader` answer the claims at `positions`, in as many calls as it needs. The answers
    /// land, unless there is a `relay` to take them.
    pub(crate) fn enter(
        job: &Arc<Job<K, V>>,
        positions: &[usize],
        loader: &UserLoader<K, V>,
        relay: Option<&Relay<V>>,
    ) {
        let Some(engine) = job.engine.upgrade() else { return };
        let max_batch = engine.loading.max_batch.unwrap_or(usize::MAX);
        let may_merge = loader.takes_batches() && !job.chain.is_in_a_load();
        let each = if loader.takes_batches() { max_batch } else { 1 };
        let (alone, rest): (Vec<_>, Vec<_>) =
            positions.iter().partition(|at| job.claims[**at].goes_alone);
        for positions in alone.chunks(1).chain(rest.chunks(each)).map(Vec::from) {
            let (loader, relay) = (loader.clone(), relay.cloned());
            let call =
                Box::new(Self { job: job.clone(), positions, loader, relay, is_held_back: false });
            match job.queue.upgrade() {
                Some(queue) => {
                    queue.enter(call, may_merge, |timer| engine.tasks.spawn(&job.runtime, timer))
                }
                None => call.start(Vec::new(), None),
            }
        }
    }

    fn claims(&self) -> impl Iterator<Item = &Claim<K, V>> {
        self.positions.iter().map(|position| &self.job.claims[*position])
    }

    /// A key that was held back, and that all callers have left, never loads.
    fn gives_up(job: &Job<K, V>, position: usize) -> bool {
        job.purpose == Purpose::Miss && job.claims[position].withdraw()
    }

    /// Each call keeps its own timeout, and the batch runs for as long as any has time left.
    async fn run(mut calls: Vec<Self>, turn: Option<Turn>) {
        for Self { job, positions, .. } in calls.iter_mut().filter(|call| call.is_held_back) {
            positions.retain(|position| !Self::gives_up(job, *position));
        }
        calls.retain(|call| !call.positions.is_empty());
        calls.sort_by_key(|call| call.job.started);
        // Loads that time out together pass their turns down the queue. Each must then time out
        // too, and not send one more query to a source that has stalled.
        let is_late =
            |call: &Self| call.job.queue.strong_count() > 0 && call.job.time_left().is_zero();
        let (late, batch) = calls.split_at(calls.partition_point(is_late));
        if let Some(first) = late.first() {
            Self::deliver(late, Err(Error::timed_out(first.job.timeout))).await;
        }
        let mut waiting = batch;
        let result = {
            let mut load = pin!(Self::load(batch));
            loop {
                let Some((first, later)) = waiting.split_first() else { return };
                match first.job.limit(load.as_mut()).await {
                    Err(error) if error.kind() == ErrorKind::TimedOut && !later.is_empty() => {
                        Self::deliver(&waiting[..1], Err(error)).await;
                        waiting = later;
                    }
                    ended => break ended.and_then(|result| result),
                }
            }
        };
        drop(turn);
        Self::deliver(waiting, result).await;
    }

    async fn load(batch: &[Self]) -> Result<Vec<Option<V>>, Error> {
        let (Self { job, loader, .. }, started) = (&batch[0], Instant::now());
        let claims = || batch.iter().flat_map(Self::claims);
        let keys = claims().map(|claim| claim.key.clone()).collect();
        let (table, flights) = (job.engine.as_ptr().addr(), claims().map(|claim| &*claim.flight));
        let step = Step::new(job.chain.clone(), table, keys, flights, batch.len() > 1);
        let size = step.keys().len() as u64;
        let count = |counter, amount| {
            job.engine.upgrade().map(|engine| engine.counters.add(counter, amount))
        };
        count(Counter::Loads, size);
        let span = tracing::info_span!("load", table = &*job.table(), keys = size);
        let result = step.clone().run(pin!(loader.call(step.keys()).instrument(span))).await;
        count(Counter::LoadMicros, clock::span(started.elapsed()).saturating_mul(size));
        result.map_err(Error::from_loader)
    }

    /// `calls` are the last of their batch, so the last of the values are theirs.
    async fn deliver(calls: &[Self], mut result: Result<Vec<Option<V>>, Error>) {
        if let Err(error) = &result {
            // The error's text stays out, since it may quote a key.
            tracing::warn!(table = &*calls[0].job.table(), kind = ?error.kind(), "a load failed");
        }
        let mut left: usize = calls.iter().map(|call| call.positions.len()).sum();
        for Self { job, positions, relay, .. } in calls {
            for &position in positions {
                let answer =
                    result.as_mut().map(|values| values.iter_mut().nth_back(left - 1)?.take());
                match (answer.map_err(|error| error.clone()), relay) {
                    (answer, Some(relay)) => _ = relay.unbounded_send((position, answer)),
                    (Ok(found), None) => job.claims[position].land(Ok(found), None),
                    (Err(error), None) => job.claims[position].fail(error),
                }
                left -= 1;
                cooperate().await;
            }
        }
    }
}

impl<K: Key, V: Value> Queued for Call<K, V> {
    fn places(&self) -> Vec<&AtomicU64> {
        self.claims().map(|claim| &claim.flight.queued_at).collect()
    }

    fn hold_back(&mut self) {
        self.is_held_back = true;
    }

    fn is_deserted(&mut self) -> bool {
        let Self { job, positions, is_held_back, .. } = self;
        while *is_held_back && positions.pop_if(|at| Self::gives_up(job, *at)).is_some() {}
        positions.is_empty()
    }

    fn schedule(&self) -> (runtime::Id, Duration) {
        (self.job.runtime.id(), self.job.time_left())
    }

    fn start(self: Box<Self>, others: Vec<Box<dyn Queued>>, turn: Option<Turn>) {
        let others = others.into_iter().flat_map(|other| (other as Box<dyn Any>).downcast());
        let job = self.job.clone();
        job.spawn(Self::run([self].into_iter().chain(others).map(|call| *call).collect(), turn));
    }
}
