//! What a `Cache` needs of the tables that it holds.

use std::any::Any;

use futures::future::BoxFuture;

use crate::{Error, Table};

/// A table that a [`Cache`](crate::Cache) can hold: a [`Table`], a
/// [`LoadingTable`](crate::LoadingTable), a `SharedTable`, or a type of your own that has
/// `AsRef<Table>`.
///
/// ```
/// fn add(table: &impl ebbcache::TableHandle<u32, u32>) -> Result<(), ebbcache::Error> {
///     ebbcache::Cache::new().add(table)
/// }
/// assert!(add(&ebbcache::Table::builder().name("tides").build()).is_ok());
/// ```
pub trait TableHandle<K, V>: Clone + Send + Sync + 'static {
    #[doc(hidden)]
    fn parts(&self) -> TableParts<K, V>;
}

/// Nothing outside this crate can make or open one, which seals `TableHandle`.
pub struct TableParts<K, V> {
    /// For a shared table, its copies.
    pub(crate) table: Table<K, V>,
    pub(crate) shared: Option<Box<dyn SharedTags>>,
}

/// A shared table's place in its store.
pub(crate) trait SharedTags: Any + Send + Sync {
    /// One invalidation in all of `tables`, of which this is one. If the future is dropped, even
    /// before it is polled, the invalidation is repeated.
    fn invalidate_in_all<'a>(
        &self,
        tables: &[&dyn SharedTags],
        tag: &'a str,
    ) -> BoxFuture<'a, Result<(), Error>>;
}

impl<K, V, T: AsRef<Table<K, V>> + Clone + Send + Sync + 'static> TableHandle<K, V> for T {
    fn parts(&self) -> TableParts<K, V> {
        TableParts { table: self.as_ref().clone(), shared: None }
    }
}
