//! The nodes' callers, and the source of truth that they share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use ebbcache::{Error, ErrorKind, Store, Table};
use fastrand::Rng;
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::history::{Call, History, Outcome, Verb};
use super::{LOAD_TIMEOUT, NODES};
use crate::fleet::{HOUR, Node, ms};

const CALLERS_PER_TABLE: usize = 12;
/// Hot keys make races, and the rest keep a wrong value for long enough to be seen.
const HOT_KEYS: u32 = 16;
/// A table with tags has as many again, which follow those of the table without.
const KEYS: u32 = 1_500;
const KEYS_PER_TAG: u32 = 4;
/// It has no loader and never writes, so no refusal tells it of a failover.
const READ_ONLY_NODE: usize = NODES - 1;

#[derive(Default)]
struct Row {
    version: AtomicU64,
    /// Held from a commit to the end of its write, so that sets have the source's order.
    writer: Mutex<()>,
}

struct Source {
    rows: Vec<Row>,
    is_stopping: AtomicBool,
}

pub struct Callers {
    source: Arc<Source>,
    tables: Vec<Node>,
    tasks: JoinSet<Vec<Call>>,
}

impl Callers {
    pub async fn start(stores: &[Store], random: &mut Rng) -> Self {
        let rows = (0..2 * KEYS).map(|_| Row::default()).collect();
        let source = Arc::new(Source { rows, is_stopping: false.into() });
        let (mut tables, mut tasks) = (Vec::new(), JoinSet::new());
        for (node, store) in stores.iter().enumerate() {
            for base in [0, KEYS] {
                let table = table(node, store, base, source.clone()).await;
                for _ in 0..CALLERS_PER_TABLE {
                    let (table, store, source) = (table.clone(), store.clone(), source.clone());
                    let (random, calls) = (random.fork(), Vec::new());
                    tasks.spawn(Caller { node, table, store, base, source, random, calls }.run());
                }
                tables.push(table);
            }
        }
        Self { source, tables, tasks }
    }

    /// It leaves loads running, whose leases the stores are to free.
    pub async fn stop(self) -> History {
        self.source.is_stopping.store(true, SeqCst);
        let calls = timeout(2 * LOAD_TIMEOUT, self.tasks.join_all()).await.expect("a call hangs");
        for (table, key) in self.tables.iter().zip(2 * KEYS..) {
            assert!(timeout(ms(200), table.get_or_load(&key, std::future::pending)).await.is_err());
        }
        History(calls.concat())
    }
}

fn tag_of(key: u32) -> String {
    (key / KEYS_PER_TAG).to_string()
}

async fn table(node: usize, store: &Store, base: u32, source: Arc<Source>) -> Node {
    let builder = Table::builder().expiry(HOUR).load_timeout(LOAD_TIMEOUT);
    let builder = match base {
        0 => builder.name("rows"),
        _ => builder.name("tagged rows").tags_by(|key, _| [tag_of(*key)]),
    };
    let load = move |key: u32| {
        let version = source.rows[key as usize].version.load(SeqCst);
        async move {
            sleep(ms(u64::from(key) % 20)).await;
            Ok(Some(version))
        }
    };
    match node {
        READ_ONLY_NODE => builder.build_shared(store).await.unwrap(),
        _ => builder.loader_fn(load).build_shared(store).await.unwrap(),
    }
}

/// One call in ten is given up on after a moment.
pub async fn attempt<T>(
    random: &mut Rng,
    call: impl Future<Output = Result<T, Error>>,
) -> (Outcome, Option<Result<T, ErrorKind>>) {
    let patience = if random.u8(..10) == 0 { ms(random.u64(..4)) } else { HOUR };
    match timeout(patience, call).await {
        Ok(Ok(answer)) => (Outcome::Done, Some(Ok(answer))),
        Ok(Err(error)) => (Outcome::Failed, Some(Err(error.kind()))),
        Err(_) => (Outcome::Cancelled, None),
    }
}

struct Caller {
    node: usize,
    table: Node,
    store: Store,
    /// Its table's first key.
    base: u32,
    source: Arc<Source>,
    random: Rng,
    calls: Vec<Call>,
}

impl Caller {
    async fn run(mut self) -> Vec<Call> {
        while !self.source.is_stopping.load(SeqCst) {
            let among = if self.random.bool() { HOT_KEYS } else { KEYS - 4 };
            let first = self.base + self.random.u32(..among);
            let keys = first..first + if self.random.u8(..8) == 0 { 4 } else { 1 };
            match self.random.u8(..20) {
                0 if self.node != READ_ONLY_NODE => self.write(Verb::Set, keys).await,
                1 if self.node != READ_ONLY_NODE => self.write(Verb::Delete, keys).await,
                2 if self.node != READ_ONLY_NODE && self.base > 0 => {
                    let first = first - first % KEYS_PER_TAG;
                    self.write(Verb::InvalidateTag, first..first + KEYS_PER_TAG).await;
                }
                _ => self.read(keys).await,
            }
            sleep(ms(self.random.u64(..50))).await;
        }
        self.calls
    }

    async fn read(&mut self, keys: std::ops::Range<u32>) {
        let (table, start) = (self.table.clone(), Instant::now());
        let get = async {
            match keys.len() {
                1 => Ok(table
                    .get(&keys.start)
                    .await?
                    .map(|it| (keys.start, it))
                    .into_iter()
                    .collect()),
                _ => table.get_many(keys.clone()).await,
            }
        };
        let (outcome, found) = attempt(&mut self.random, get).await;
        let found = found.and_then(Result::ok).unwrap_or_default();
        self.record(Verb::Get, keys.map(|key| (key, found.get(&key).copied())), start, outcome);
    }

    async fn write(&mut self, mut verb: Verb, keys: std::ops::Range<u32>) {
        let (table, store, source) = (self.table.clone(), self.store.clone(), self.source.clone());
        let (tag, is_for_all_tables) = (tag_of(keys.start), self.random.bool());
        let rows = &source.rows[keys.start as usize..keys.end as usize];
        let Ok(_turns) =
            rows.iter().map(|row| row.writer.try_lock()).collect::<Result<Vec<_>, _>>()
        else {
            return;
        };
        let entries = Vec::from_iter(
            keys.clone().zip(rows.iter().map(|row| row.version.fetch_add(1, SeqCst) + 1)),
        );
        loop {
            let write = async {
                match (verb, &entries[..]) {
                    (Verb::Set, &[(key, version)]) => table.set(key, version).await,
                    (Verb::Set, _) => table.set_many(entries.clone()).await,
                    (Verb::InvalidateTag, _) if is_for_all_tables => {
                        store.invalidate_tag(&tag).await
                    }
                    (Verb::InvalidateTag, _) => table.invalidate_tag(&tag).await,
                    (_, [(key, _)]) => table.delete(key).await.map(drop),
                    _ => table.delete_many(keys.clone()).await.map(drop),
                }
            };
            let start = Instant::now();
            let (outcome, answer) = attempt(&mut self.random, write).await;
            // A set that was never sent is not repeated, so the manual says to delete.
            if verb == Verb::Set && answer == Some(Err(ErrorKind::Overloaded)) {
                verb = Verb::Delete;
                continue;
            }
            let versions = entries.iter().map(|(key, version)| (*key, Some(*version)));
            return self.record(verb, versions, start, outcome);
        }
    }

    fn record(
        &mut self,
        verb: Verb,
        versions: impl Iterator<Item = (u32, Option<u64>)>,
        start: Instant,
        outcome: Outcome,
    ) {
        let (node, span) = (self.node, start..Instant::now());
        let call = |(key, version)| Call { verb, node, key, version, span: span.clone(), outcome };
        self.calls.extend(versions.map(call));
    }
}
