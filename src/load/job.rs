//! Claims on their way to a task, and what that task inherits: a runtime, a span and a timeout.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use tokio::runtime::Handle;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::Claim;
use super::chain::Chain;
use super::queue::Nesting;
use crate::clock::{self, Tick, instant_now};
use crate::engine::Engine;
use crate::stats::Counter;
use crate::{Error, Key, Value};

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
    pub(crate) claims: Box<[Claim<K, V>]>,
    pub(crate) purpose: Purpose,
    pub(super) engine: Weak<Engine<K, V>>,
    pub(super) runtime: Handle,
    /// Its loads go through the table's queue. Otherwise they start at once.
    pub(super) is_queued: bool,
    pub(super) nesting: Nesting,
    pub(crate) chain: Chain,
    span: Span,
    pub(super) started: Instant,
    timeout: Tick,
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
        let nesting = match chain.is_in_a_load() {
            false => Nesting::Outermost,
            true if chain.includes(engine.id()) => Nesting::InOwnTable,
            true => Nesting::InOtherTable,
        };
        // Recursion would pay a window at each level, so only lookups made side by side merge.
        let may_wait = nesting != Nesting::InOwnTable || chain.waits_for_over(claims.len());
        Some(Arc::new(Self {
            runtime: engine.tasks.runtime()?,
            nesting,
            claims: claims.into(),
            purpose,
            engine: engine.weak.clone(),
            is_queued: may_wait && engine.load_queue.is_some(),
            chain,
            span: Span::current(),
            started: instant_now(),
            timeout: clock::span(engine.loading.timeout),
        }))
    }

    /// For logs.
    pub(super) fn table(&self) -> Arc<str> {
        self.engine.upgrade().map(|engine| engine.name.clone()).unwrap_or_default()
    }

    pub(super) fn count(&self, counter: Counter, amount: u64) {
        if let Some(engine) = self.engine.upgrade() {
            engine.counters.add(counter, amount);
        }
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
            Err(_) => Err(Error::timed_out(self.timeout())),
        })
    }

    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_micros(self.timeout)
    }

    pub(crate) fn time_left(&self) -> Duration {
        self.timeout().saturating_sub(instant_now() - self.started)
    }
}
