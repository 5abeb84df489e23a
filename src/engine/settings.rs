//! What a table is built from.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;

use crate::clock::{NEVER, Tick};
use crate::expiry::Rules;
use crate::load_queue::{LoadQueue, Merging};
use crate::tags::TagsBy;

/// Where merging stops unless `max_batch` is set. Some databases take no longer `IN` list.
const MERGED_KEYS: usize = 1_000;

pub(crate) type Weigher<K, V> = Box<dyn Fn(&K, &V) -> u64 + Send + Sync>;

pub(crate) struct Settings<K, V> {
    pub(crate) name: String,
    pub(crate) rules: Rules<K, V>,
    pub(crate) expiry_workers: usize,
    pub(crate) event_buffer: Option<usize>,
    pub(crate) tracks_access: bool,
    pub(crate) runtime: Option<Handle>,
    pub(crate) max: Option<u64>,
    pub(crate) weigher: Option<Weigher<K, V>>,
    pub(crate) tags_by: Option<TagsBy<K, V>>,
    pub(crate) max_concurrent_loads: Option<usize>,
    pub(crate) is_shared: bool,
    pub(crate) has_batch_loader: bool,
    pub(crate) batch_window: Duration,
    pub(crate) loading: LoadSettings,
}

/// `refresh_after` and `stale_if_slow` are off at `NEVER`, and the other spans at 0.
#[derive(Clone, Copy)]
pub(crate) struct LoadSettings {
    pub(crate) timeout: Duration,
    pub(crate) not_found_ttl: Tick,
    pub(crate) error_backoff: Tick,
    pub(crate) stale_if_error: Tick,
    pub(crate) stale_if_slow: Tick,
    pub(crate) refresh_after: Tick,
    pub(crate) max_batch: Option<usize>,
}

impl<K, V> Settings<K, V> {
    /// `None` if no load ever waits.
    pub(super) fn load_queue(&self) -> Option<Arc<LoadQueue>> {
        let merging = (self.has_batch_loader && !self.batch_window.is_zero()).then(|| Merging {
            window: self.batch_window,
            max_keys: self.loading.max_batch.unwrap_or(MERGED_KEYS),
        });
        let turns = self.max_concurrent_loads.or(merging.map(|_| usize::MAX))?;
        Some(LoadQueue::new(turns, merging))
    }
}

impl<K, V> Default for Settings<K, V> {
    fn default() -> Self {
        Self {
            name: String::new(),
            rules: Rules::new(),
            expiry_workers: 4,
            event_buffer: None,
            tracks_access: true,
            runtime: None,
            max: None,
            weigher: None,
            tags_by: None,
            max_concurrent_loads: None,
            is_shared: false,
            has_batch_loader: false,
            batch_window: Duration::from_millis(1),
            loading: LoadSettings {
                timeout: Duration::from_secs(30),
                not_found_ttl: 0,
                error_backoff: 0,
                stale_if_error: 0,
                stale_if_slow: NEVER,
                refresh_after: NEVER,
                max_batch: None,
            },
        }
    }
}
