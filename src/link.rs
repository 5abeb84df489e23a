//! Linked tables: values stay in the process, and invalidations go through a store.
//!
//! 1. The write makes a `Telling`, which holds its encoded key. A call that has only a borrowed key
//!    first rebuilds an owned one from what that key hashes, and checks it with `Eq`.
//! 2. Once the shard is unlocked, the `Telling` puts an `Announcement` in the store's
//!    `LinkBacklog`. One task sends them in order, with one notice on its way at a time.
//! 3. On each other node, the `Feed` applies them in order. A key or a tag is removed as by a local
//!    call, and a whole table by a wipe.

use std::any::Any;
use std::sync::{Arc, Weak};

use futures::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::catch_panic::catch_panic;
use crate::engine::{Engine, Link, LinkScope, Peers};
use crate::remote::{self, Follower};
use crate::store::codec::{self, Serde};
use crate::store::contract::{Token, new_token};
use crate::store::{Announcement, LinkId, Recipient};
use crate::{Builder, Key, Store, Table, Value};

impl<K: Key, V: Value, L> Builder<K, V, L> {
    /// Names the table, and links it with all that are linked under that name on `store`.
    ///
    /// A call that changes a key here then drops that key on the other nodes. `clear` and `retain`
    /// empty their tables, and `invalidate_tag` drops the tag. Loads, inits, evictions and expiry
    /// send nothing. Only keys and tags leave the process, and no call waits for the store.
    ///
    /// A node that cannot prove that it hears the others drops its entries within 3 s, and keeps
    /// new ones for at most 1 s until it can. The [guide](crate::guide::linking) has more.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let store = ebbcache::Store::memory();
    /// let node = || ebbcache::Table::<String, u32>::builder().link(&store, "tides").build();
    /// let (here, there) = (node(), node());
    /// there.get_or_init("dover", || async { 4 }).await;
    /// here.delete("dover").await;
    /// assert_eq!(there.get("dover").await, None);
    /// # });
    /// ```
    ///
    /// Invalidations wait in order, and are repeated until the store has them. Those sent in the 5
    /// s before a failover are sent again. A linked and a shared table of one name do not meet.
    ///
    /// In these cases the other nodes drop the whole table:
    ///
    /// - 100,000 invalidations of this table are waiting. A key or a tag counts once more for each
    ///   128 bytes.
    /// - One has waited for 1 s, behind more than 1,024 others or 64 KiB.
    /// - A key cannot be encoded, or takes over 64 KiB. The first is logged.
    /// - A call borrows a key that this node does not hold, and the key's `Hash` skips a field, or
    ///   has its fields in another order than serde. The first is logged.
    /// - A node has another version of the key's type, or is told of a tag and has no `tags_by`.
    pub fn link(self, store: &Store, name: impl Into<String>) -> Self
    where
        K: Serialize + DeserializeOwned,
    {
        let (store, name) = (store.clone(), name.into());
        let mut builder = self.name(&name);
        builder.link = Some(Box::new(move |table| join(table, store, name)));
        builder
    }
}

fn join<K: Key + Serde, V: Value>(table: &Table<K, V>, store: Store, name: String) {
    let engine = &table.engine;
    let id = LinkId { name: name.into(), origin: new_token() };
    let follower = Follower::new(engine);
    let hearer = Arc::new(Hearer { engine: engine.weak.clone(), follower, origin: id.origin });
    engine.attach(hearer.clone());
    store.hear_links(&id.name, &(hearer as _));

    let peers = Peers {
        link: Arc::new(Teller { store, tables: Arc::new([id]) }),
        encode: |key| codec::encode_key(key).ok(),
        rebuild: codec::rebuild_key,
        has_warned: Default::default(),
    };
    engine.peers.get_or_init(|| Box::new(peers));
}

/// A table's sending end.
struct Teller {
    store: Store,
    /// Just its own table, in the form that an announcement takes.
    tables: Arc<[LinkId]>,
}

impl Link for Teller {
    fn send(&self, scope: LinkScope) {
        self.store.announce(Announcement { tables: self.tables.clone(), scope });
    }

    fn send_together(&self, links: &[Arc<dyn Link>], scope: &LinkScope) {
        let tellers = links.iter().filter_map(|link| (&**link as &dyn Any).downcast_ref::<Self>());
        let mut tellers = Vec::from_iter(tellers);
        while let Some(Self { store, .. }) = tellers.first().copied() {
            let on_it = tellers.extract_if(.., |teller| teller.store.is(store));
            let tables = on_it.flat_map(|teller| teller.tables.iter().cloned()).collect();
            store.announce(Announcement { tables, scope: scope.clone() });
        }
    }

    fn flush(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            if self.store.health().is_ok() {
                // What is not delivered now is repeated.
                _ = self.store.flush().await;
            }
        })
    }
}

/// A table's hearing end.
struct Hearer<K, V> {
    engine: Weak<Engine<K, V>>,
    follower: Follower,
    origin: Token,
}

impl<K: Key + Serde, V: Value> Recipient for Hearer<K, V> {
    fn follower(&self) -> &Follower {
        &self.follower
    }

    fn is_own(&self, origin: Token) -> bool {
        origin == self.origin
    }

    fn is_tagged(&self) -> bool {
        self.engine.upgrade().is_some_and(|engine| engine.tagging.is_some())
    }

    /// A key that does not decode is of another version of the type, and may stand for any here.
    fn drop_encoded_key(&self, encoded: &[u8]) {
        let Some(engine) = self.engine.upgrade() else { return };
        let drop_key = || codec::decode_key(encoded).map(|key| remote::drop_key(&engine, &key));
        if catch_panic(&engine.name, drop_key).flatten().is_none() {
            Follower::drop_all([&self.follower]);
        }
    }
}
