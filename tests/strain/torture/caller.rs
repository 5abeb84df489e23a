//! One caller of one table, who reads it, or changes the source and then tells it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use ebbcache::Store;
use fastrand::Rng;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::callers::attempt;
use super::history::{Call, Outcome, Verb};
use super::source::{KEYS_PER_TAG, Source};
use super::tables::{READ_ONLY_NODE, SHAPES, Shape, tag_of};
use crate::fleet::{Node, ms};

/// Hot keys make races, and the rest keep a wrong value for long enough to be seen.
const HOT_KEYS: u32 = 16;

/// A key, and the version that the source has just given it.
type Commit = (u32, u64);

#[derive(Clone, Copy)]
pub enum Role {
    Busy,
    QuietReader,
    /// It makes no reads, whose slow loads would keep it from writing while they run.
    QuietWriter,
}

impl Role {
    fn longest_pause_ms(self) -> u64 {
        match self {
            Self::Busy => 50,
            Self::QuietReader => 100,
            Self::QuietWriter => 300,
        }
    }
}

pub struct Caller {
    pub node: usize,
    /// Its table's place in `SHAPES`.
    pub which: usize,
    pub table: Node,
    pub store: Store,
    pub source: Arc<Source>,
    pub random: Rng,
    pub calls: Vec<Call>,
}

fn keys_of_tag(key: u32) -> Range<u32> {
    let first = key - key % KEYS_PER_TAG;
    first..first + KEYS_PER_TAG
}

impl Caller {
    pub async fn run(mut self, role: Role, stopping: CancellationToken) -> Vec<Call> {
        while !stopping.is_cancelled() {
            match role {
                Role::Busy => self.call_on_busy_keys().await,
                Role::QuietReader => self.read_a_quiet_key().await,
                Role::QuietWriter => self.write_quiet_keys().await,
            }
            sleep(ms(self.random.u64(..role.longest_pause_ms()))).await;
        }
        self.calls
    }

    fn shape(&self) -> &'static Shape {
        &SHAPES[self.which]
    }

    fn has_cleared(&self) -> bool {
        self.calls.iter().any(|call| call.verb == Verb::Clear && call.outcome == Outcome::Done)
    }

    async fn call_on_busy_keys(&mut self) {
        let among = if self.random.bool() { HOT_KEYS } else { self.shape().busy_keys - 4 };
        let first = self.source.busy_keys(self.which).start + self.random.u32(..among);
        let keys = first..first + if self.random.u8(..8) == 0 { 4 } else { 1 };
        match self.random.u8(..20) {
            _ if self.node == READ_ONLY_NODE => self.get(keys).await,
            0 => self.change(Verb::Set, keys).await,
            1 => self.change(Verb::Delete, keys).await,
            2 if self.shape().is_tagged => {
                self.change(Verb::InvalidateTag, keys_of_tag(first)).await;
            }
            _ => self.read(keys).await,
        }
    }

    async fn read_a_quiet_key(&mut self) {
        let keys = self.source.quiet_keys(self.which);
        // Mostly those being written, then those just left, whose repeats are landing, then any.
        let among = match self.random.u8(..8) {
            0 => keys.len() as u32,
            1 | 2 => 16 * KEYS_PER_TAG,
            _ => KEYS_PER_TAG,
        };
        let key = keys.end - 1 - self.random.u32(..among.min(keys.len() as u32));
        self.read(key..key + 1).await;
    }

    async fn write_quiet_keys(&mut self) {
        let all = keys_of_tag(self.source.quiet_keys(self.which).end - 1);
        let key = self.random.u32(all.clone());
        match self.random.u8(..32) {
            // A short run has so few clears that faults could take them all.
            roll if self.shape().is_cleared && (roll == 0 || !self.has_cleared()) => {
                self.change(Verb::Clear, all).await;
            }
            1..4 if self.shape().is_tagged => self.change(Verb::InvalidateTag, all).await,
            4..6 => self.change(Verb::Delete, all).await,
            6..8 => self.change(Verb::Set, all).await,
            8..18 => self.change(Verb::Set, key..key + 1).await,
            _ => self.change(Verb::Delete, key..key + 1).await,
        }
    }

    async fn read(&mut self, keys: Range<u32>) {
        let can_init = !self.shape().has_loader && self.node != READ_ONLY_NODE && keys.len() == 1;
        if can_init && self.random.u8(..4) > 0 {
            self.init(keys.start).await;
        } else {
            self.get(keys).await;
        }
    }

    async fn get(&mut self, keys: Range<u32>) {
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

    async fn init(&mut self, key: u32) {
        let (table, source, start) = (self.table.clone(), self.source.clone(), Instant::now());
        let is_slow = self.random.u8(..10) == 0;
        let verb = if self.random.bool() { Verb::Init } else { Verb::Get };
        let load = async move { source.load(key, is_slow).await };
        let read = async {
            match verb {
                Verb::Init => Ok(table.get_or_init(&key, || load).await),
                _ => table.get_or_load(&key, || async { Ok(load.await) }).await,
            }
        };
        let (outcome, found) = attempt(&mut self.random, read).await;
        self.record(verb, [(key, found.and_then(Result::ok))], start, outcome);
    }

    /// A set that lands late does harm only if its row has changed since, so half of them do.
    async fn change(&mut self, verb: Verb, keys: Range<u32>) {
        if self.commit(verb, keys.clone()).await && self.random.bool() {
            self.commit(Verb::Delete, keys).await;
        }
    }

    /// Changes the rows and tells the table. Says whether a set failed or was cancelled.
    async fn commit(&mut self, mut verb: Verb, keys: Range<u32>) -> bool {
        let (source, has_loader) = (self.source.clone(), self.shape().has_loader);
        let rows = source.rows(keys.clone());
        let turns = rows.iter().map(|row| row.writer.try_lock()).collect::<Result<Vec<_>, _>>();
        let Ok(mut turns) = turns else { return false };
        if verb == Verb::Set && turns.iter().any(|sets| sets.are_barred) {
            verb = Verb::Delete;
        }
        let versions = rows.iter().map(|row| row.version.fetch_add(1, SeqCst) + 1);
        let (commits, start) = (Vec::from_iter(keys.zip(versions)), Instant::now());
        let outcome = self.write(verb, &commits).await;
        let is_stray = verb == Verb::Set && outcome != Outcome::Done;

        // With no loader, a set that fails spares a written value, so it invalidates nothing there.
        let (mut invalidated, mut spared) = (Vec::new(), Vec::new());
        for (commit, sets) in commits.into_iter().zip(&mut turns) {
            let is_spared = is_stray && sets.may_be_stored;
            if is_spared { &mut spared } else { &mut invalidated }.push(commit);
            if !has_loader && (is_stray || outcome == Outcome::Done) {
                sets.may_be_stored = verb == Verb::Set && !is_stray;
                sets.are_barred |= is_stray;
            }
        }
        self.record_write(verb, &invalidated, start, outcome);
        if !spared.is_empty() {
            self.delete_until_done(&spared).await;
        }
        is_stray
    }

    /// A repeat would not do. The set may land after the delete has failed, and then be spared.
    async fn delete_until_done(&mut self, commits: &[Commit]) {
        loop {
            let start = Instant::now();
            let outcome = self.write(Verb::Delete, commits).await;
            self.record_write(Verb::Delete, commits, start, outcome);
            if outcome == Outcome::Done {
                return;
            }
            sleep(ms(50)).await;
        }
    }

    async fn write(&mut self, verb: Verb, commits: &[Commit]) -> Outcome {
        let (table, store) = (&self.table, &self.store);
        let (tag, is_for_all_tables) = (tag_of(commits[0].0), self.random.bool());
        let keys = Vec::from_iter(commits.iter().map(|(key, _)| *key));
        let write = async {
            match (verb, commits) {
                (Verb::Set, &[(key, version)]) => table.set(key, version).await,
                (Verb::Set, _) => table.set_many(commits.to_vec()).await,
                (Verb::InvalidateTag, _) if is_for_all_tables => store.invalidate_tag(&tag).await,
                (Verb::InvalidateTag, _) => table.invalidate_tag(&tag).await,
                (Verb::Clear, _) => table.clear().await,
                (Verb::Delete, [(key, _)]) => table.delete(key).await.map(drop),
                (Verb::Delete, _) => table.delete_many(keys).await.map(drop),
                (Verb::Get | Verb::Init, _) => unreachable!("{verb:?} is no write"),
            }
        };
        attempt(&mut self.random, write).await.0
    }

    fn record_write(&mut self, verb: Verb, commits: &[Commit], start: Instant, outcome: Outcome) {
        let versions = commits.iter().map(|(key, version)| (*key, Some(*version)));
        self.record(verb, versions, start, outcome);
    }

    fn record(
        &mut self,
        verb: Verb,
        versions: impl IntoIterator<Item = (u32, Option<u64>)>,
        start: Instant,
        outcome: Outcome,
    ) {
        let (node, table, span) = (self.node, self.shape().name, start..Instant::now());
        let call =
            |(key, version)| Call { verb, node, table, key, version, span: span.clone(), outcome };
        self.calls.extend(versions.into_iter().map(call));
    }
}
