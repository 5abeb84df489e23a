//! Changes to a key that take time to decide.

use scopeguard::{ScopeGuard, guard};

use super::Table;
use crate::contain::contain;
use crate::{Change, Key, Value};

impl<K: Key, V: Value> Table<K, V> {
    /// Shows `f` the key's live value, makes the change that `f` decides on, and gives the value
    /// that the key then has. `f` may await, may borrow anything, and need not be `Send`.
    ///
    /// Calls of `compute` on one key take turns, so each sees the last one's result. **One on the
    /// same key from inside `f` never returns.** No other call waits. If one writes to the key
    /// while `f` runs, even a `delete` that finds nothing, it wins and the change is dropped.
    ///
    /// An error, a panic or cancelling the call before `f` has ended changes nothing.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// use ebbcache::{Change, Table};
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
    /// assert_eq!(tokio::join!(book(), book()), (Ok(Some(0)), Err("sold out")));
    /// # });
    /// ```
    pub async fn compute<E, F>(
        &self,
        key: K,
        f: impl FnOnce(Option<V>) -> F,
    ) -> Result<Option<V>, E>
    where
        F: Future<Output = Result<Change<V>, E>>,
    {
        let (engine, key) = (&*self.engine, &key);
        let _turn = engine.take_turn(key).await;
        let unfinished = guard((), |()| {
            _ = contain(&engine.name, || engine.end_compute(key, Change::Keep, None))
        });
        let watch = engine.watch_tags();
        let change = f(engine.begin_compute(key)).await?;
        let value = engine.end_compute(key, change, watch.as_ref());
        ScopeGuard::into_inner(unfinished);
        Ok(value)
    }
}
