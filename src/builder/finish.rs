//! What `build` makes of the settings as a whole, whatever their order was.

use super::Builder;
use crate::clock::NEVER;
use crate::{Key, Table, Value};

/// Callers choose a loading table's keys, so with no bound and no expiry it would grow without end.
const LOADED_ENTRIES: u64 = 100_000;

impl<K: Key, V: Value, L> Builder<K, V, L> {
    /// Gives the table, and the loader if there is one.
    pub(crate) fn finish(mut self) -> (Table<K, V>, L) {
        for (setting, needs) in self.unusable_settings() {
            tracing::warn!(table = self.settings.name, "`{setting}` does nothing without {needs}");
        }
        let settings = &mut self.settings;
        let is_weighted = settings.max_weight.is_some() || settings.max_bytes.is_some();
        if (settings.has_loader || settings.is_memoized)
            && !is_weighted
            && !settings.rules.ends_entries()
        {
            settings.max_entries.get_or_insert(LOADED_ENTRIES);
        }
        let table = Table::with_settings(self.settings);
        for connect in self.link.into_iter().chain(self.follows) {
            connect(&table);
        }
        #[cfg(feature = "metrics")]
        crate::monitoring::track(&table);
        (table, self.loader)
    }

    /// The settings that were given and can have no effect, each with what it needs.
    fn unusable_settings(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let (settings, loading) = (&self.settings, &self.settings.loading);
        let lacks_batches = !settings.has_batch_loader;
        let is_local = !settings.is_shared;
        let checks = [
            (
                "stale_if_slow",
                "`stale_if_error`",
                loading.stale_if_slow != NEVER && loading.stale_if_error == 0,
            ),
            (
                "not_found_ttl",
                "a loader",
                loading.not_found_ttl != 0 && !settings.has_loader && is_local,
            ),
            (
                "jitter",
                "a TTL from `expiry` or `expiry_by`",
                settings.rules.jitter > 0.0 && !settings.rules.may_choose_a_ttl(),
            ),
            ("batch_window", "a batch loader", settings.batch_window.is_some() && lacks_batches),
            ("max_batch", "a batch loader", loading.max_batch.is_some() && lacks_batches),
            ("local_ttl", "`build_shared`", self.local_ttl.is_some() && is_local),
            ("report_expirations", "`build_shared`", self.keep_reports_for.is_some() && is_local),
        ];
        checks.into_iter().filter(|check| check.2).map(|(setting, needs, _)| (setting, needs))
    }
}
