//! Reads that run the caller's own code on a miss.

use std::borrow::Borrow;
use std::convert::{Infallible, identity};
use std::future::ready;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use futures::FutureExt;

use super::{SyncTable, Table};
use crate::load::{Init, Pass, Reader, sure};
use crate::{Claim, Key, Value};

impl<K: Key, V: Value> Table<K, V> {
    /// The key's live value, or else the one that `init` gives, which is then stored. `init` runs
    /// inside this call, so it may borrow anything and need not be `Send`.
    ///
    /// Callers that miss together share one init, or a loader's load. A write to the key beats
    /// it: they get its value, and the table does not keep that. An init that asks for its own
    /// key runs the inner init, whose value is not stored.
    ///
    /// Cancelling the call drops its init. One waiting caller then takes over with its own, as it
    /// does after a panic, or after [`load_timeout`](crate::Builder::load_timeout).
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let (lengths, word) = (ebbcache::Table::<String, usize>::new(), String::from("tide"));
    /// assert_eq!(lengths.get_or_init(&word, || async { word.len() }).await, 4);
    /// assert_eq!(lengths.get_or_init(&word, || async { 0 }).await, 4);
    /// # });
    /// ```
    #[inline]
    #[doc(alias("get_with", "get_with_by_ref"))]
    pub fn get_or_init<Q, F>(&self, key: &Q, init: impl FnOnce() -> F) -> impl Future<Output = V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ToOwned<Owned: Into<K>> + ?Sized,
        F: Future<Output = V>,
    {
        let reader = Reader::new(&self.engine, Init::<Infallible, false>(PhantomData));
        reader.read_or_init(key, || async { Ok(init().await) }, sure)
    }

    /// A [`get_or_init`](Self::get_or_init) that may fail. The error is not cached.
    ///
    /// The callers that waited for this init get the same error, which is why it is in an `Arc`.
    /// One that has another error type cannot return it, and runs its own init instead.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let numbers = ebbcache::Table::<String, u8>::new();
    /// let parse = |text| numbers.get_or_try_init(text, move || async move { str::parse(text) });
    /// assert_eq!(parse("4").await, Ok(4));
    /// assert_eq!(*parse("400").await.unwrap_err().kind(), std::num::IntErrorKind::PosOverflow);
    /// # });
    /// ```
    ///
    /// The table cannot run an init in the background, so the builder's settings work a little
    /// differently:
    ///
    /// - `load_timeout` does not drop the init. After that long a caller that waits starts its own
    ///   load, and the first value answers the others. A refresh that takes this long is not
    ///   stored.
    /// - Under `refresh_after`, one caller reloads an old entry, and the others get the old value
    ///   at once. If the reload fails, that caller gets the old value too, and nobody tries again
    ///   for 1 s.
    /// - Under `stale_if_error`, an expired value answers when the init fails. Under
    ///   `stale_if_slow`, only the callers that wait get it.
    /// - Under `error_backoff`, no init runs after a failure for as long as an expired value can
    ///   answer.
    /// - `not_found_ttl` and `max_concurrent_loads` have no effect.
    ///
    /// If the compiler says that a captured variable cannot escape an `FnMut` closure, write the
    /// closure inside the call, or as `async || { … }`.
    #[inline]
    #[doc(alias("try_get_with", "try_get_with_by_ref", "optionally_get_with"))]
    pub fn get_or_try_init<Q, E, F>(
        &self,
        key: &Q,
        init: impl FnOnce() -> F,
    ) -> impl Future<Output = Result<V, Arc<E>>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ToOwned<Owned: Into<K>> + ?Sized,
        F: Future<Output = Result<V, E>>,
        E: Send + Sync + 'static,
    {
        Reader::new(&self.engine, Init::<E, false>(PhantomData)).read_or_init(key, init, identity)
    }

    /// The key's live value, or else a [`Claim`]: your turn to load it. It is a
    /// [`get_or_init`](Self::get_or_init) for code that does not fit in a closure, and the same
    /// settings apply. Unlike `get` and then `set`, it cannot store a value that has been
    /// invalidated meanwhile.
    ///
    /// While another caller holds the key's claim, it waits for that caller's value, for up to
    /// [`load_timeout`](crate::Builder::load_timeout). So does a call from the holder itself.
    /// Cancelling it has no effect.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let tides = ebbcache::Table::<String, u32>::new();
    /// let height = match tides.get_or_claim("dover").await {
    ///     Ok(height) => height,
    ///     Err(claim) => {
    ///         let height = 4; // Your query.
    ///         claim.fill(height).await;
    ///         height
    ///     }
    /// };
    /// assert_eq!(tides.get_or_claim("dover").await.ok(), Some(height));
    /// # });
    /// ```
    #[inline]
    #[doc(alias("get_value_or_guard", "get_value_or_guard_async"))]
    pub fn get_or_claim<Q>(&self, key: &Q) -> impl Future<Output = Result<V, Claim<K, V>>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ToOwned<Owned: Into<K>> + ?Sized,
    {
        Reader::new(&self.engine, Init::<Pass, false>(PhantomData)).read_or_claim(key)
    }
}

impl<K: Key, V: Value> SyncTable<'_, K, V> {
    /// The key's live value, or else the one that `init` gives: see [`Table::get_or_init`].
    ///
    /// Threads that miss together share one init, which runs outside every lock. They never wait
    /// for an async load, which might need their thread: they revoke it, and run `init`.
    ///
    /// ```
    /// let numbers = ebbcache::Table::<String, u8>::new();
    /// assert_eq!(numbers.sync().get_or_init("four", || 4), 4);
    /// assert_eq!(numbers.sync().get_or_init("four", || 0), 4);
    /// ```
    #[inline]
    pub fn get_or_init<Q>(&self, key: &Q, init: impl FnOnce() -> V) -> V
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        sure(self.get_or_try_init(key, || Ok(init())))
    }

    /// A [`get_or_init`](Self::get_or_init) that may fail: see [`Table::get_or_try_init`].
    ///
    /// ```
    /// let numbers = ebbcache::Table::<String, u8>::new();
    /// assert_eq!(numbers.sync().get_or_try_init("4", || "4".parse()), Ok(4));
    /// assert!(numbers.sync().get_or_try_init("five", || "five".parse()).is_err());
    /// ```
    #[inline]
    pub fn get_or_try_init<Q, E>(
        &self,
        key: &Q,
        init: impl FnOnce() -> Result<V, E>,
    ) -> Result<V, Arc<E>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
        E: Send + Sync + 'static,
    {
        let reader = Reader::new(self.engine, Init::<E, true>(PhantomData));
        let read = reader.read_or_init(key, || ready(init()), identity);
        read.now_or_never().expect("a sync read blocks where an async one is pending")
    }
}
