//! A table's debts: the deletes and the clear that failed, and that the node is to repeat.

use std::collections::{BTreeMap, HashMap};

use tokio::time::Instant;

use crate::shared::store::request::{EncodedKey, Reach, Space};

pub(super) const MAX_KEYS: usize = 100_000;
/// Debts that are repaid at once, so that they leave room for calls.
pub(super) const REPAYMENTS: usize = 500;

#[derive(Clone, Copy)]
struct Debt {
    /// Of the call that failed. Only a call with this number or a later one pays it.
    number: u64,
    reach: Reach,
}

#[derive(Default)]
pub(super) struct Debts {
    keys: HashMap<EncodedKey, Debt>,
    by_number: BTreeMap<u64, EncodedKey>,
    table: Option<Debt>,
    has_forgotten: bool,
}

impl Debts {
    pub(super) fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.table.is_none()
    }

    /// With no key, it is for the whole table.
    pub(super) fn add(&mut self, space: &Space, key: Option<EncodedKey>, number: u64) {
        // With no loader, a later value may be a login or a lock that has no other home.
        let reach =
            if space.has_loader { Reach::Any } else { Reach::WrittenBefore(Instant::now()) };
        let Some(key) = key else { return self.table = Some(Debt { number, reach }) };
        if self.keys.get(&key).is_some_and(|debt| debt.number >= number) {
            return;
        }
        self.pay(&key, number);
        self.keys.insert(key.clone(), Debt { number, reach });
        self.by_number.insert(number, key);
        if self.keys.len() > MAX_KEYS {
            self.overflow(space);
        }
    }

    fn overflow(&mut self, space: &Space) {
        let table = &*space.table;
        if space.has_loader {
            tracing::warn!(table, "over {MAX_KEYS} deletes have failed; the table will be cleared");
            let numbers = self.by_number.keys().copied().chain(self.table.map(|debt| debt.number));
            let table = numbers.max().map(|number| Debt { number, reach: Reach::Any });
            *self = Self { table, ..Self::default() };
        } else if let Some((_, oldest)) = self.by_number.pop_first() {
            self.keys.remove(&oldest);
            if !std::mem::replace(&mut self.has_forgotten, true) {
                tracing::error!(
                    table,
                    "over {MAX_KEYS} deletes have failed; forgetting the oldest"
                );
            }
        }
    }

    pub(super) fn pay(&mut self, key: &EncodedKey, number: u64) {
        if let Some(debt) = self.keys.get(key).filter(|debt| debt.number <= number) {
            self.by_number.remove(&debt.number);
            self.keys.remove(key);
        }
    }

    pub(super) fn pay_table(&mut self, number: u64) {
        self.table.take_if(|debt| debt.number <= number);
    }

    pub(super) fn covering(&self, key: &EncodedKey) -> Option<Reach> {
        self.keys.get(key).map(|debt| debt.reach).max(self.of_table())
    }

    pub(super) fn of_table(&self) -> Option<Reach> {
        self.table.map(|debt| debt.reach)
    }

    /// The oldest first.
    pub(super) fn of_keys(&self) -> impl Iterator<Item = (&EncodedKey, Reach)> {
        self.by_number.values().filter_map(|key| Some((key, self.keys.get(key)?.reach)))
    }
}
