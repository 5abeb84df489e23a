//! Telling the other nodes of a linked table what a write has outdated.
//!
//! A write makes its `Telling` before it takes a lock. So that is dropped, and sent, after the
//! write, with no lock held, and even if the caller's code panics or its future is dropped.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Engine;
use super::peers::{Link, LinkScope, Peers};
use super::shard::is_key;
use crate::catch_panic::catch_panic;
use crate::hash::Query;
use crate::stats::{Counter, Counters};
use crate::tags::MAX_TAG_BYTES;
use crate::{Key, Value};

/// Sends its invalidation when it is dropped.
pub(crate) struct Telling<'a> {
    link: &'a dyn Link,
    counters: &'a Counters,
    scope: Option<LinkScope>,
}

/// For a write that has changed nothing.
pub(super) fn tell_nobody(telling: &mut Option<Telling<'_>>) {
    if let Some(telling) = telling {
        telling.scope = None;
    }
}

impl Drop for Telling<'_> {
    fn drop(&mut self) {
        if let Some(scope) = self.scope.take() {
            self.counters.add(Counter::InvalidationsSent, 1);
            self.link.send(scope);
        }
    }
}

/// Each gives `None` for a table that is not linked.
impl<K: Key, V: Value> Engine<K, V> {
    #[inline]
    pub(crate) fn will_tell_of(&self, key: &K) -> Option<Telling<'_>> {
        let peers = self.peers.get()?;
        self.will_tell(self.scope_of(peers, || (peers.encode)(key)))
    }

    #[inline]
    pub(super) fn will_tell_of_query(&self, key: impl Query<K>) -> Option<Telling<'_>> {
        let peers = self.peers.get()?;
        self.will_tell(self.scope_of(peers, || (peers.encode)(&self.own_key(peers, key)?)))
    }

    pub(super) fn will_tell_of_tag(&self, tag: &str) -> Option<Telling<'_>> {
        self.link_for_tag(tag)?;
        self.will_tell(LinkScope::Tag(tag.into()))
    }

    pub(super) fn will_tell(&self, scope: LinkScope) -> Option<Telling<'_>> {
        let link = &*self.peers.get()?.link;
        Some(Telling { link, counters: &self.counters, scope: Some(scope) })
    }

    /// It is also `None` if no entry could have this tag.
    pub(super) fn link_for_tag(&self, tag: &str) -> Option<&Arc<dyn Link>> {
        let may_be_had = self.tagging.is_some() && tag.len() <= MAX_TAG_BYTES;
        self.peers.get().filter(|_| may_be_had).map(|peers| &peers.link)
    }

    #[cold]
    fn scope_of(&self, peers: &Peers<K>, encode: impl FnOnce() -> Option<Vec<u8>>) -> LinkScope {
        if let Some(encoded) = catch_panic(&self.name, encode).flatten() {
            return LinkScope::Key(encoded.into());
        }
        if !peers.has_warned.swap(true, Relaxed) {
            let table = &*self.name;
            tracing::warn!(table, "a key cannot be encoded; other nodes drop the whole table");
        }
        LinkScope::WholeTable
    }

    /// A call such as `delete` has only a borrowed form of its key, which serde cannot be given.
    fn own_key(&self, peers: &Peers<K>, key: impl Query<K>) -> Option<K> {
        let rebuilt = (peers.rebuild)(&|mut hasher| key.hash(&mut hasher), &|own| key.is(own));
        rebuilt.or_else(|| {
            let hash = self.hash(key);
            let entries = self.read_shard(self.shard_of(hash));
            entries.get(hash.wide(), is_key(hash, key)).map(|(held, _)| held.clone())
        })
    }
}
