//! Starts and stops the callers of every table on every node.

use std::sync::Arc;
use std::time::Duration;

use ebbcache::{Error, ErrorKind, Store};
use fastrand::Rng;
use futures::FutureExt;
use futures::future::join_all;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::LOAD_TIMEOUT;
use super::caller::{Caller, Role};
use super::history::{Call, History, Outcome};
use super::source::Source;
use super::tables::{READ_ONLY_NODE, SHAPES};
use crate::fleet::{HOUR, Node, ms};

pub struct Callers {
    pub source: Arc<Source>,
    /// By node, and then in the order of `SHAPES`.
    pub tables: Vec<Vec<Node>>,
    stopping: CancellationToken,
    tasks: JoinSet<Vec<Call>>,
}

impl Callers {
    pub async fn start(stores: &[Store], random: &mut Rng, length: Duration) -> Self {
        let source = Arc::new(Source::new(length));
        let (stopping, mut tasks) = (CancellationToken::new(), JoinSet::new());
        let mut tables = vec![Vec::new(); stores.len()];
        for (node, store) in stores.iter().enumerate() {
            for (which, shape) in SHAPES.iter().enumerate() {
                let table = shape.on(node, store, source.clone()).await;
                let mut roles = vec![Role::Busy; shape.busy_callers];
                roles.push(Role::QuietReader);
                if node != READ_ONLY_NODE {
                    roles.extend([Role::QuietReader, Role::QuietWriter]);
                }
                for role in roles {
                    let (table, store, source) = (table.clone(), store.clone(), source.clone());
                    let (random, calls) = (random.fork(), Vec::new());
                    let caller = Caller { node, which, table, store, source, random, calls };
                    tasks.spawn(caller.run(role, stopping.clone()));
                }
                tables[node].push(table);
            }
        }
        Self { source, tables, stopping, tasks }
    }

    pub async fn stop(&mut self) -> History {
        self.stopping.cancel();
        let calls = std::mem::take(&mut self.tasks).join_all();
        History(timeout(2 * LOAD_TIMEOUT, calls).await.expect("a call hangs").concat())
    }

    /// It leaves loads running, whose leases the stores are to free.
    pub async fn abandon_loads(self) {
        let abandon = async |(table, key): (&Node, u32)| {
            assert!(timeout(ms(200), table.get_or_load(&key, std::future::pending)).await.is_err());
        };
        join_all(self.tables.iter().flatten().zip(self.source.end()..).map(abandon)).await;
    }
}

/// One call in ten is given up on after a moment, and one in twenty after a single poll.
pub async fn attempt<T>(
    random: &mut Rng,
    call: impl Future<Output = Result<T, Error>>,
) -> (Outcome, Option<Result<T, ErrorKind>>) {
    let answer = match random.u8(..20) {
        0 => call.now_or_never(),
        1 | 2 => timeout(ms(random.u64(..4)), call).await.ok(),
        _ => timeout(HOUR, call).await.ok(),
    };
    match answer {
        Some(Ok(answer)) => (Outcome::Done, Some(Ok(answer))),
        Some(Err(error)) => (Outcome::Failed, Some(Err(error.kind()))),
        None => (Outcome::Cancelled, None),
    }
}
