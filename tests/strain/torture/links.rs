//! A linked table on every node.
//!
//! The writers move through the keys, and change each once, so that no later write covers up an
//! invalidation that was lost. The readers keep to the keys just ahead of them and behind them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use ebbcache::{LoadingTable, Store, Table};
use fastrand::Rng;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::checker;
use super::history::{Call, History, Outcome, Verb};
use super::source::KEYS_PER_TAG;
use super::tables::{READ_ONLY_NODE, tag_of};
use crate::fleet::{Fleet, ms};

const NAME: &str = "linked rows";
/// The writers go round them, which takes minutes.
const KEYS: u32 = 40_000;
const AHEAD: u32 = 40;
/// More than are written during the checker's delay.
const BEHIND: u32 = 600;
const KEYS_PER_READ: usize = 16;

struct Rows {
    versions: Vec<AtomicU64>,
    /// The keys before this one have been handed to writers.
    next: AtomicU32,
}

#[derive(Clone)]
struct Replica {
    node: usize,
    store: Store,
    table: LoadingTable<u32, u64>,
    rows: Arc<Rows>,
    stopping: CancellationToken,
}

impl Replica {
    fn call(&self, verb: Verb, key: u32, version: Option<u64>, start: Instant) -> Call {
        let (node, span) = (self.node, start..Instant::now());
        Call { verb, node, table: NAME, key, version, span, outcome: Outcome::Done }
    }

    async fn read(self, mut random: Rng) -> Vec<Call> {
        let mut calls = Vec::new();
        while !self.stopping.is_cancelled() {
            let (next, start) = (self.rows.next.load(SeqCst), Instant::now());
            let among = |_| if random.bool() { next..next + AHEAD } else { next - BEHIND..next };
            let ranges = Vec::from_iter((0..KEYS_PER_READ).map(among));
            let keys = Vec::from_iter(ranges.into_iter().map(|keys| random.u32(keys) % KEYS));
            for (key, version) in self.table.get_many(keys).await.unwrap() {
                calls.push(self.call(Verb::Get, key, Some(version), start));
            }
            sleep(ms(20)).await;
        }
        calls
    }

    async fn write(self, mut random: Rng) -> Vec<Call> {
        let mut calls = Vec::new();
        while !self.stopping.is_cancelled() {
            let first = self.rows.next.fetch_add(KEYS_PER_TAG, SeqCst) % KEYS;
            let commit = |key| (key, self.rows.versions[key as usize].fetch_add(1, SeqCst) + 1);
            let commits = Vec::from_iter((first..first + KEYS_PER_TAG).map(commit));
            let start = Instant::now();
            match random.u8(..3) {
                0 => self.table.invalidate_tag(&tag_of(first)).await,
                1 => commits.iter().for_each(|(key, new)| _ = self.table.sync().set(*key, *new)),
                _ => commits.iter().for_each(|(key, _)| _ = self.table.sync().delete(key)),
            }
            // The checker holds other nodes to a write that is `Done` at once, and to any other
            // from the next calm. To them, every write is a delete.
            let is_flushed = random.u8(..4) == 0 && self.store.flush().await.is_ok();
            let outcome = if is_flushed { Outcome::Done } else { Outcome::Cancelled };
            for (key, version) in commits {
                calls.push(Call { outcome, ..self.call(Verb::Delete, key, Some(version), start) });
            }
            sleep(ms(random.u64(50..250))).await;
        }
        calls
    }
}

pub struct Links {
    replicas: Vec<Replica>,
    stopping: CancellationToken,
    tasks: JoinSet<Vec<Call>>,
}

impl Links {
    pub fn start(stores: &[Store], random: &mut Rng) -> Self {
        let versions = (0..KEYS).map(|_| AtomicU64::new(0)).collect();
        let rows = Arc::new(Rows { versions, next: BEHIND.into() });
        let (stopping, mut tasks) = (CancellationToken::new(), JoinSet::new());
        let mut replicas = Vec::new();
        for (node, store) in stores.iter().enumerate() {
            let source = rows.clone();
            let load = move |key: u32| {
                let version = source.versions[key as usize].load(SeqCst);
                async move {
                    sleep(ms(if key.is_multiple_of(50) { 200 } else { 5 })).await;
                    Ok(Some(version))
                }
            };
            let builder = Table::builder().link(store, NAME).tags_by(|key, _| [tag_of(*key)]);
            let (table, store) = (builder.loader_fn(load).build(), store.clone());
            let replica =
                Replica { node, store, table, rows: rows.clone(), stopping: stopping.clone() };
            tasks.spawn(replica.clone().read(random.fork()));
            if node != READ_ONLY_NODE {
                tasks.spawn(replica.clone().write(random.fork()));
            }
            replicas.push(replica);
        }
        Self { replicas, stopping, tasks }
    }

    /// Gives the breaches. `calms` are the times with no fault.
    pub async fn stop(self, calms: &[Range<Instant>]) -> Vec<String> {
        self.stopping.cancel();
        let history = History(self.tasks.join_all().await.concat());
        let mut breaches = checker::breaches(&history, calms);

        Fleet::new(self.replicas.iter().map(|it| it.store.clone()).collect()).settle().await;
        for Replica { node, table, rows, .. } in &self.replicas {
            let stats = table.stats();
            println!(
                "linked node {node}: {} hits, {} heard",
                stats.hits, stats.invalidations_heard
            );
            assert!(stats.hits > 0 && stats.invalidations_heard > 0 && !table.is_empty());
            for (key, entry) in table.iter() {
                if entry.value != rows.versions[key as usize].load(SeqCst) {
                    breaches.push(format!("at rest, node {node} has an old entry for {key}"));
                }
            }
        }
        breaches
    }
}
