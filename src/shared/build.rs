//! Building a table on a store.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Copies;
use super::node::Node;
use crate::builder::{Builder, WithLoader};
use crate::load::UserLoader;
use crate::{Error, Key, SharedTable, Store, Value, clock};

const DEFAULT_LOCAL_TTL: Duration = Duration::from_secs(60);

impl<K, V> Builder<K, V>
where
    K: Key + Serialize + DeserializeOwned,
    V: Value + Serialize + DeserializeOwned,
{
    /// Builds a table that shares its entries with all of the same name on `store`. The budget
    /// applies to this node's copies.
    ///
    /// Keys and values are stored through serde, as MessagePack. A call fails with `Codec` if its
    /// key or value would read back as another. Two versions of a type can run side by side:
    /// the [guide](crate::guide::sharing#two-versions-of-your-types) says what each sees.
    ///
    /// It fails with `Config` unless the name is 1 to 255 bytes, or after [`link`](Self::link) or
    /// `follow`. It never waits, so it cannot be cancelled midway.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// use ebbcache::{Store, Table};
    /// let builder = Table::<String, u32>::builder().name("tides").max_entries(10_000);
    /// let table = builder.build_shared(&Store::memory()).await?;
    /// table.set("dover".into(), 4).await?;
    /// assert_eq!(table.get("dover").await?, Some(4));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn build_shared(self, store: &Store) -> Result<SharedTable<K, V>, Error> {
        self.share(store, |_| None)
    }
}

impl<K, V> Builder<K, V, WithLoader<K, V>>
where
    K: Key + Serialize + DeserializeOwned,
    V: Value + Serialize + DeserializeOwned,
{
    /// Builds a shared table that loads what the store misses. It fails as the one without a
    /// loader does.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Table::builder().name("squares");
    /// let builder = builder.loader_fn(|n: u32| async move { Ok(Some(n * n)) });
    /// let table = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// assert_eq!(table.get(&3).await?, Some(9));
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn build_shared(self, store: &Store) -> Result<SharedTable<K, V>, Error> {
        self.share(store, |WithLoader(loader)| Some(loader))
    }
}

impl<K: Key + Serialize + DeserializeOwned, V: Value, L> Builder<K, V, L> {
    fn share(
        mut self,
        store: &Store,
        loader: fn(L) -> Option<UserLoader<K, V>>,
    ) -> Result<SharedTable<K, V>, Error> {
        if self.link.is_some() || !self.follows.is_empty() {
            let name = &self.settings.name;
            let setting = if self.link.is_some() { "link" } else { "follow" };
            let cause =
                format!("`{name}` has `{setting}`, so finish it with `build`, not `build_shared`");
            return Err(Error::config(cause));
        }
        self.settings.rules.longest_life = clock::span(self.local_ttl.unwrap_or(DEFAULT_LOCAL_TTL));
        self.settings.is_shared = true;
        let keep_reports_for = self.keep_reports_for;
        let (table, state) = self.finish();
        let node = Node::join(&table, store, loader(state), keep_reports_for)?;
        Ok(SharedTable { node, copies: Copies { table } })
    }
}
