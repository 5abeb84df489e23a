//! A wait that may end before its flight does: for a stale value, or to take over from an init.

use std::future::pending;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select;
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::Claim;
use super::waiter::{Waiter, landed};
use crate::clock::{self, NEVER, Tick};
use crate::engine::{Failure, KeyState, Runner};
use crate::stats::Counter;
use crate::sync::block_on;
use crate::{Error, Key, Value};

impl<K: Key, V: Value> Waiter<'_, K, V> {
    /// Gives the heir's claim if it is now to lead. Otherwise the waiter's flight has landed, or
    /// has been swapped for one that has.
    pub(super) async fn watch(&mut self) -> Option<Claim<K, V>> {
        let (engine, hash, settings) = (self.engine, self.hash, &self.engine.loading);
        let slow_at = clock::after(self.flight.started, settings.stale_if_slow);
        let limit = if self.flight.terms.runner == Runner::Task {
            NEVER
        } else {
            clock::span(settings.timeout)
        };
        let (mut since, mut has_deferred) = (self.flight.started, false);
        let stand_in = loop {
            let (flight, now) = (&self.flight, engine.clock.now());
            since = if self.heir.is_some() { flight.led_since() } else { since };
            let overdue_at = clock::after(since, limit);
            let awaits_stale = self.has_stale && slow_at.max(now) < overdue_at;
            let span = match if awaits_stale { slow_at } else { overdue_at } {
                NEVER => NEVER,
                alarm => alarm.saturating_sub(now),
            };
            let has_passed = !self.is_woken_within(span).await;
            if flight.outcome.initialized() {
                return None;
            }

            let mut writer = engine.write(hash);
            let (now, state) = (writer.now, writer.state_of(hash, flight));
            let mut is_overdue = has_passed && !awaits_stale;
            // An heir has taken over meanwhile. Other waiters allow for that only once, since no
            // vacancy comes to them.
            if is_overdue
                && flight.led_since() != since
                && (self.heir.is_some() || !has_deferred && flight.succession().has_overtaken())
            {
                (since, has_deferred, is_overdue) = (flight.led_since(), true, false);
            }
            if is_overdue || self.heir.is_some() && flight.succession().is_vacant() {
                if let Some(mut claim) = self.heir.take_if(|_| state.is_some()) {
                    claim.is_heir = false;
                    flight.succession().promote_heir(now);
                    return Some(*claim);
                }
                writer.end_flight(hash, flight);
                break Err(Failure { error: Error::timed_out(settings.timeout), stale: None });
            } else if has_passed && awaits_stale {
                if let Some(stale) = state.and_then(KeyState::stale) {
                    engine.counters.add(Counter::StaleServed, 1);
                    break Ok(Some(stale.clone()));
                }
                self.has_stale = false;
            }
        };
        // The caller stays on the old flight's count, so that a queued load goes on.
        self.flight = landed(self.flight.terms, stand_in);
        None
    }

    /// With no timer to be had, an async caller waits for as long as it takes.
    async fn is_woken_within(&self, span: Tick) -> bool {
        // Not Tokio's `select!`, which would hold up a sync caller whose task has no budget left.
        let woken = || async {
            let vacancy = self.heir.as_ref().map(|_| self.flight.succession().vacancy());
            let vacancy = vacancy.map_or(pending().left_future(), FutureExt::right_future);
            select(pin!(self.flight.outcome.wait()), pin!(vacancy)).await;
        };
        let limit = Duration::from_micros(span);
        if self.blocks || span == 0 {
            return span > 0 && block_on(woken(), limit);
        }
        // Tokio has no way to ask whether timers are on: making one panics if they are not.
        let timed = || catch_unwind(AssertUnwindSafe(|| timeout(limit, woken()))).ok();
        match (span != NEVER && Handle::try_current().is_ok()).then(timed).flatten() {
            Some(timed) => timed.await.is_ok(),
            None => {
                woken().await;
                true
            }
        }
    }
}
