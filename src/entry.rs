//! What a look at an entry shows.

use std::time::Duration;

use tokio::time::Instant;

/// A copy of a value and of what the table knew about it at that moment.
///
/// ```
/// # tokio_test::block_on(async {
/// let table = ebbcache::Table::new();
/// table.set("tide", 4).await;
/// table.get("tide").await;
/// let entry = table.peek("tide").unwrap();
/// assert_eq!((entry.value, entry.hits, entry.expires_at), (4, 1, None));
/// # });
/// ```
///
/// | Call | Fixed deadline | Idle time | `created` and `hits` |
/// |---|---|---|---|
/// | `set`, `set_with` | new | restarts | new |
/// | `update`, `upsert` | kept | restarts | kept |
/// | `expire` | new, from now | restarts if it sets an idle limit | kept |
/// | `get`, `touch` | kept | restarts | one more hit |
/// | `peek`, `contains`, `ttl`, `iter` | kept | kept | kept |
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry<V> {
    /// The value.
    pub value: V,
    /// When it was set or loaded, to the millisecond.
    pub created: Instant,
    /// When it was last read, touched or updated, to 10 ms.
    pub accessed: Instant,
    /// Reads and touches: exact up to 1,024, and an unbiased estimate above. This and `accessed`
    /// depend on [`track_access`](crate::Builder::track_access).
    pub hits: u64,
    /// Its idle limit.
    pub idle: Option<Duration>,
    /// Its fixed deadline, which no access moves.
    pub deadline: Option<Instant>,
    /// When it expires, if it is not accessed again.
    pub expires_at: Option<Instant>,
    /// Whether it was served past its deadline: see
    /// [`stale_if_error`](crate::Builder::stale_if_error).
    pub stale: bool,
}

/// How long a live entry has left.
///
/// ```
/// # tokio_test::block_on(async {
/// use ebbcache::{Table, Ttl};
/// let table = Table::new();
/// table.set("tide", 4).await;
/// assert_eq!(table.ttl("tide"), Some(Ttl::Never));
/// # });
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ttl {
    /// It has no deadline.
    Never,
    /// It expires after this long, if it is not accessed again.
    In(Duration),
}
