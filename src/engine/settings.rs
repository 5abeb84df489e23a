//! What a table is built from.

use std::time::Duration;

use tokio::runtime::Handle;

use crate::clock::{NEVER, Tick};
use crate::expiry::Rules;

pub(crate) type Weigher<K, V> = Box<dyn Fn(&K, &V) -> u64 + Send + Sync>;

pub(crate) struct Settings<K, V> {
    pub(crate) name: String,
    pub(crate) rules: Rules<K, V>,
    pub(crate) expiry_workers: usize,
    pub(crate) event_buffer: usize,
    pub(crate) runtime: Option<Handle>,
    pub(crate) max: Option<u64>,
    pub(crate) weigher: Option<Weigher<K, V>>,
    pub(crate) max_concurrent_loads: Option<usize>,
    pub(crate) loading: LoadSettings,
}

/// `refresh_after` is off at `NEVER`, and the other spans at 0.
#[derive(Clone, Copy)]
pub(crate) struct LoadSettings {
    pub(crate) timeout: Duration,
    pub(crate) not_found_ttl: Tick,
    pub(crate) error_backoff: Tick,
    pub(crate) stale_if_error: Tick,
    pub(crate) refresh_after: Tick,
}

impl<K, V> Default for Settings<K, V> {
    fn default() -> Self {
        Self {
            name: String::new(),
            rules: Rules::new(),
            expiry_workers: 4,
            event_buffer: 1_024,
            runtime: None,
            max: None,
            weigher: None,
            max_concurrent_loads: None,
            loading: LoadSettings {
                timeout: Duration::from_secs(30),
                not_found_ttl: 0,
                error_backoff: 0,
                stale_if_error: 0,
                refresh_after: NEVER,
            },
        }
    }
}
