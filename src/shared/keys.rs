//! Lists the keys in the store, a page at a time.

use futures::{Stream, TryStreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::SharedTable;
use super::node::Node;
use super::pacing::CallGroup;
use super::values::Decoded;
use crate::store::codec::{Serde, decode_key};
use crate::store::contract::{EncodedKey, KeyPage, List, Lookup, Read, ReadMode};
use crate::{Error, Key, Value};

impl<K, V> SharedTable<K, V>
where
    K: Key + Serialize + DeserializeOwned,
    V: Value + Serialize + DeserializeOwned,
{
    /// The keys that are live in the store, in no order. It extends no life.
    ///
    /// A key that is live throughout comes at least once. The stream ends after an error. On Redis
    /// it scans the whole database.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// use futures::TryStreamExt;
    /// let builder = ebbcache::Table::<u32, u32>::builder().name("tides");
    /// let table = builder.build_shared(&ebbcache::Store::memory()).await?;
    /// table.set(1, 4).await?;
    /// assert_eq!(table.keys().try_collect::<Vec<_>>().await?, [1]);
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn keys(&self) -> impl Stream<Item = Result<K, Error>> + Send + Unpin + use<K, V> {
        let start = (self.node.clone(), Some(Vec::new()));
        let pages = stream::try_unfold(start, |(node, cursor)| async move {
            let Some(cursor) = cursor else { return Ok(None) };
            let list = List { space: node.space.clone(), cursor };
            let KeyPage { keys, next } = node.call_one(list).await?;
            let keys = node.live_among(keys).await?.into_iter().map(Ok);
            Ok::<_, Error>(Some((stream::iter(keys), (node, next))))
        });
        Box::pin(pages.try_flatten())
    }
}

impl<K: Key + Serde, V: Value + Serde> Node<K, V> {
    /// Only a read knows of pending invalidations and lost tags. A large value is fetched only for
    /// its tags.
    async fn live_among(&self, keys: Vec<EncodedKey>) -> Result<Vec<K>, Error> {
        let mut live = Vec::new();
        // Each with the size that its value is expected to have.
        let mut unknown = Vec::from_iter(keys.into_iter().map(|key| (key, 0)));
        while !unknown.is_empty() {
            let mut group = CallGroup::default();
            while !group.is_full()
                && let Some((key, expected_bytes)) = unknown.pop()
            {
                let entry = self.entry_at(key.clone());
                let peek = Read { entry, mode: ReadMode::Peek, over: None, expected_bytes };
                group.push(key.len() + expected_bytes, (key, peek));
            }
            let (keys, peeks): (Vec<_>, _) = group.take().into_iter().unzip();
            for (encoded, found) in keys.into_iter().zip(self.call(peeks).await) {
                let stored = match found? {
                    Lookup::Again(size) if self.space.is_tagged => {
                        unknown.push((encoded, size));
                        continue;
                    }
                    Lookup::Again(_) => None,
                    Lookup::Value(stored) => Some(stored).filter(|_| self.space.is_tagged),
                    Lookup::Missing | Lookup::Doubted(_) | Lookup::Leased(_) | Lookup::Busy => {
                        continue;
                    }
                };
                let Some(key) = decode_key(&encoded) else {
                    self.note_unreadable::<K>("key");
                    continue;
                };
                if !matches!(stored.map(|it| self.decode(&key, &it)), Some(Decoded::Incomplete(_)))
                {
                    live.push(key);
                }
            }
        }
        Ok(live)
    }
}
