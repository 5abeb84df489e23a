//! Changes to a key that take time to decide.

use super::Table;
use crate::{Change, ComputeError, Key, Value, load};

impl<K: Key, V: Value> Table<K, V> {
    /// Shows `f` the key's live value, makes the change that `f` decides on, and gives the value
    /// that the key then has. `f` may await, may borrow anything, and need not be `Send`.
    ///
    /// `Ok` means that the change was made. Calls of `compute` on one key take turns, so each sees
    /// the last one's result. No other call waits. If one changes or invalidates this key while `f`
    /// runs, even a `delete` that finds nothing, it wins, and any change but `Keep` fails with
    /// [`Conflict`](ComputeError::Conflict). A call whose turn cannot come, such as one on the same
    /// key from inside `f`, fails with [`Deadlock`](ComputeError::Deadlock).
    ///
    /// An error, a panic or cancelling the call before `f` has ended changes nothing.
    ///
    /// A load, an `expire`, expiry and eviction cause no conflict, but an outage that empties a
    /// linked or following table does. The call counts as no hit, and does not restart idle time.
    /// For a change that needs no `.await`, `update` and `upsert` cost less.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// use ebbcache::{Change, ComputeError, Table};
    /// let seats = Table::new();
    /// let book = || {
    ///     seats.compute("ferry", |free| async move {
    ///         match free {
    ///             Some(0) => Err("sold out"),
    ///             Some(free) => Ok(Change::Set(free - 1)),
    ///             None => Ok(Change::Keep),
    ///         }
    ///     })
    /// };
    /// assert_eq!(book().await, Ok(None));
    /// seats.set("ferry", 1).await;
    /// let sold_out = Err(ComputeError::Failed("sold out"));
    /// assert_eq!(tokio::join!(book(), book()), (Ok(Some(0)), sold_out));
    /// # });
    /// ```
    pub async fn compute<E, F>(
        &self,
        key: K,
        f: impl FnOnce(Option<V>) -> F,
    ) -> Result<Option<V>, ComputeError<E>>
    where
        F: Future<Output = Result<Change<V>, E>>,
    {
        load::compute(&self.engine, &key, f).await
    }
}
