//! Refreshes of entries that this node has no copy of, as with a `local_ttl` of zero.
//!
//! The table tracks a refresh beside the copy. With no copy, it is tracked here, so that reads go
//! on being answered by the store, and start only one refresh between them.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use crate::load::{Purpose, Source};
use crate::sync::Mutex;
use crate::table::Core;
use crate::{Key, Value};

/// The encoded keys that are being refreshed, or are resting after a failure.
#[derive(Default)]
pub(super) struct UncopiedRefreshes(Arc<Mutex<HashSet<Vec<u8>>>>);

impl UncopiedRefreshes {
    pub(super) fn start<K: Key, V: Value>(
        &self,
        core: &Core<K, V>,
        key: &K,
        encoded: &[u8],
        source: impl Source<K, V>,
    ) {
        let Some(runtime) = core.tasks.runtime() else { return };
        if !self.0.lock().insert(encoded.into()) {
            return;
        }
        // Frees the key however the task ends.
        let turn = scopeguard::guard((self.0.clone(), encoded.to_vec()), |(keys, key)| {
            keys.lock().remove(&key);
        });
        let (refresh, ticket) = core.unclaimed(key.clone());
        source.start(core, vec![ticket], Purpose::Background);
        let rest = Duration::from_micros(core.loading.refresh_pause());
        core.tasks.spawn(&runtime, async move {
            if refresh.outcome().await.fresh().is_err() {
                tokio::time::sleep(rest).await;
            }
            drop(turn);
        });
    }
}
