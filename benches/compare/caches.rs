//! One face for every cache. All use the same hasher, and those that have expiry use it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use ebbcache::{Expiry, Key, LoadingTable, Table, Value};
use foldhash::fast::RandomState;
use foyer_memory::{CacheBuilder, S3FifoConfig};
use quick_cache::UnitWeighter;

pub const TTL: Duration = Duration::from_secs(600);

pub type Moka<K, V> = moka::future::Cache<K, V, RandomState>;
pub type Quick<K, V> = Arc<quick_cache::sync::Cache<K, V, UnitWeighter, RandomState>>;
pub type Foyer<K, V> = foyer_memory::Cache<K, V, RandomState>;
pub type Bare<K, V> = Arc<DashMap<K, V, RandomState>>;

/// What a user of quick_cache writes to get expiry: each value has a deadline, which a read checks.
#[derive(Clone)]
pub struct TimedQuick<K, V>(pub Quick<K, (V, Instant)>);

pub trait Cache<K, V>: Clone + Send + Sync + 'static {
    fn read(&self, key: &K) -> impl Future<Output = Option<V>> + Send;
    fn write(&self, key: K, value: V) -> impl Future<Output = ()> + Send;
}

pub fn ours<K: Key, V: Value>(capacity: u64, expiry: impl Into<Expiry>) -> Table<K, V> {
    Table::builder().max_entries(capacity).expiry(expiry).build()
}

pub fn untracked<K: Key, V: Value>(capacity: u64, expiry: Expiry) -> Table<K, V> {
    Table::builder().max_entries(capacity).expiry(expiry).track_access(false).build()
}

pub fn moka<K: Key, V: Value>(capacity: u64, idle: bool) -> Moka<K, V> {
    let builder = moka::future::Cache::builder().max_capacity(capacity);
    let builder = if idle { builder.time_to_idle(TTL) } else { builder.time_to_live(TTL) };
    builder.build_with_hasher(RandomState::default())
}

pub fn quick<K: Key, V: Value>(capacity: u64) -> Quick<K, V> {
    let (hasher, lifecycle) = Default::default();
    Arc::new(quick_cache::sync::Cache::with(
        capacity as usize,
        capacity,
        UnitWeighter,
        hasher,
        lifecycle,
    ))
}

pub fn foyer<K: Key, V: Value>(capacity: u64) -> Foyer<K, V> {
    let builder = CacheBuilder::new(capacity as usize).with_shards(64);
    builder
        .with_eviction_config(S3FifoConfig::default())
        .with_hash_builder(RandomState::default())
        .build()
}

pub fn bare<K: Key, V: Value>() -> Bare<K, V> {
    Arc::new(DashMap::with_hasher_and_shard_amount(RandomState::default(), 128))
}

macro_rules! cache {
    ($cache:ident, |$this:ident, $key:ident, $value:ident| $read:expr, $write:expr) => {
        impl<K: Key, V: Value> Cache<K, V> for $cache<K, V> {
            #[inline]
            async fn read(&self, $key: &K) -> Option<V> {
                let $this = self;
                $read
            }

            #[inline]
            async fn write(&self, $key: K, $value: V) {
                let $this = self;
                $write;
            }
        }
    };
}

cache!(Table, |c, key, value| c.get(key).await, c.set(key, value).await);
cache!(LoadingTable, |c, key, value| c.get(key).await.ok()?, c.set(key, value).await);
cache!(Moka, |c, key, value| c.get(key).await, c.insert(key, value).await);
cache!(Quick, |c, key, value| c.get(key), c.insert(key, value));
cache!(
    TimedQuick,
    |c, key, value| c.0.get(key).filter(|(_, end)| Instant::now() < *end).map(|(value, _)| value),
    c.0.insert(key, (value, Instant::now() + TTL))
);
cache!(Foyer, |c, key, value| c.get(key).map(|entry| entry.value().clone()), c.insert(key, value));
cache!(Bare, |c, key, value| c.get(key).map(|value| value.clone()), c.insert(key, value));
