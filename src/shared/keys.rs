//! Lists the keys in the store, a page at a time.

use std::sync::Arc;

use futures::{Stream, TryStreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::SharedTable;
use super::codec::Serde;
use super::node::Node;
use super::pacing::Group;
use super::store::{Access, Action, EncodedKey, Read, Request, Response};
use crate::{Error, Key, Value};

impl<K, V> SharedTable<K, V>
where
    K: Key + Serialize + DeserializeOwned,
    V: Value + Serialize + DeserializeOwned,
{
    /// The keys that are live in the store, in no order. It extends no life.
    ///
    /// A key that is live throughout comes at least once. The stream ends after an error. On Redis
    /// it scans the whole database. On SQL it skips keys over 1,024 bytes, with a warning.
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
            let list = Request::quiet(&node.space, Arc::default(), Action::List { cursor });
            let Some(Response::Keys { keys, next }) =
                node.call(vec![list]).await.pop().transpose()?
            else {
                return Ok(None);
            };
            let live = node.live_among(keys).await?;
            let keys = Vec::from_iter(live.iter().filter_map(|key| node.decode_key(key)).map(Ok));
            Ok::<_, Error>(Some((stream::iter(keys), (node, next))))
        });
        Box::pin(pages.try_flatten())
    }
}

impl<K: Key + Serde, V: Value> Node<K, V> {
    /// Only a read knows of debts and lost tags. A large value is fetched only for its tags.
    async fn live_among(&self, keys: Vec<EncodedKey>) -> Result<Vec<EncodedKey>, Error> {
        let (mut live, mut unknown) =
            (Vec::new(), Vec::from_iter(keys.into_iter().map(|key| (key, 0))));
        while !unknown.is_empty() {
            let mut group = Group::default();
            let full = std::iter::from_fn(|| unknown.pop()).find_map(|(key, expected_bytes)| {
                let peek = Action::Read(Read { access: Access::Peek, over: None, expected_bytes });
                let request = Request::quiet(&self.space, key.clone(), peek);
                group.push(request.bytes(), (key, request))
            });
            let (keys, peeks): (Vec<_>, _) =
                full.unwrap_or_else(|| group.take()).into_iter().unzip();
            for (key, answer) in keys.into_iter().zip(self.call(peeks).await) {
                match answer? {
                    Response::Again(size) if self.space.is_tagged => unknown.push((key, size)),
                    Response::Again(_) | Response::Value(_) => live.push(key),
                    _ => {}
                }
            }
        }
        Ok(live)
    }
}
