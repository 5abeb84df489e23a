//! What a table is built from.

use std::time::Duration;

use tokio::runtime::Handle;

use super::bytes;
use crate::clock::{NEVER, Tick};
use crate::eviction::{Budget, Share};
use crate::expiry::Rules;
use crate::tags::TagsBy;

type Weigher<K, V> = Box<dyn Fn(&K, &V) -> u64 + Send + Sync>;
type Heap<K, V> = Box<dyn Fn(&K, &V) -> usize + Send + Sync>;
type PinIf<K, V> = Box<dyn Fn(&K, &V) -> bool + Send + Sync>;
pub(super) type ShareOf<K, V> = Box<dyn Fn(&K, &V) -> Share + Send + Sync>;

pub(crate) struct Settings<K, V> {
    pub(crate) name: String,
    pub(crate) rules: Rules<K, V>,
    pub(crate) expiry_workers: usize,
    pub(crate) event_buffer: Option<usize>,
    pub(crate) tracks_access: bool,
    pub(crate) runtime: Option<Handle>,
    pub(crate) max_entries: Option<u64>,
    pub(crate) max_weight: Option<(u64, Weigher<K, V>)>,
    pub(crate) max_bytes: Option<(u64, Heap<K, V>)>,
    pub(crate) pin_if: Option<PinIf<K, V>>,
    pub(crate) tags_by: Option<TagsBy<K, V>>,
    pub(crate) max_concurrent_loads: Option<usize>,
    pub(crate) is_shared: bool,
    pub(crate) is_memoized: bool,
    pub(crate) has_loader: bool,
    pub(crate) has_batch_loader: bool,
    pub(crate) batch_window: Option<Duration>,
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

impl<K: 'static, V: 'static> Settings<K, V> {
    /// `None` if nothing bounds the table, and a later `resize` can take each entry for 1.
    pub(super) fn budget(&self) -> Option<Budget> {
        let max_entries = self.max_entries.filter(|max| *max != u64::MAX);
        if let Some((max, _)) = self.max_bytes {
            let is_off = matches!(self.max_weight, Some((0, _)));
            return Some(Budget::of_bytes(if is_off { 0 } else { max }, max_entries));
        }
        match (&self.max_weight, max_entries) {
            (Some((max, _)), _) => Some(Budget::of_weight(*max, max_entries)),
            (None, None) if self.pin_if.is_none() => None,
            (None, _) => Some(Budget::of_entries(max_entries.unwrap_or(u64::MAX))),
        }
    }

    /// Beside `max_bytes`, an entry counts for whichever bound it takes the larger part of. So both
    /// hold.
    fn take_weigher(&mut self) -> Option<Weigher<K, V>> {
        match (self.max_bytes.take(), self.max_weight.take()) {
            (None, max_weight) => max_weight.map(|(_, weigher)| weigher),
            (Some((_, heap)), None) => {
                Some(Box::new(move |key, value| bytes::of_entry::<K, V>(heap(key, value))))
            }
            (Some((max_bytes, heap)), Some((max_weight, weigher))) => {
                Some(Box::new(move |key, value| {
                    let scaled = u128::from(weigher(key, value).max(1)) * u128::from(max_bytes);
                    let scaled = scaled.div_ceil(max_weight.max(1).into());
                    let bytes = bytes::of_entry::<K, V>(heap(key, value));
                    bytes.max(scaled.try_into().unwrap_or(u64::MAX))
                }))
            }
        }
    }

    /// One closure for these settings, so that a write to a table with none tests only once.
    pub(super) fn take_share_of(&mut self) -> Option<ShareOf<K, V>> {
        let weigher = self.take_weigher();
        let pin_if = self.pin_if.take();
        if weigher.is_none() && pin_if.is_none() {
            return None;
        }
        Some(Box::new(move |key, value| Share {
            weight: weigher.as_ref().map_or(1, |weigher| weigher(key, value).max(1)),
            is_pinned: pin_if.as_ref().is_some_and(|pin_if| pin_if(key, value)),
        }))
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
            max_entries: None,
            max_weight: None,
            max_bytes: None,
            pin_if: None,
            tags_by: None,
            max_concurrent_loads: None,
            is_shared: false,
            is_memoized: false,
            has_loader: false,
            has_batch_loader: false,
            batch_window: None,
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
