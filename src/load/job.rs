//! The task that runs a load: its timeout, its turn, its span and its call of the loader.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;
use tracing::Instrument;

use super::chain::{Chain, TableId};
use super::loader::UserLoader;
use super::ticket::{Answer, Keep, Ticket};
use crate::clock::{self, NEVER, Tick};
use crate::stats::Counter;
use crate::table::Core;
use crate::{Error, ErrorKind, Key, Value};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Callers wait for it.
    Miss,
    /// It renews an old entry, and runs although nobody waits.
    Background,
}

/// Where a table's misses are answered from.
pub(crate) trait Source<K: Key, V: Value> {
    /// Sees to it that every ticket is redeemed.
    fn start(&self, core: &Core<K, V>, tickets: Vec<Ticket<K, V>>, purpose: Purpose);
}

impl<K: Key, V: Value> Source<K, V> for UserLoader<K, V> {
    fn start(&self, core: &Core<K, V>, mut tickets: Vec<Ticket<K, V>>, purpose: Purpose) {
        if tickets.len() > self.keys_per_call() {
            return tickets.drain(..).for_each(|ticket| self.start(core, vec![ticket], purpose));
        }
        let loader = self.clone();
        Job::spawn(core, tickets, purpose, |job| async move {
            for (position, answer) in job.load((0..job.tickets.len()).collect(), &loader).await {
                let ticket = &job.tickets[position];
                match answer {
                    Ok(found) => _ = ticket.redeem(Ok(found), Keep::AS_USUAL),
                    Err(error) => ticket.fail(error),
                }
            }
        });
    }
}

pub(crate) struct Job<K: Key, V: Value> {
    pub(crate) tickets: Vec<Ticket<K, V>>,
    pub(crate) purpose: Purpose,
    table: TableId,
    name: Arc<str>,
    chain: Chain,
    permits: Option<Arc<Semaphore>>,
    /// When it times out, if it may have to queue.
    deadline: Tick,
}

impl<K: Key, V: Value> Job<K, V> {
    /// Runs `work` in a task of its own, which holds the table only weakly.
    pub(crate) fn spawn<F>(
        core: &Core<K, V>,
        tickets: Vec<Ticket<K, V>>,
        purpose: Purpose,
        work: impl FnOnce(Arc<Self>) -> F,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        // With no runtime, dropping the tickets tells the callers so.
        let Some(runtime) = core.tasks.runtime() else { return };
        let (table, name) = (core.id(), core.name.clone());
        let chain = if purpose == Purpose::Miss { Chain::current() } else { Chain::default() };
        let permits = core.load_permits.clone().filter(|_| !chain.includes(table));
        let limit = core.loading.timeout;
        let deadline =
            permits.as_ref().map_or(NEVER, |_| clock::after(core.clock.now(), clock::span(limit)));
        let job = Arc::new(Self { tickets, purpose, table, name, chain, permits, deadline });
        let work = AssertUnwindSafe(work(job.clone())).catch_unwind();
        let task = async move {
            let error = match tokio::time::timeout(limit, work).await {
                Ok(Ok(())) => return,
                Ok(Err(panic)) => Error::from_panic(panic),
                Err(_) => Error::new(ErrorKind::TimedOut, format!("the load took over {limit:?}")),
            };
            tracing::warn!(table = &*job.name, kind = ?error.kind(), "a load was cut short");
            job.tickets.iter().for_each(|ticket| ticket.fail(error.clone()));
        };
        core.tasks.spawn(&runtime, task.in_current_span());
    }

    /// Waits for a turn, and calls the loader once for the tickets at `positions`. Keys that all
    /// callers gave up on while it waited are left out.
    pub(crate) async fn load(
        &self,
        mut positions: Vec<usize>,
        loader: &UserLoader<K, V>,
    ) -> Vec<(usize, Answer<V>)> {
        let _permit = self.turn(&mut positions).await;
        if positions.is_empty() {
            return Vec::new();
        }
        let tickets = positions.iter().map(|position| &self.tickets[*position]);
        let (keys, hashes): (Vec<_>, Vec<_>) =
            tickets.map(|ticket| (ticket.key.clone(), ticket.hash)).unzip();
        let (count, keys, started) = (keys.len() as u64, Arc::new(keys), Instant::now());
        self.count(Counter::Loads, count);

        let span = tracing::info_span!("load", table = &*self.name, keys = count);
        let call = AssertUnwindSafe(loader.call(&keys)).catch_unwind().instrument(span);
        let result = match self.chain.extend(self.table, keys.clone(), hashes, call).await {
            Ok(result) => result.map_err(Error::from_loader),
            Err(panic) => Err(Error::from_panic(panic)),
        };
        self.count(Counter::LoadMicros, clock::span(started.elapsed()).saturating_mul(count));
        match result {
            Ok(values) => positions.into_iter().zip(values.into_iter().map(Ok)).collect(),
            Err(error) => {
                // The error's text stays out, since it may quote a key.
                tracing::warn!(table = &*self.name, kind = ?error.kind(), "a load failed");
                positions.into_iter().map(|position| (position, Err(error.clone()))).collect()
            }
        }
    }

    fn core(&self) -> Option<Arc<Core<K, V>>> {
        self.tickets.first()?.core.upgrade()
    }

    fn count(&self, counter: Counter, amount: u64) {
        if let Some(core) = self.core() {
            core.counters.add(counter, amount);
        }
    }

    async fn turn(&self, positions: &mut Vec<usize>) -> Option<SemaphorePermit<'_>> {
        let permits = self.permits.as_ref()?;
        if let Ok(permit) = permits.try_acquire() {
            return Some(permit);
        }
        let mut queued: FuturesUnordered<_> =
            positions.iter().map(|position| self.jumps_queue(&self.tickets[*position])).collect();
        let need_not_wait = async { while queued.next().await == Some(false) {} };
        let permit = tokio::select! {
            biased;
            permit = permits.acquire() => permit.ok(),
            () = need_not_wait => None,
        };
        // Loads that time out together hand their permits down the queue. Each must then wait for
        // its own timer, and not send one more query to a source that has stalled.
        if self.core().is_some_and(|core| core.clock.now() >= self.deadline) {
            drop(permit);
            return std::future::pending().await;
        }
        positions.retain(|position| !self.gives_up(&self.tickets[*position]));
        permit
    }

    /// Returns when a queued key must load at once, or has been given up.
    async fn jumps_queue(&self, ticket: &Ticket<K, V>) -> bool {
        while !self.gives_up(ticket) {
            if ticket.flight.is_urgent() {
                return true;
            }
            ticket.flight.changed().await;
        }
        false
    }

    fn gives_up(&self, ticket: &Ticket<K, V>) -> bool {
        self.purpose == Purpose::Miss && ticket.flight.is_deserted() && ticket.withdraw()
    }
}
