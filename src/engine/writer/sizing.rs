//! Under `max_bytes`, a writer that has changed its shard sizes it and reports its spare room.

use super::Writer;
use crate::engine::shard::Side;
use crate::hash_tables::{fit, spare_bytes};
use crate::{Key, Value};

impl<K: Key, V: Value> Writer<'_, K, V> {
    #[inline(always)]
    pub(super) fn note_new_length(&mut self) {
        if self.effects.engine.counts_bytes {
            // With the side data locked, it is tidied afterwards.
            self.side();
        }
    }

    pub(super) fn fit_and_report(&mut self) {
        let engine = self.effects.engine;
        let Some((budget, side)) = engine.budget.get().zip(self.side.as_deref_mut()) else {
            return;
        };
        let Side { timers, states, tags, reported_spare, .. } = side;
        fit(&mut self.entries, |(_, slot)| slot.get().hash);
        fit(states, |state| state.hash);
        let of_tags = tags.as_mut().map_or(0, |index| index.fit());
        let spare = spare_bytes(&self.entries) + spare_bytes(states) + timers.bytes() + of_tags;
        budget.report_spare(reported_spare, spare, engine.shards.len());
    }
}
