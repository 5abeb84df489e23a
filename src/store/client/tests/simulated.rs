//! A server with a latency and a capacity, and the networks that lead to it. It sends no notices.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::rows::SimulatedRows;
use super::{TIMEOUT, ms};
use crate::Store;
use crate::store::client::start;
use crate::store::contract::{
    Answers, Backend, Batch, Fault, HEARTBEAT, Liveness, NewValue, Outgoing, PROOF_LIFE, Priority,
    Put, Reply, Request, Session, Set, Trouble, Width, within,
};

pub(super) const LATENCY: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(super) struct ServerState {
    /// `Silent` never answers, and any other fails every request.
    pub(super) trouble: Option<Trouble>,
    /// And clears, and purges.
    pub(super) refuses_deletes: bool,
    pub(super) time_per_call: Duration,
    /// What happens to the next batch of sets.
    pub(super) detour: Option<Detour>,
    /// The next batch of reads is answered this long after it has run.
    pub(super) slow_answer: Duration,
    /// For each batch, its calls and the bytes of the values that it sets.
    pub(super) batches: Vec<(usize, usize)>,
    /// The notices that it has taken from linked tables.
    pub(super) announced: Vec<Vec<u8>>,
    pub(super) attempts_to_connect: usize,
    pub(super) recycles: usize,
    pub(super) entries: SimulatedRows,
    busy_until: Option<Instant>,
}

/// A batch arrives this late, whether or not its sender still waits.
#[derive(Clone, Copy)]
pub(super) struct Detour {
    pub(super) delay: Duration,
    /// Its sender finds the connection broken at once.
    pub(super) is_cut: bool,
}

#[derive(Clone, Default)]
pub(super) struct Simulated(Arc<Mutex<ServerState>>);

struct SimulatedBackend {
    server: Simulated,
    liveness: Liveness,
}

impl Simulated {
    pub(super) fn state(&self) -> MutexGuard<'_, ServerState> {
        self.0.lock()
    }

    pub(super) fn lazy_store(&self) -> Store {
        let backend = SimulatedBackend { server: self.clone(), liveness: Liveness::default() };
        Store::new(start(backend, TIMEOUT, None), "test")
    }

    pub(super) async fn store(&self) -> Store {
        let store = self.lazy_store();
        sleep(ms(10)).await;
        store.health().unwrap();
        store
    }

    /// It waits until every node has noticed.
    pub(super) async fn go(&self, trouble: Option<Trouble>) {
        self.state().trouble = trouble;
        sleep(ms(3_000)).await;
    }

    async fn reach(&self) -> Reply<()> {
        let trouble = self.state().trouble;
        match trouble {
            None => Ok(()),
            Some(Trouble::Silent) => std::future::pending().await,
            Some(trouble) => Err(Fault::new(trouble, "no", "simulated")),
        }
    }

    fn run(&self, batch: &Batch<'_>, deadline: Instant) -> Reply<Answers> {
        let mut state = self.state();
        let removes = matches!(batch, Batch::Delete(_) | Batch::Clear(_) | Batch::Purge(_));
        if state.refuses_deletes && removes && !state.entries.is_endless(batch) {
            return Err(Fault::new(Trouble::Refused, "no", "simulated"));
        }
        if Instant::now() >= deadline {
            return Err(Fault::past_deadline());
        }
        if let Batch::Announce(all) = batch {
            state.announced.extend(all.iter().map(|it| it.notice.clone()));
        }
        Ok(state.entries.answer(batch))
    }

    async fn take_detour(
        &self,
        sets: &[&Set],
        deadline: Instant,
        detour: Detour,
    ) -> Reply<Answers> {
        let copies = Vec::from_iter(sets.iter().map(|Set(Put { entry, value, .. })| {
            let value = NewValue { bytes: value.bytes.clone(), ..*value };
            Request::from(Set(Put { entry: entry.clone(), value, notice: Vec::new() }))
        }));
        let server = self.clone();
        let arrival = tokio::spawn(async move {
            sleep(detour.delay).await;
            server.run(&Batch::of(copies[0].kind(), copies.iter()), deadline)
        });
        if detour.is_cut {
            return Err(Fault::new(Trouble::Unreachable, "cut", "simulated"));
        }
        arrival.await.unwrap()
    }
}

/// Its calls, and the bytes of the values that it sets.
fn measure(batch: &Batch<'_>) -> (usize, usize) {
    match batch {
        Batch::Set(all) => (all.len(), all.iter().map(|set| set.0.value.bytes.len()).sum()),
        Batch::Read(all) => (all.len(), 0),
        Batch::Delete(all) => (all.len(), 0),
        Batch::Hold(all) => (all.len(), 0),
        _ => (1, 0),
    }
}

#[async_trait]
impl Backend for SimulatedBackend {
    type Connection = Priority;

    const CAN_ADD: bool = true;

    fn width(&self) -> Width {
        Width { round_trips: 3, changes: 2 }
    }

    fn liveness(&self) -> &Liveness {
        &self.liveness
    }

    async fn connection(&self, priority: Priority) -> Reply<Priority> {
        self.server.state().attempts_to_connect += 1;
        self.server.reach().await.map(|()| priority)
    }

    async fn send(&self, priority: Priority, outgoing: Outgoing<'_>) -> Reply<Answers> {
        let Outgoing { batch, deadline, .. } = outgoing;
        if let Batch::Set(sets) = &batch {
            let detour = self.server.state().detour.take();
            if let Some(detour) = detour {
                return self.server.take_detour(sets, deadline, detour).await;
            }
        }
        let mut done = Instant::now();
        {
            let mut state = self.server.state();
            let (calls, bytes) = measure(&batch);
            state.batches.push((calls, bytes));
            if priority == Priority::Normal {
                done =
                    done.max(state.busy_until.unwrap_or(done)) + state.time_per_call * calls as u32;
                state.busy_until = Some(done);
            }
        }
        sleep_until(done + LATENCY).await;
        self.server.reach().await?;
        let answers = self.server.run(&batch, deadline);
        if matches!(batch, Batch::Read(_)) {
            let delay = std::mem::take(&mut self.server.state().slow_answer);
            sleep(delay).await;
        }
        answers
    }

    fn recycle(&self) {
        self.server.state().recycles += 1;
    }

    async fn follow(&self, session: &mut Session<'_>) -> Reply<Infallible> {
        loop {
            within(PROOF_LIFE, self.server.reach()).await?;
            self.liveness.heard();
            (session.prove)(Instant::now())?;
            self.liveness.caught_up_to(Instant::now());
            _ = timeout(HEARTBEAT, self.liveness.probe.notified()).await;
        }
    }

    async fn upkeep(&self) {}
}
