//! Claims on their way to a task, and what that task inherits: a runtime, a span and a timeout.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use smallvec::SmallVec;
use tokio::runtime::Handle;
use tracing::Span;

use super::LoadClaim;
use super::chain::Chain;
use super::queue::Nesting;
use crate::clock::{self, Tick};
use crate::engine::{Engine, Tether};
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
    pub(crate) claims: SmallVec<[LoadClaim<K, V>; 1]>,
    pub(crate) purpose: Purpose,
    pub(super) runtime: Handle,
    /// Its loads go through the table's queue. Otherwise they start at once.
    pub(super) is_queued: bool,
    pub(super) nesting: Nesting,
    pub(crate) chain: Chain,
    pub(super) span: Span,
    pub(super) started: Tick,
    timeout: Tick,
}

impl<K: Key, V: Value> Job<K, V> {
    /// `None` with no claims, or with no runtime. Dropping the claims then tells their callers so.
    pub(crate) fn new(
        engine: &Engine<K, V>,
        claims: impl IntoIterator<Item = LoadClaim<K, V>>,
        purpose: Purpose,
    ) -> Option<Arc<Self>> {
        let mut rest = claims.into_iter();
        let mut claims = SmallVec::from_buf([rest.next()?]);
        rest.for_each(|claim| claims.push(claim));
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
            claims,
            purpose,
            is_queued: may_wait && engine.load_queue.is_some(),
            chain,
            span: Span::current(),
            started: engine.clock.recent(),
            timeout: clock::span(engine.loading.timeout),
        }))
    }

    pub(super) fn engine(&self) -> &Weak<Engine<K, V>> {
        &self.tether().engine
    }

    /// It has at least one claim.
    pub(super) fn tether(&self) -> &Tether<K, V> {
        &self.claims[0].tether
    }

    /// Runs `task` in the caller's span, for as long as the table lives.
    #[cfg(feature = "shared")]
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(engine) = self.engine().upgrade() {
            engine
                .tasks
                .spawn(&self.runtime, tracing::Instrument::instrument(task, self.span.clone()));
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

    /// Whether its time lasts until `moment`.
    pub(super) fn lasts_until(&self, moment: Tick) -> bool {
        moment <= clock::after(self.started, self.timeout)
    }

    pub(crate) fn time_left(&self) -> Duration {
        let taken = self.tether().clock.now().saturating_sub(self.started);
        Duration::from_micros(self.timeout.saturating_sub(taken))
    }
}
