//! A cache for async services on Tokio, built not to serve an old or wrong value. A slow load never
//! undoes an invalidation, and entries expire on time. A table can follow PostgreSQL's commits, and
//! several processes can link or share their tables through Redis or PostgreSQL.
//!
//! **Start with the [guide].** It has the [guarantees](guide::guarantees), and every
//! [feature, setting and error](guide::settings).
//!
//! ```
//! use ebbcache::Table;
//! use std::time::Duration;
//!
//! #[tokio::main]
//! async fn main() -> Result<(), ebbcache::Error> {
//!     let names = Table::builder()
//!         .expiry(Duration::from_secs(300))
//!         .max_entries(10_000)
//!         .loader_fn(|id: u64| async move { Ok(Some(format!("user {id}"))) })
//!         .build();
//!     assert_eq!(names.get(&7).await?.as_deref(), Some("user 7"));
//!     // After you have changed the row:
//!     names.delete(&7).await;
//!     Ok(())
//! }
//! ```
//!
//! # Where to start
//!
//! | To | See |
//! |---|---|
//! | keep values in memory | [`Table`], and its settings on [`Builder`] |
//! | make them expire | [`Expiry`] |
//! | run your own code on a miss, as moka's `try_get_with` does | [`Table::get_or_try_init`] |
//! | load in code that does not fit in a closure | [`Table::get_or_claim`] |
//! | cache a function's results | `#[memoize]`, with the `macros` feature |
//! | bound its memory | [`Builder::max_bytes`] |
//! | have the table fetch what it misses | [`Builder::loader_fn`], [`LoadingTable`] |
//! | hear of changes, as moka's eviction listener does | [`Table::subscribe_filtered`], [`Event`] |
//! | call it from code that is not async | [`Table::sync`] |
//! | drop entries when their rows change, with no `delete` | `Builder::follow` and `Database`, with the `postgres` feature |
//! | make a `delete` reach other processes | `Builder::link` and `Store`, with the `redis` or `postgres` feature |
//! | share a table between processes | `SharedTable` and `Store`, with the `redis` or `postgres` feature |
//!
//! If you [come from moka](guide::moving), its `Cache` is our [`Table`]. Search these pages for one
//! of its methods, such as `invalidate`, to find ours.
//!
//! # Words that these pages use
//!
//! | Word | Means |
//! |---|---|
//! | *live* | An entry is live until it expires or is removed. |
//! | *look* | A read that counts nothing and extends no life, such as [`Table::peek`]. |
//! | *expirer* | The task that removes a table's expired entries. |
//! | *budget* | The most entries, bytes or weight that a table holds. |
//! | *load* | One fetch of a missing value. A *loader* runs it in a task (read-through), and an *init* in the caller (cache-aside). |
//! | *revoke* | A write revokes, or *beats*, its key's running load, so the table does not keep that value. |
//! | *stale* | An expired value that answers because its load failed or is slow. |
//! | *store* | The server that holds a shared table, or joins linked ones. |
//! | *node*, *fleet* | One process that uses a store or follows a database, and all of them. |
//! | *copy* | A stored entry, as a node keeps it in memory. The copies are L1, and the store is L2. |
//! | *feed* | The connection over which a node hears of other nodes' writes. |
//! | *lease* | A node's right to load a key, while the others wait. |

#![forbid(unsafe_code)]
#![deny(missing_docs)]

#[cfg(feature = "shared")]
mod backoff;
mod bounds;
mod builder;
mod cache;
mod catch_panic;
mod clock;
#[cfg(feature = "postgres")]
mod database;
mod engine;
mod entry;
mod error;
mod events;
mod eviction;
mod expiry;
#[cfg(doc)]
pub mod guide;
mod hash;
mod hash_tables;
#[cfg(feature = "shared")]
mod link;
mod load;
#[cfg(feature = "macros")]
mod memo;
#[cfg(test)]
mod model;
#[cfg(feature = "metrics")]
mod monitoring;
mod pace;
#[cfg(feature = "shared")]
mod remote;
#[cfg(feature = "shared")]
mod shared;
mod stalls;
mod stats;
#[cfg(feature = "shared")]
mod store;
mod sync;
mod table;
mod table_handle;
mod tags;
mod tasks;

pub use async_trait::async_trait;
#[cfg(feature = "macros")]
#[doc = include_str!("memo/memoize.md")]
pub use ebbcache_macros::memoize;
pub use equivalent::Equivalent;

#[cfg(feature = "macros")]
#[doc(hidden)]
pub mod __memo {
    pub use crate::memo::*;
}

pub use bounds::{Key, Value};
pub use builder::{Builder, NoLoader, WithLoader};
pub use cache::Cache;
#[cfg(feature = "postgres")]
pub use database::{Database, DatabaseBuilder, Outdated, Row, Rows};
pub use engine::{Change, ComputeError};
pub use entry::{Entry, Ttl};
pub use error::{BoxError, Error, ErrorKind};
pub use events::{Event, Events};
pub use expiry::Expiry;
pub use load::{BatchLoader, Claim, Loader};
#[cfg(feature = "metrics")]
pub use monitoring::report_metrics;
// The compiler quotes this line to a user who has turned on none of them.
#[cfg(any(feature = "redis", feature = "postgres", feature = "shared"))]
pub use shared::{Copies, Expirations, SharedTable, WeakSharedTable};
pub use stats::{Stats, TableInfo};
#[cfg(any(feature = "redis", feature = "postgres", feature = "shared"))]
pub use store::{Credentials, Store, StoreBuilder};
pub use table::{Iter, LoadingTable, SyncTable, Table, WeakLoadingTable, WeakTable};
pub use table_handle::TableHandle;
