//! What a write decides under its shard's lock, and does after releasing it.

use std::mem::needs_drop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::SeqCst;

use smallvec::SmallVec;

use crate::contain::contain;
use crate::eviction::{Seat, Victims};
use crate::expiry::Metadata;
use crate::hash::KeyHash;
use crate::table::core::{Core, Slot};
use crate::{Event, Key, Value};

/// Things whose `Drop` is user code.
pub(super) enum Litter<K, V> {
    Key(K),
    Value(V),
    LoadState(Box<dyn Send>),
}

impl<K, V> Litter<K, V> {
    fn dispose(self) {
        match self {
            Self::Key(key) => drop(key),
            Self::Value(value) => drop(value),
            Self::LoadState(state) => drop(state),
        }
    }
}

pub(super) struct Aftermath<'a, K: Key, V: Value> {
    pub(super) core: &'a Core<K, V>,
    pub(super) shard: usize,
    /// `None` for most overwrites, which then pay for nothing here.
    chores: Option<Chores<K, V>>,
}

struct Chores<K, V> {
    flush_events: bool,
    wake_expirer: bool,
    admitted: bool,
    too_heavy: Option<u64>,
    victims: Victims,
    litter: SmallVec<[Litter<K, V>; 2]>,
}

impl<'a, K: Key, V: Value> Aftermath<'a, K, V> {
    #[inline]
    pub(super) fn new(core: &'a Core<K, V>, shard: usize) -> Self {
        Self { core, shard, chores: None }
    }

    #[inline]
    fn chores(&mut self) -> &mut Chores<K, V> {
        self.chores.get_or_insert_with(|| Chores {
            flush_events: false,
            wake_expirer: false,
            admitted: false,
            too_heavy: None,
            victims: Victims::new(),
            litter: SmallVec::new(),
        })
    }

    #[inline]
    pub(super) fn is_heard(&self, hash: KeyHash) -> bool {
        self.core.events.wants(self.shard, hash)
    }

    pub(super) fn announce(&mut self, hash: KeyHash, event: Event<K, V>) {
        self.core.events.stage(self.shard, hash, event);
        self.chores().flush_events = true;
    }

    /// Gives `value` back.
    #[inline(never)]
    pub(super) fn announce_added(
        &mut self,
        hash: KeyHash,
        key: &K,
        value: V,
        meta: &Metadata,
    ) -> V {
        let (value, (key, copy)) = self.holding(value, |value| (key.clone(), value.clone()));
        self.announce(hash, Event::Added { key, entry: meta.describe(copy, &self.core.clock) });
        value
    }

    #[inline(never)]
    pub(super) fn announce_replaced(&mut self, key: &K, old: &Slot<V>, value: &V, meta: &Metadata) {
        let (hash, key) = (old.hash, key.clone());
        let (copy, old) = self.holding(value.clone(), |_| old.value.clone());
        let entry = meta.describe(copy, &self.core.clock);
        self.announce(hash, Event::Replaced { key, entry, old });
    }

    /// If `clone` panics, `value` is dropped after the lock, since its `Drop` may look at the table.
    fn holding<T>(&mut self, value: V, clone: impl FnOnce(&V) -> T) -> (V, T) {
        match catch_unwind(AssertUnwindSafe(|| clone(&value))) {
            Ok(copy) => (value, copy),
            Err(panic) => {
                self.drop_later(Litter::Value(value));
                resume_unwind(panic)
            }
        }
    }

    pub(super) fn wake_expirer(&mut self) {
        self.chores().wake_expirer = true;
    }

    #[inline]
    pub(super) fn drop_later(&mut self, litter: Litter<K, V>) {
        match litter {
            Litter::Key(_) if !needs_drop::<K>() => {}
            Litter::Value(_) if !needs_drop::<V>() => {}
            _ => self.chores().litter.push(litter),
        }
    }

    /// Finds room in the budget. The victims leave once the lock is released.
    #[inline]
    pub(super) fn admit(&mut self, hash: KeyHash, weight: u64, proven: bool) -> Seat {
        let Some(budget) = self.core.budget.get() else { return Seat::NONE };
        let chores = self.chores();
        chores.admitted = true;
        budget.admit(hash, weight, proven, &mut chores.victims).unwrap_or_else(|| {
            chores.too_heavy = Some(weight);
            Seat::DOOMED
        })
    }

    #[inline]
    pub(super) fn release(&self, seat: Seat) {
        if let Some(budget) = self.core.budget.get() {
            budget.release(seat);
        }
    }

    #[inline(never)]
    fn run(&mut self) {
        let (core, shard) = (self.core, self.shard);
        let chores = self.chores();
        if chores.wake_expirer || core.expirer.is_missing() {
            core.expirer.wake(&core.weak, &core.tasks);
        }
        if chores.flush_events {
            core.events.flush(shard);
        }
        for victim in &chores.victims {
            core.evict(*victim);
        }
        // A resize ends early if writers held all its victims, and they then shed the excess.
        if chores.admitted && !core.resizing.load(SeqCst) {
            core.shed(usize::MAX);
        }
        if let Some(weight) = chores.too_heavy {
            tracing::warn!(table = &*core.name, weight, "evicted an entry heavier than the budget");
        }
        while let Some(litter) = chores.litter.pop() {
            contain(&core.name, || litter.dispose());
        }
    }
}

impl<K: Key, V: Value> Drop for Aftermath<'_, K, V> {
    #[inline]
    fn drop(&mut self) {
        if self.chores.is_some() || self.core.expirer.is_missing() {
            self.run();
        }
    }
}
