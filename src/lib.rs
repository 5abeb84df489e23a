#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![deny(missing_docs)]

mod bounds;
mod builder;
mod cache;
mod clock;
mod contain;
mod engine;
mod entry;
mod error;
mod events;
mod eviction;
mod expiry;
mod hash;
mod load;
mod load_queue;
#[cfg(doctest)]
mod manual;
#[cfg(test)]
mod model;
mod pace;
#[cfg(feature = "metrics")]
mod report;
#[cfg(feature = "shared")]
mod shared;
mod stats;
mod sync;
mod table;
mod tags;
mod tasks;

pub use async_trait::async_trait;
pub use equivalent::Equivalent;

pub use bounds::{Key, Value};
pub use builder::{Builder, NoLoader, WithLoader};
pub use cache::Cache;
pub use engine::Change;
pub use entry::{Entry, Ttl};
pub use error::{BoxError, Error, ErrorKind};
pub use events::{Event, Events};
pub use expiry::Expiry;
pub use load::{BatchLoader, Loader};
#[cfg(feature = "metrics")]
pub use report::report_metrics;
#[cfg(feature = "shared")]
pub use shared::{Credentials, Expirations, SharedTable, Store, StoreBuilder};
pub use stats::{Stats, TableInfo};
pub use table::{Iter, LoadingTable, SyncTable, Table, WeakLoadingTable, WeakTable};
