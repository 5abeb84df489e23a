//! What a shard holds beside its entries. It is used only under the shard's write lock.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use hashbrown::HashTable;

use super::flight::Flight;
use crate::clock::{NEVER, SECOND, Tick};
use crate::eviction::Seat;
use crate::expiry::Timers;
use crate::hash::KeyHash;
use crate::sync::{AtomicBool, AtomicU64, Mutex, MutexGuard};
use crate::{Entry, Error};

/// Timers that were put off are filed this long before the first is due, so that none is late.
const REFILING_LEAD: Tick = 2 * SECOND;

/// A running load's right to store its result. A write revokes it.
pub(super) struct Claim<K, V> {
    pub(super) key: K,
    pub(super) hash: KeyHash,
    pub(super) flight: Arc<Flight<V>>,
}

/// Something remembered about a key, which only loading reads can see.
pub(super) struct Shadow<K, V> {
    pub(super) key: K,
    pub(super) hash: KeyHash,
    pub(super) seat: Seat,
    pub(super) weight: u64,
    pub(super) until: Tick,
    pub(super) memory: Memory<V>,
}

pub(crate) enum Memory<V> {
    NotFound,
    Failed(Error),
    /// The value that expired.
    Stale(Entry<V>),
    /// The live entry's refresh failed, and is not to be tried again yet.
    RefreshFailed,
}

impl<V: Clone> Memory<V> {
    pub(crate) fn not_found(&self) -> Option<()> {
        matches!(self, Self::NotFound).then_some(())
    }

    pub(crate) fn error(&self) -> Option<Error> {
        if let Self::Failed(error) = self { Some(error.clone()) } else { None }
    }

    pub(crate) fn stale(&self) -> Option<Entry<V>> {
        if let Self::Stale(entry) = self { Some(entry.clone()) } else { None }
    }

    pub(crate) fn refresh_failed(&self) -> Option<()> {
        matches!(self, Self::RefreshFailed).then_some(())
    }
}

pub(super) struct Side<K, V> {
    pub(super) timers: Timers,
    pub(super) claims: HashTable<Claim<K, V>>,
    pub(super) shadows: HashTable<Shadow<K, V>>,
}

pub(super) struct SideCell<K, V> {
    /// There may be claims or shadows. While it is clear, an overwrite needs no side data.
    has_load_state: AtomicBool,
    /// Deadlines from this one on have no timers yet. It is `NEVER` while all have.
    unfiled_from: AtomicU64,
    side: OnceLock<Box<Mutex<Side<K, V>>>>,
}

impl<K, V> Default for SideCell<K, V> {
    fn default() -> Self {
        Self {
            has_load_state: AtomicBool::new(false),
            unfiled_from: AtomicU64::new(NEVER),
            side: OnceLock::new(),
        }
    }
}

impl<K, V> SideCell<K, V> {
    #[inline]
    pub(super) fn has_load_state(&self) -> bool {
        self.has_load_state.load(Relaxed)
    }
}

/// Takes the side data's lock on first use. The shard's lock keeps it uncontended.
pub(super) struct LazySide<'a, K, V> {
    cell: &'a SideCell<K, V>,
    guard: Option<MutexGuard<'a, Side<K, V>>>,
}

impl<'a, K, V> LazySide<'a, K, V> {
    #[inline]
    pub(super) fn new(cell: &'a SideCell<K, V>) -> Self {
        Self { cell, guard: None }
    }

    #[inline]
    pub(super) fn get(&mut self) -> &mut Side<K, V> {
        let empty = || {
            let (timers, claims, shadows) = Default::default();
            Box::new(Mutex::new(Side { timers, claims, shadows }))
        };
        self.guard.get_or_insert_with(|| self.cell.side.get_or_init(empty).lock())
    }

    #[inline]
    pub(super) fn if_present(&mut self) -> Option<&mut Side<K, V>> {
        self.cell.side.get().map(|_| self.get())
    }

    #[inline]
    pub(super) fn if_loading(&mut self) -> Option<&mut Side<K, V>> {
        self.cell.has_load_state().then(|| self.get())
    }

    #[inline]
    pub(super) fn unfiled_from(&self) -> Tick {
        self.cell.unfiled_from.load(Relaxed)
    }

    pub(super) fn set_unfiled_from(&mut self, deadline: Tick) {
        self.cell.unfiled_from.store(deadline, Relaxed);
    }

    /// When the expirer must next look at this shard.
    #[inline]
    pub(super) fn next_due(&mut self) -> Tick {
        self.refiling_due().min(self.get().timers.next_due())
    }

    #[inline]
    pub(super) fn refiling_due(&self) -> Tick {
        match self.unfiled_from() {
            NEVER => NEVER,
            first => first - REFILING_LEAD,
        }
    }

    /// Call it after adding or removing a claim or a shadow.
    pub(super) fn note_load_state(&mut self) {
        let side = self.get();
        let any = !side.claims.is_empty() || !side.shadows.is_empty();
        if is_sparse(side.claims.len(), side.claims.capacity()) {
            side.claims.shrink_to(side.claims.len() * 2, |claim| claim.hash.wide());
        }
        if is_sparse(side.shadows.len(), side.shadows.capacity()) {
            side.shadows.shrink_to(side.shadows.len() * 2, |shadow| shadow.hash.wide());
        }
        self.cell.has_load_state.store(any, Relaxed);
    }
}

/// Whether a hash table should shrink. A tiny one is kept, or a key that comes and goes would
/// allocate each time.
#[inline]
pub(super) fn is_sparse(len: usize, capacity: usize) -> bool {
    capacity > 7 && len * 8 < capacity
}
