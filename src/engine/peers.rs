//! What a linked table knows of the other nodes.

use std::any::Any;
use std::hash::Hasher;
use std::sync::Arc;

use futures::future::BoxFuture;

use crate::sync::AtomicBool;

/// What other nodes are to drop.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum LinkScope {
    /// An encoded key.
    Key(Arc<[u8]>),
    Tag(Arc<str>),
    WholeTable,
}

/// One table's way to the other nodes. Sending never waits or fails.
pub(crate) trait Link: Any + Send + Sync {
    fn send(&self, scope: LinkScope);

    /// Sends one invalidation to each store for all of `links` that are on it.
    fn send_together(&self, links: &[Arc<dyn Link>], scope: &LinkScope);

    /// Waits until a healthy store has what was sent.
    fn flush(&self) -> BoxFuture<'_, ()>;
}

/// Feeds a borrowed key to a hasher, which is the only way to see into it.
type HashKey<'a> = &'a dyn Fn(&mut dyn Hasher);
/// Makes a key that hashes like a borrowed one, and passes the test.
type Rebuild<K> = fn(HashKey<'_>, &dyn Fn(&K) -> bool) -> Option<K>;

pub(crate) struct Peers<K> {
    pub(crate) link: Arc<dyn Link>,
    pub(crate) encode: fn(&K) -> Option<Vec<u8>>,
    pub(crate) rebuild: Rebuild<K>,
    pub(crate) has_warned: AtomicBool,
}
