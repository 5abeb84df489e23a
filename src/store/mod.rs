//! The store that nodes share, and the back ends behind it.

mod address;
mod announcement;
mod builder;
#[cfg(any(feature = "redis", feature = "postgres"))]
mod client;
pub(crate) mod codec;
pub(crate) mod contract;
mod feed;
mod handle;
mod invalidations;
mod memory;
mod names;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "redis")]
mod redis;
#[cfg(all(test, feature = "redis", feature = "postgres"))]
mod tests;
mod tier;
#[cfg(any(feature = "redis", feature = "postgres"))]
mod tls;

#[cfg(feature = "postgres")]
pub(crate) use address::normalize as normalize_url;
pub(crate) use announcement::{Announcement, LinkId};
pub use builder::StoreBuilder;
pub use contract::Credentials;
pub(crate) use feed::Recipient;
pub(crate) use handle::EndsAtClose;
pub use handle::Store;
pub(crate) use invalidations::invalidate_tag_in;
#[cfg(feature = "postgres")]
pub(crate) use postgres::{Dialer, SqlConnection, check_schema_name, describe, quote};
