//! What a write decides under its shard's lock, and does after releasing it.

use std::mem::needs_drop;
use std::sync::atomic::Ordering::SeqCst;

use smallvec::SmallVec;

use super::Engine;
use super::shard::Shard;
use crate::contain::contain;
use crate::eviction::{Seat, Victims};
use crate::hash::KeyHash;
use crate::{Event, Key, Value};

pub(super) struct Effects<'a, K: Key, V: Value> {
    pub(super) engine: &'a Engine<K, V>,
    pub(super) shard: &'a Shard<K, V>,
    /// `None` for most overwrites, which then pay for nothing here.
    pub(super) chores: Option<(Chores, Garbage<K, V>)>,
}

#[derive(Default)]
pub(super) struct Chores {
    has_events: bool,
    pub(super) wakes_expirer: bool,
    has_admitted: bool,
    too_heavy: Option<u64>,
    victims: Victims,
}

/// Keys, values and other things whose `Drop` is user code, which may look at the table.
type Garbage<K, V> = (SmallVec<[K; 1]>, SmallVec<[V; 1]>, Vec<Box<dyn Send>>);

impl<K: Key, V: Value> Effects<'_, K, V> {
    #[inline]
    pub(super) fn chores(&mut self) -> &mut Chores {
        &mut self.chores.get_or_insert_default().0
    }

    #[inline]
    pub(super) fn is_heard(&self, hash: KeyHash) -> bool {
        self.engine.events.wants(&self.shard.outbox, hash)
    }

    #[inline(never)]
    pub(super) fn announce(&mut self, hash: KeyHash, event: Event<K, V>) {
        self.shard.outbox().stage(hash, event);
        self.chores().has_events = true;
    }

    #[inline]
    pub(super) fn drop_later(&mut self, key: Option<K>, value: Option<V>) {
        if needs_drop::<(K, V)>() {
            let (_, (keys, values, _)) = self.chores.get_or_insert_default();
            keys.extend(key);
            values.extend(value);
        }
    }

    pub(super) fn drop_part_later(&mut self, part: Option<impl Send + 'static>) {
        if let Some(part) = part {
            let (_, (_, _, others)) = self.chores.get_or_insert_default();
            others.push(Box::new(part));
        }
    }

    /// Makes `seat` one of this weight, and says whether that fits in the budget. The victims
    /// leave after the lock.
    #[inline]
    pub(super) fn reseat(&mut self, seat: &mut Seat, hash: KeyHash, weight: u64) -> bool {
        let Some(budget) = self.engine.budget.get() else { return true };
        if budget.weight_of(*seat) == weight {
            budget.touch(*seat);
            return true;
        }
        let (proven, chores) = (budget.release(*seat), self.chores());
        let admitted = budget.admit(hash, weight, proven, &mut chores.victims);
        *seat = admitted.unwrap_or(Seat::NONE);
        chores.has_admitted = true;
        chores.too_heavy = admitted.map_or(Some(weight), |_| chores.too_heavy);
        admitted.is_some()
    }

    #[inline]
    pub(super) fn unseat(&self, seat: &mut Seat) {
        let seat = std::mem::replace(seat, Seat::NONE);
        self.engine.budget.get().map(|budget| budget.release(seat));
    }

    #[inline(never)]
    fn run(&mut self) {
        let engine = self.engine;
        let Some((chores, (keys, values, others))) = &mut self.chores else { return };
        if chores.wakes_expirer {
            engine.expirer.wake(&engine.weak, &engine.tasks);
        }
        if chores.has_events {
            engine.events.flush(self.shard.outbox());
        }
        for victim in &chores.victims {
            engine.write(victim.hash).evict(*victim);
        }
        // A resize ends early if writers held all its victims, and they then shed the excess.
        if chores.has_admitted && engine.resizes_running.load(SeqCst) == 0 {
            engine.shed(usize::MAX);
        }
        let table = &*engine.name;
        if let Some(weight) = chores.too_heavy {
            tracing::warn!(table, weight, "evicted an entry heavier than the budget");
        }
        drop_each(table, || keys.pop());
        drop_each(table, || values.pop());
        drop_each(table, || others.pop());
    }
}

fn drop_each<T>(table: &str, next: impl FnMut() -> Option<T>) {
    std::iter::from_fn(next).for_each(|item| _ = contain(table, || drop(item)));
}

impl<K: Key, V: Value> Drop for Effects<'_, K, V> {
    #[inline]
    fn drop(&mut self) {
        if self.chores.is_some() {
            self.run();
        }
    }
}
