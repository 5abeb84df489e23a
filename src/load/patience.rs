//! A wait that may end before its flight does: for a stale value, to take over from an init, or
//! because the flight's task is on a runtime that may not be driven.

use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select;
use tokio::runtime::Handle;

use super::LoadClaim;
use super::waiter::{Waiter, landed};
use crate::clock::{self, NEVER, Tick, Waited, within};
use crate::engine::{Failure, KeyState, Outcome, Runner, Slot};
use crate::stats::Counter;
use crate::sync::block_on;
use crate::{Error, ErrorKind, Key, Value};

impl<K: Key, V: Value> Waiter<'_, K, V> {
    /// Gives the successor's claim if it is now to lead. Otherwise the waiter's flight has landed,
    /// or has been swapped for one that has.
    pub(super) async fn keep_time(&mut self) -> Option<LoadClaim<K, V>> {
        if self.flight.terms.runner == Runner::Task {
            self.keep_time_for_task().await;
            return None;
        }
        self.keep_time_for_init().await
    }

    async fn keep_time_for_task(&mut self) {
        let engine = self.engine;
        // A `get_many` waits for its keys in turn, and must not spend its patience on each.
        let mut has_stalled = self.its_runtime(|its| engine.stalls.is_known_to_stall(its));
        while !has_stalled {
            let is_here = self.is_on_its_runtime();
            let deadline = if is_here && !self.is_short_of_time { NEVER } else { self.deadline };
            let next_probe = match is_here {
                true => NEVER,
                false => clock::after(engine.clock.now(), clock::span(engine.stalls.patience)),
            };
            let alarm = deadline.min(next_probe);
            if !self.sleeps_until(alarm).await {
                if self.flight.outcome.initialized() {
                    return;
                }
            } else if alarm == deadline {
                // The flight stays, so that its own timeout counts for `error_backoff`.
                let (error, stale) = (Error::timed_out(engine.loading.timeout), self.stale());
                return self.stand_in(Err(Failure::new(error, stale)));
            } else {
                has_stalled = self.its_runtime(|its| engine.stalls.has_stalled(its));
            }
        }
        let error =
            Error::new(ErrorKind::NoRuntime, "the load's Tokio runtime is no longer driven");
        let stale = self.stale();
        engine.write(self.hash).end_flight(self.hash, &self.flight);
        self.stand_in(Err(Failure::new(error, stale)));
    }

    /// Asks about the flight's runtime, if the caller has another to turn to.
    fn its_runtime(&self, question: impl FnOnce(&Handle) -> bool) -> bool {
        self.has_another_runtime() && self.flight.runtime.as_ref().is_some_and(question)
    }

    async fn keep_time_for_init(&mut self) -> Option<LoadClaim<K, V>> {
        let (engine, hash) = (self.engine, self.hash);
        let (mut since, mut has_deferred) = (self.flight.started, false);
        loop {
            if self.successor.is_some() {
                since = self.flight.led_since();
            }
            let overdue_at = clock::after(since, clock::span(engine.loading.timeout));
            let mut is_overdue = self.sleeps_until(overdue_at).await;
            let flight = &self.flight;
            if flight.outcome.initialized() {
                return None;
            }

            let mut writer = engine.write(hash);
            // A successor has taken over meanwhile. Other waiters allow for that only once, since
            // no vacancy comes to them.
            if is_overdue
                && flight.led_since() != since
                && (self.successor.is_some()
                    || !has_deferred && flight.succession().has_overtaken())
            {
                (since, has_deferred, is_overdue) = (flight.led_since(), true, false);
            }
            if is_overdue || self.successor.is_some() && flight.succession().is_vacant() {
                if let Some(claim) = self.promote(&mut writer) {
                    return Some(claim);
                }
                writer.end_flight(hash, &self.flight);
                drop(writer);
                let error = Error::timed_out(engine.loading.timeout);
                self.stand_in(Err(Failure::new(error, None)));
                return None;
            }
        }
    }

    /// Says whether `alarm` came with no outcome. If `stale_if_slow` passes first, the stale value
    /// becomes the outcome.
    async fn sleeps_until(&mut self, alarm: Tick) -> bool {
        let engine = self.engine;
        let slow_at = clock::after(self.flight.started, engine.loading.stale_if_slow);
        let now = engine.clock.now();
        let awaits_stale = self.has_stale && slow_at.max(now) < alarm;
        let span = match if awaits_stale { slow_at } else { alarm } {
            NEVER => NEVER,
            end => end.saturating_sub(now),
        };
        let has_passed = !self.is_woken_within(span).await && !self.flight.outcome.initialized();
        if has_passed && awaits_stale {
            self.has_stale = false;
            if let Some(stale) = self.stale() {
                engine.counters.add(Counter::StaleServed, 1);
                self.stand_in(Ok(Some(stale)));
            }
        }
        has_passed && !awaits_stale
    }

    fn stale(&self) -> Option<Slot<V>> {
        let mut writer = self.engine.write(self.hash);
        writer.state_of(self.hash, &self.flight).and_then(KeyState::stale).cloned()
    }

    /// The caller stays on the old flight's count, so that a queued load goes on.
    fn stand_in(&mut self, outcome: Outcome<V>) {
        self.flight = landed(self.flight.terms, self.flight.runtime.clone(), outcome);
    }

    async fn is_woken_within(&self, span: Tick) -> bool {
        // Not Tokio's `select!`, which would hold up a sync caller whose task has no budget left.
        let woken = async {
            let vacancy = self.successor.as_ref().map(|_| self.flight.succession().vacancy());
            let vacancy = vacancy.map_or(pending().left_future(), FutureExt::right_future);
            select(pin!(self.flight.outcome.wait()), pin!(vacancy)).await;
        };
        if self.blocks || span == 0 {
            return span > 0 && block_on(woken, Duration::from_micros(span));
        }
        !matches!(within(span, woken).await, Waited::TimeIsUp)
    }
}
