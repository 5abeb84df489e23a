//! The tasks that answer claims: their timeout, their turn, their span and their call of a loader.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::mpsc::UnboundedSender;
use tokio::runtime::{self, Handle};
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::chain::{Chain, Keys};
use super::{Answer, Claim, UserLoader};
use crate::engine::Engine;
use crate::load_queue::{LoadQueue, Queued, Turn};
use crate::pace::cooperate;
use crate::stats::Counter;
use crate::sync::AtomicU64;
use crate::{Error, ErrorKind, Key, Value, clock};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Callers wait for it.
    Miss,
    /// It renews an old entry, and runs although nobody waits.
    Refresh,
}

/// Claims that were staked together, and what their loads inherit from the caller. Its keys go by
/// their position in `claims`.
pub(crate) struct Job<K: Key, V: Value> {
    pub(crate) claims: Vec<Claim<K, V>>,
    pub(crate) purpose: Purpose,
    engine: Weak<Engine<K, V>>,
    table: Arc<str>,
    runtime: Handle,
    /// It points nowhere if there is no limit, or the load is nested and has its parent's turn.
    queue: Weak<LoadQueue>,
    chain: Chain,
    span: Span,
    started: Instant,
    timeout: Duration,
}

impl<K: Key, V: Value> Job<K, V> {
    /// `None` with no claims, or with no runtime. Dropping the claims then tells their callers so.
    pub(crate) fn new(
        engine: &Engine<K, V>,
        claims: Vec<Claim<K, V>>,
        purpose: Purpose,
    ) -> Option<Arc<Self>> {
        claims.first()?;
        let chain = if purpose == Purpose::Miss { Chain::current() } else { Chain::default() };
        let queue = engine.load_queue.as_ref().filter(|_| !chain.includes(engine.id()));
        Some(Arc::new(Self {
            runtime: engine.tasks.runtime()?,
            claims,
            purpose,
            engine: engine.weak.clone(),
            table: engine.name.clone(),
            queue: queue.map(Arc::downgrade).unwrap_or_default(),
            chain,
            span: Span::current(),
            started: Instant::now(),
            timeout: engine.loading.timeout,
        }))
    }

    /// Runs `task` in the caller's span, for as long as the table lives.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(engine) = self.engine.upgrade() {
            engine.tasks.spawn(&self.runtime, task.instrument(self.span.clone()));
        }
    }

    /// Turns a panic in `work`, or the end of the job's time, into an error.
    pub(crate) fn limit<T>(
        &self,
        work: impl Future<Output = T>,
    ) -> impl Future<Output = Result<T, Error>> {
        let work = AssertUnwindSafe(work).catch_unwind();
        tokio::time::timeout(self.time_left(), work).map(|ended| match ended {
            Ok(result) => result.map_err(Error::from_panic),
            Err(_) => Err(self.timed_out()),
        })
    }

    fn time_left(&self) -> Duration {
        self.timeout.saturating_sub(self.started.elapsed())
    }

    fn timed_out(&self) -> Error {
        Error::new(ErrorKind::TimedOut, format!("the load took over {:?}", self.timeout))
    }

    /// Has `loader` answer the claims at `positions`, in as many calls as it needs. The answers
    /// land, unless there is a `relay` to take them.
    pub(crate) fn load(
        self: &Arc<Self>,
        positions: &[usize],
        loader: &UserLoader<K, V>,
        relay: Option<&Relay<V>>,
    ) {
        for positions in positions.chunks(loader.keys_per_call()).map(Vec::from) {
            let (job, loader, relay) = (self.clone(), loader.clone(), relay.cloned());
            let call = Box::new(Call { job, positions, loader, relay });
            let Some((queue, engine)) = self.queue.upgrade().zip(self.engine.upgrade()) else {
                call.start(None);
                continue;
            };
            if queue.enter(call) {
                engine.tasks.spawn(&self.runtime, queue.timekeeper(self.runtime.id()));
            }
        }
    }

    /// A queued key that all callers have left never loads.
    fn gives_up(&self, position: usize) -> bool {
        let claim = &self.claims[position];
        self.purpose == Purpose::Miss
            && claim.flight.queued_at.load(SeqCst) != 0
            && claim.withdraw()
    }

    fn count(&self, counter: Counter, amount: u64) {
        self.engine.upgrade().map(|engine| engine.counters.add(counter, amount));
    }
}

/// Takes the loader's answer for the claim at each position.
pub(crate) type Relay<V> = UnboundedSender<(usize, Answer<V>)>;

/// One call of a loader.
struct Call<K: Key, V: Value> {
    job: Arc<Job<K, V>>,
    positions: Vec<usize>,
    loader: UserLoader<K, V>,
    relay: Option<Relay<V>>,
}

impl<K: Key, V: Value> Queued for Call<K, V> {
    fn places(&self) -> Vec<&AtomicU64> {
        self.positions.iter().map(|at| &self.job.claims[*at].flight.queued_at).collect()
    }

    fn is_deserted(&mut self) -> bool {
        while self.positions.pop_if(|position| self.job.gives_up(*position)).is_some() {}
        self.positions.is_empty()
    }

    fn schedule(&self) -> (runtime::Id, Duration) {
        (self.job.runtime.id(), self.job.time_left())
    }

    fn start(self: Box<Self>, turn: Option<Turn>) {
        self.job.clone().spawn(self.run(turn));
    }
}

impl<K: Key, V: Value> Call<K, V> {
    async fn run(mut self: Box<Self>, turn: Option<Turn>) {
        let job = self.job.clone();
        self.positions.retain(|position| !job.gives_up(*position));
        // Loads that time out together pass their turns down the queue. Each must then time out
        // too, and not send one more query to a source that has stalled.
        let mut result = match job.queue.strong_count() > 0 && job.time_left().is_zero() {
            _ if self.positions.is_empty() => return,
            true => Err(job.timed_out()),
            false => job.limit(self.call()).await.and_then(|result| result),
        };
        drop(turn);
        if let Err(error) = &result {
            // The error's text stays out, since it may quote a key.
            tracing::warn!(table = &*job.table, kind = ?error.kind(), "a load failed");
        }
        for (nth, &position) in self.positions.iter().enumerate() {
            let answer = result.as_mut().map(|values| values[nth].take());
            match (answer.map_err(|error| error.clone()), &self.relay) {
                (answer, Some(relay)) => _ = relay.unbounded_send((position, answer)),
                (Ok(found), None) => job.claims[position].land(Ok(found), None),
                (Err(error), None) => job.claims[position].fail(error),
            }
            cooperate().await;
        }
    }

    async fn call(&self) -> Result<Vec<Option<V>>, Error> {
        let (job, count, started) = (&*self.job, self.positions.len() as u64, Instant::now());
        let keys = Keys::new(self.positions.iter().map(|at| job.claims[*at].key.clone()).collect());
        job.count(Counter::Loads, count);
        let span = tracing::info_span!("load", table = &*job.table, keys = count);
        let call = self.loader.call(&keys.list).instrument(span);
        let result = job.chain.extend(job.engine.as_ptr().addr(), &keys, call).await;
        job.count(Counter::LoadMicros, clock::span(started.elapsed()).saturating_mul(count));
        result.map_err(Error::from_loader)
    }
}
