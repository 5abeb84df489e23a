//! Takes round trips from the queue to the server, and judges what goes wrong.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use scopeguard::guard;
use tokio::time::{Duration, Instant, sleep, sleep_until, timeout};

use super::queue::{Caller, Delivery, RoundTrip};
use super::reconnect::FIRST_PAUSE;
use super::state::Client;
use crate::backoff::Backoff;
use crate::store::contract::{Backend, Fault, Priority, Reply, Trouble};

/// Tokio keeps 256 woken tasks near at hand, and sends the rest to the back of a queue that is
/// seconds long in a spike. The store's own tasks could be among those. A yield lets about 60 tasks
/// run, so all the runners together must wake fewer.
const WAKES_PER_YIELD: usize = 48;
/// Before a call whose keys were migrating is sent again.
const MIGRATION_PAUSE: Duration = Duration::from_millis(10);

impl<B: Backend> Client<B> {
    /// It takes calls only once it has a connection, so that none waits for a slow one to open.
    pub(super) async fn run(self: Arc<Self>, priority: Priority) {
        let mut backoff = Backoff::starting_at(FIRST_PAUSE);
        loop {
            while !self.with_queue(|queue| queue.has_work(priority)) {
                self.work(priority).notified().await;
            }
            let began = Instant::now();
            match self.with_probe(self.connect_limit, self.backend.connection(priority)).await {
                Ok(connection) => {
                    backoff = Backoff::starting_at(FIRST_PAUSE);
                    if let Some(round_trip) = self.with_queue(|queue| queue.take(priority)) {
                        self.send(connection, round_trip, began).await;
                    }
                }
                // A server at its limit of connections still serves those that it has.
                Err(fault) if self.can_do_without(&fault) => {
                    tracing::debug!(cause = %fault.error, "the shared store gave no more connections");
                    backoff.pause(fault.longest_pause()).await;
                }
                Err(fault) => self.begin_outage(&fault.error),
            }
        }
    }

    fn can_do_without(&self, fault: &Fault) -> bool {
        !matches!(fault.trouble, Trouble::Unreachable | Trouble::Silent)
            && self.with_queue(|queue| queue.is_moving())
    }

    async fn send(self: &Arc<Self>, on: B::Connection, round_trip: RoundTrip, began: Instant) {
        let deadline = Instant::now() + self.timeout;
        let sending = self.backend.send(on, round_trip.outgoing(deadline));
        let replies = match self.with_probe(self.timeout, sending).await {
            Ok(answers) => {
                self.backend.liveness().heard();
                answers.into_replies()
            }
            Err(fault) => vec![Err(fault); round_trip.len()],
        };
        if let Some(fault) = replies.iter().find_map(|reply| reply.as_ref().err()) {
            self.judge(fault, began);
        }
        let finished = self.with_queue(|queue| queue.finish(round_trip, replies, deadline));
        // A change whose connection broke may still arrive, until the server would refuse it. So
        // its caller, its repeat and its key's next change wait for the deadline.
        if !finished.in_doubt.is_empty() {
            let client = self.clone();
            self.spawn(async move {
                sleep_until(deadline).await;
                client.with_queue(|queue| queue.end_in_doubt(finished.in_doubt));
            });
        }
        if !finished.postponed.is_empty() {
            let client = self.clone();
            self.spawn(async move {
                sleep(MIGRATION_PAUSE).await;
                client.with_queue(|queue| {
                    queue.resume(finished.postponed, client.refusal(Caller::Store));
                });
            });
        }
        self.hand_over(finished.deliveries).await;
    }

    fn judge(&self, fault: &Fault, began: Instant) {
        match fault.trouble {
            // The connection that failed is gone already.
            _ if self.has_recycled_since(began) => {}
            Trouble::Refused | Trouble::PastDeadline | Trouble::Migrating => {}
            Trouble::NotPrimary => self.backend.liveness().strayed(),
            Trouble::Slow if self.with_queue(|queue| queue.was_answered_since(began)) => {}
            Trouble::Slow | Trouble::Unreachable | Trouble::Denied => self.recycle(),
            Trouble::Silent => self.begin_outage(&fault.error),
        }
    }

    /// Gives `work` one timeout, or all of `limit` if the server shows that it is alive.
    async fn with_probe<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = Reply<T>>,
    ) -> Reply<T> {
        let mut work = pin!(work);
        let quarter = self.timeout / 4;
        if let Ok(reply) = timeout(quarter, &mut work).await {
            return reply;
        }
        let liveness = self.backend.liveness();
        let asked = Instant::now();
        liveness.probe.notify_one();
        if let Ok(reply) = timeout(self.timeout - quarter, &mut work).await {
            return reply;
        }
        if !liveness.heard_since(asked) {
            return Err(Fault::timed_out(Trouble::Silent, self.timeout));
        }
        let rest = timeout(limit - self.timeout, work).await;
        rest.unwrap_or_else(|_| Err(Fault::timed_out(Trouble::Slow, limit)))
    }

    /// Its last yield lets the callers that it woke join the next round trip together.
    async fn hand_over(&self, deliveries: Vec<Delivery>) {
        let is_lone = deliveries.len() == 1;
        self.runners_waking.fetch_add(1, Relaxed);
        let mut rest = guard(deliveries.into_iter(), |rest| {
            self.runners_waking.fetch_sub(1, Relaxed);
            rest.for_each(Delivery::send);
        });
        while rest.len() > 0 {
            let share = WAKES_PER_YIELD.div_ceil(self.runners_waking.load(Relaxed));
            rest.by_ref().take(share).for_each(Delivery::send);
            if !is_lone {
                tokio::task::yield_now().await;
            }
        }
    }
}
