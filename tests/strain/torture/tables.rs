//! The tables that the callers use.

use std::sync::Arc;

use ebbcache::{Builder, Store, Table};

use super::source::{BUSY_KEYS, KEYS_PER_TAG, Source};
use super::{LOAD_TIMEOUT, NODES};
use crate::fleet::{HOUR, Node};

/// It has no loader and never writes, so no refusal tells it of a failover.
pub const READ_ONLY_NODE: usize = NODES - 1;

pub struct Shape {
    /// It ends in "rows", which is how the deployment finds the table's leases.
    pub name: &'static str,
    /// Without one, the callers fill it with inits.
    pub has_loader: bool,
    pub is_tagged: bool,
    pub busy_keys: u32,
    /// On each node.
    pub busy_callers: usize,
    /// A clear covers up every wrong value, so most tables get none.
    pub is_cleared: bool,
}

const ROWS: Shape = Shape {
    name: "rows",
    has_loader: true,
    is_tagged: false,
    busy_keys: BUSY_KEYS,
    busy_callers: 9,
    is_cleared: false,
};
const INITS: Shape =
    Shape { name: "init rows", has_loader: false, busy_keys: 200, busy_callers: 3, ..ROWS };
const CLEARED: Shape =
    Shape { name: "cleared rows", busy_keys: 0, busy_callers: 0, is_cleared: true, ..ROWS };

pub const SHAPES: [Shape; 6] = [
    ROWS,
    Shape { name: "tagged rows", is_tagged: true, ..ROWS },
    INITS,
    Shape { name: "tagged init rows", is_tagged: true, ..INITS },
    CLEARED,
    Shape { name: "cleared init rows", has_loader: false, ..CLEARED },
];

pub fn tag_of(key: u32) -> String {
    (key / KEYS_PER_TAG).to_string()
}

impl Shape {
    fn builder(&self) -> Builder<u32, u64> {
        let builder = Table::builder().name(self.name).expiry(HOUR).load_timeout(LOAD_TIMEOUT);
        if self.is_tagged { builder.tags_by(|key, _| [tag_of(*key)]) } else { builder }
    }

    pub async fn without_loader(&self, store: &Store) -> Node {
        self.builder().build_shared(store).await.unwrap()
    }

    pub async fn on(&self, node: usize, store: &Store, source: Arc<Source>) -> Node {
        if node == READ_ONLY_NODE || !self.has_loader {
            return self.without_loader(store).await;
        }
        let load = move |key| {
            let version = source.load(key, false);
            async { Ok(Some(version.await)) }
        };
        self.builder().loader_fn(load).build_shared(store).await.unwrap()
    }
}
