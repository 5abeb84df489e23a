//! An amount that writers reserve from, and that goes past its limit only if they overdraw it.

use std::sync::atomic::Ordering::SeqCst;

use crossbeam_utils::CachePadded;

use crate::sync::AtomicU64;

#[derive(Default)]
pub(super) struct Quota {
    max: AtomicU64,
    used: CachePadded<AtomicU64>,
}

impl Quota {
    #[inline]
    pub(super) fn max(&self) -> u64 {
        self.max.load(SeqCst)
    }

    /// It may leave more in use than is allowed.
    pub(super) fn set_max(&self, max: u64) {
        self.max.store(max, SeqCst);
    }

    #[inline]
    pub(super) fn used(&self) -> u64 {
        self.used.load(SeqCst)
    }

    #[inline]
    pub(super) fn has_room_for(&self, amount: u64) -> bool {
        self.used().checked_add(amount).is_some_and(|sum| sum <= self.max())
    }

    #[inline]
    pub(super) fn reserve(&self, amount: u64) -> bool {
        let add = |used: u64| used.checked_add(amount).filter(|sum| *sum <= self.max());
        self.used.fetch_update(SeqCst, SeqCst, add).is_ok()
    }

    /// The caller sheds any excess.
    pub(super) fn overdraw(&self, amount: u64) {
        self.used.fetch_add(amount, SeqCst);
    }

    #[inline]
    pub(super) fn free(&self, amount: u64) {
        if amount != 0 {
            self.used.fetch_sub(amount, SeqCst);
        }
    }
}

/// What one writer still needs of a quota.
pub(super) struct Need<'a> {
    quota: &'a Quota,
    amount: u64,
    owed: u64,
}

impl<'a> Need<'a> {
    /// Reserves the amount if there is room for it.
    #[inline]
    pub(super) fn new(quota: &'a Quota, amount: u64) -> Self {
        Self { quota, amount, owed: if quota.reserve(amount) { 0 } else { amount } }
    }

    #[inline]
    pub(super) fn is_met(&self) -> bool {
        self.owed == 0
    }

    #[inline]
    pub(super) fn can_be_met(&self) -> bool {
        self.amount <= self.quota.max()
    }

    /// A victim's amount is handed over directly, so no other writer can take the room, and a full
    /// table's total goes unwritten.
    #[inline]
    pub(super) fn take_over(&mut self, freed: u64) {
        self.quota.free(freed.saturating_sub(self.owed));
        self.owed = self.owed.saturating_sub(freed);
        if self.owed > 0 && self.quota.reserve(self.owed) {
            self.owed = 0;
        }
    }

    /// Frees what it has gathered.
    pub(super) fn give_back(&mut self) {
        self.quota.free(self.amount - self.owed);
        self.owed = self.amount;
    }
}
