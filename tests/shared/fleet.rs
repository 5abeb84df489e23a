//! Several nodes on one store, over one source.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use ebbcache::{
    BoxError, Builder, Key, Loader, LoadingTable, SharedTable, Store, Table, Value, async_trait,
};
use futures::future::try_join_all;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::sleep;

pub use crate::waiting::{eventually, ms};

pub type Node = SharedTable<u32, u64>;

pub const HOUR: Duration = Duration::from_secs(3_600);

/// A source whose every key has the value `version`. A load reads it, then waits at a gate.
#[derive(Clone)]
pub struct Source {
    pub version: Arc<AtomicU64>,
    calls: Arc<AtomicU64>,
    pub is_open: watch::Sender<bool>,
}

impl Source {
    pub fn new(is_open: bool) -> Self {
        Self {
            version: Arc::new(1.into()),
            calls: Arc::default(),
            is_open: watch::Sender::new(is_open),
        }
    }

    pub fn calls(&self) -> u64 {
        self.calls.load(SeqCst)
    }

    pub async fn called(&self, times: u64) {
        eventually(async || self.calls() >= times).await;
    }
}

#[async_trait]
impl Loader<u32, u64> for Source {
    async fn load(&self, _: &u32) -> Result<Option<u64>, BoxError> {
        let version = self.version.load(SeqCst);
        self.calls.fetch_add(1, SeqCst);
        self.is_open.subscribe().wait_for(|is_open| *is_open).await?;
        tokio::task::yield_now().await;
        match version {
            0 => Ok(None),
            u64::MAX => Err("the source is down".into()),
            _ => Ok(Some(version)),
        }
    }
}

/// Three connections to a store, and the name of a table on it.
#[derive(Clone)]
pub struct Fleet {
    pub stores: Vec<Store>,
    pub name: String,
}

impl Fleet {
    pub fn new(stores: Vec<Store>) -> Self {
        Self { stores, name: "rows".into() }
    }

    pub fn builder<K: Key, V: Value>(&self) -> Builder<K, V> {
        Table::builder().name(&self.name)
    }

    pub async fn table<K, V>(&self, node: usize) -> SharedTable<K, V>
    where
        K: Key + Serialize + DeserializeOwned,
        V: Value + Serialize + DeserializeOwned,
    {
        self.builder().build_shared(&self.stores[node]).await.unwrap()
    }

    pub async fn node(&self, node: usize) -> Node {
        self.table(node).await
    }

    /// A value's last digit is its tag.
    pub fn tagging(&self) -> Builder<u32, u64> {
        self.builder().tags_by(|_, value: &u64| [(value % 10).to_string()])
    }

    pub async fn tagged(&self, node: usize) -> Node {
        self.tagging().build_shared(&self.stores[node]).await.unwrap()
    }

    pub async fn pair(&self) -> (Node, Node) {
        (self.table(0).await, self.table(1).await)
    }

    pub async fn loading(&self, node: usize, source: &Source) -> Node {
        self.builder().loader(source.clone()).build_shared(&self.stores[node]).await.unwrap()
    }

    pub fn linking<K, V: Value>(&self, node: usize) -> Builder<K, V>
    where
        K: Key + Serialize + DeserializeOwned,
    {
        Table::builder().link(&self.stores[node], &self.name)
    }

    pub fn linked(&self, node: usize, source: &Source) -> LoadingTable<u32, u64> {
        self.linking(node).loader(source.clone()).build()
    }

    /// Waits until every node has heard what any has sent.
    pub async fn settle(&self) {
        try_join_all(self.stores.iter().map(Store::flush)).await.unwrap();
        try_join_all(self.stores.iter().map(Store::catch_up)).await.unwrap();
    }

    /// What the store holds, read by a node with no copies.
    pub async fn stored(&self, key: u32) -> Option<u64> {
        self.node(2).await.get(&key).await.unwrap()
    }
}

/// Reads until the node holds a copy that no notice on its way will remove.
pub async fn copy(node: &Node, key: u32) -> Option<u64> {
    let is_settled = async || {
        node.get(&key).await.unwrap();
        sleep(ms(150)).await;
        node.local().contains(&key)
    };
    eventually(is_settled).await;
    node.get(&key).await.unwrap()
}

/// Stores an entry as an init does, which tells no other node.
pub async fn fill<K: Key, V: Value>(table: &Table<K, V>, key: K, value: V) {
    table.get_or_init(&key, || async { value }).await;
    assert!(table.contains(&key));
}

/// Those of the keys that the node finds.
pub async fn found(node: &Node, keys: std::ops::RangeInclusive<u32>) -> Vec<u32> {
    let found = node.get_many(keys.clone()).await.unwrap();
    keys.filter(|key| found.contains_key(key)).collect()
}
