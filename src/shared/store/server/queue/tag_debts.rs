//! The invalidations of tags that failed, and that the node is to repeat.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::debts::{MAX_KEYS, REPAYMENTS};
use crate::shared::codec::Envelope;
use crate::shared::store::invalidation::{Invalidation, logged_name, names_reaching};
use crate::shared::store::request::Space;
use crate::shared::store::response::Stored;

struct Debt {
    number: u64,
    failed: Instant,
    /// It stays for a while, for the sake of reads that were under way.
    paid: Option<Instant>,
}

#[derive(Default)]
pub(super) struct TagDebts {
    by_name: HashMap<Vec<u8>, Debt>,
    unpaid: BTreeMap<u64, Invalidation>,
    has_forgotten: bool,
}

fn name(invalidation: &Invalidation) -> Vec<u8> {
    logged_name(&invalidation.digest, &invalidation.space.table)
}

impl TagDebts {
    pub(super) fn is_empty(&self) -> bool {
        self.unpaid.is_empty()
    }

    /// Gives a table that is to be cleared, since its oldest debt had to make room.
    pub(super) fn add(&mut self, invalidation: Invalidation, number: u64) -> Option<Arc<Space>> {
        let debt = Debt { number, failed: Instant::now(), paid: None };
        self.by_name.insert(name(&invalidation), debt).map(|old| self.unpaid.remove(&old.number));
        self.unpaid.insert(number, invalidation);
        let (_, oldest) = (self.unpaid.len() > MAX_KEYS).then(|| self.unpaid.pop_first())??;
        self.by_name.remove(&name(&oldest));
        if !oldest.space.has_loader && !std::mem::replace(&mut self.has_forgotten, true) {
            tracing::error!(
                "over {MAX_KEYS} tags are still to be invalidated; forgetting the oldest"
            );
        }
        Some(oldest.space).filter(|space| space.has_loader)
    }

    /// An invalidation that `began` at that number has succeeded.
    pub(super) fn pay(&mut self, invalidation: &Invalidation, began: u64) {
        if let Some(debt) = self.by_name.get_mut(&name(invalidation))
            && debt.number <= began
            && self.unpaid.remove(&debt.number).is_some()
        {
            debt.paid = Some(Instant::now());
        }
    }

    pub(super) fn drop_those_paid(&mut self, ago: Duration) {
        if self.by_name.len() > self.unpaid.len() {
            self.by_name.retain(|_, debt| debt.paid.is_none_or(|paid| paid.elapsed() < ago));
        }
    }

    /// The oldest, each with the time of its failure.
    pub(super) fn repayments(&self) -> Vec<(Invalidation, Instant)> {
        let dated = |it: &Invalidation| Some((it.clone(), self.by_name.get(&name(it))?.failed));
        self.unpaid.values().take(REPAYMENTS).filter_map(dated).collect()
    }

    /// Whether a read that was sent at `sent` has found a value that was owed an invalidation.
    pub(super) fn covers(&self, space: &Space, stored: &Stored, sent: Instant) -> bool {
        let covers = |debt: &Debt| {
            // Redis gives ages in whole milliseconds.
            let is_older = stored.age.as_millis() >= (sent - debt.failed).as_millis();
            debt.paid.is_none_or(|paid| sent <= paid)
                && (is_older || Envelope::open(&stored.bytes).is_some_and(|it| it.is_reloadable))
        };
        !self.by_name.is_empty()
            && names_reaching(space, &stored.bytes)
                .any(|name| self.by_name.get(&name).is_some_and(covers))
    }
}
