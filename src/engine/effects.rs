//! What a write decides under its shard's lock, and does after releasing it.

use std::mem::needs_drop;
use std::sync::atomic::Ordering::SeqCst;

use super::shard::Shard;
use super::{Engine, Slot};
use crate::catch_panic::catch_panic;
use crate::clock::Tick;
use crate::events::{Burst, Origin, PackedEvent, UnsentEvents};
use crate::eviction::{Decision, Decisions, Reservation, Share};
use crate::hash::KeyHash;
use crate::{Error, Key, Value};

/// Evicting more than this for one write is bulk work.
const FEW_VICTIMS: usize = 32;
/// How many of those leave under one hold of a shard's lock, which readers wait for.
const VICTIMS_PER_LOCK: usize = 256;

pub(super) struct Effects<'a, K: Key, V: Value> {
    pub(super) engine: &'a Engine<K, V>,
    pub(super) shard: &'a Shard<K, V>,
    shard_number: usize,
    /// When the write began, which is recent enough for its victims too.
    began: Tick,
    pub(super) wakes_expirer: bool,
    unsent: UnsentEvents,
    pub(super) burst: Burst,
    pub(super) has_excess_tags: bool,
    has_reserved: bool,
    /// The weight of an entry that had no room even with all others evicted, or 0.
    refused_weight: u64,
    decisions: Decisions,
    garbage: Vec<Garbage<K, V>>,
}

/// Its `Drop` is user code, which may look at the table.
#[expect(dead_code, reason = "it is held only to be dropped")]
pub(super) enum Garbage<K, V> {
    Key(K),
    Value(V),
    Stale(Box<Slot<V>>),
    Error(Error),
}

impl<'a, K: Key, V: Value> Effects<'a, K, V> {
    #[inline]
    pub(super) fn new(engine: &'a Engine<K, V>, shard_number: usize, began: Tick) -> Self {
        Self {
            engine,
            shard: &engine.shards[shard_number],
            shard_number,
            began,
            wakes_expirer: false,
            unsent: UnsentEvents::default(),
            burst: Burst::NONE,
            has_excess_tags: false,
            has_reserved: false,
            refused_weight: 0,
            decisions: Decisions::new(),
            garbage: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn is_heard(&self, hash: KeyHash) -> bool {
        self.engine.events.wants(&self.shard.outbox, hash)
    }

    fn origin(&self) -> Origin<'a, K, V> {
        let (shard, outbox) = (self.shard_number, &self.shard.outbox);
        Origin { shard, outbox, burst: self.burst, now: self.began }
    }

    #[inline(never)]
    pub(super) fn announce(&mut self, hash: KeyHash, event: PackedEvent<K, V>) {
        self.engine.events.stage(self.origin(), hash, event, &mut self.unsent);
    }

    #[inline]
    pub(super) fn drop_later(&mut self, garbage: Option<Garbage<K, V>>) {
        if needs_drop::<(K, V)>() || matches!(garbage, Some(Garbage::Error(_))) {
            self.garbage.extend(garbage);
        }
    }

    /// Makes `reservation` one with this share, and says whether that fits in the budget. The
    /// victims leave after the lock.
    #[inline]
    pub(super) fn reserve(
        &mut self,
        reservation: &mut Reservation,
        hash: KeyHash,
        share: Share,
    ) -> bool {
        let Some(budget) = self.engine.budget.get() else { return true };
        if budget.serves(*reservation, share) {
            budget.touch(*reservation);
            return true;
        }
        let is_proven = budget.release(*reservation);
        let admitted = match share.is_pinned {
            true => budget.pin(share.weight),
            false => budget.admit(hash, share.weight, is_proven, &mut self.decisions),
        };
        *reservation = admitted.unwrap_or(Reservation::NONE);
        self.has_reserved = true;
        if admitted.is_none() {
            self.refused_weight = share.weight;
        }
        admitted.is_some()
    }

    /// Puts a reservation first in line to leave, with `extra` weight. It is `NONE` if it has been
    /// chosen already, and this then says no.
    pub(super) fn demote(
        &mut self,
        reservation: &mut Reservation,
        hash: KeyHash,
        extra: u64,
    ) -> bool {
        let Some(budget) = self.engine.budget.get() else { return true };
        let demoted = budget.demote(*reservation, hash, extra);
        *reservation = demoted.unwrap_or(Reservation::NONE);
        self.has_reserved |= extra != 0;
        demoted.is_some()
    }

    #[inline]
    pub(super) fn release(&self, reservation: &mut Reservation) {
        let reservation = std::mem::replace(reservation, Reservation::NONE);
        self.engine.budget.get().map(|budget| budget.release(reservation));
    }

    #[inline]
    fn has_many_victims(&self) -> bool {
        self.decisions.len() > FEW_VICTIMS
            && self.decisions.iter().filter(|decision| decision.is_victim).count() > FEW_VICTIMS
    }

    /// Shard by shard, so that each is in the processor's cache while its victims leave.
    #[cold]
    fn carry_out_in_bulk(&mut self) {
        let (engine, burst) = (self.engine, self.engine.burst());
        let shard_of = |decision: &Decision| engine.shard_of(decision.hash);
        self.decisions.sort_unstable_by_key(shard_of);
        let shards = self.decisions.chunk_by(|a, b| shard_of(a) == shard_of(b));
        for decisions in shards.flat_map(|decisions| decisions.chunks(VICTIMS_PER_LOCK)) {
            let mut writer = engine.write(decisions[0].hash).in_burst(burst);
            decisions.iter().for_each(|decision| writer.carry_out(*decision));
        }
    }

    #[inline(never)]
    fn run(&mut self) {
        let (engine, table) = (self.engine, &*self.engine.name);
        if self.wakes_expirer {
            engine.expirer.wake(&engine.weak, &engine.tasks);
        }
        if self.unsent.is_any() {
            engine.events.send(self.origin(), self.unsent);
        }
        if self.has_many_victims() {
            self.carry_out_in_bulk();
        } else {
            for decision in &self.decisions {
                let shard = engine.shard_of(decision.hash);
                let mut writer = engine.writer(shard, engine.lock(shard, Some(self.began)));
                writer.effects.burst = self.burst;
                writer.carry_out(*decision);
            }
        }
        // A pinned entry leaves an excess. So does a resize, if writers held all its victims.
        if self.has_reserved && engine.resizes_running.load(SeqCst) == 0 {
            engine.shed_after_write();
        }
        if self.refused_weight != 0 && engine.budget.get().is_some_and(|budget| !budget.is_zero()) {
            let weight = self.refused_weight;
            tracing::warn!(table, weight, "evicted an entry heavier than the unpinned budget");
        }
        if self.has_excess_tags {
            tracing::warn!(table, "evicted an entry with over 64 tags, or a tag over 1 KiB");
        }
        while let Some(garbage) = self.garbage.pop() {
            catch_panic(table, || drop(garbage));
        }
    }
}

impl<K: Key, V: Value> Drop for Effects<'_, K, V> {
    #[inline]
    fn drop(&mut self) {
        let has_news = self.wakes_expirer | self.unsent.is_any() | self.has_excess_tags;
        if has_news | self.has_reserved | !self.garbage.is_empty() {
            self.run();
        }
    }
}
