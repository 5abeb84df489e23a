//! Calls a caller's closure only once its load is needed. The closure may borrow, so it cannot go
//! to the load's task.

use tokio::sync::oneshot;

use super::loader::{Load, UserLoader, make_load};
use crate::{BoxError, Key, Value};

/// Dropping it calls the closure and hands its future over, so a load outlives its caller.
pub(crate) struct Handover<V, M, F>
where
    M: FnOnce() -> F,
    F: Future<Output = Result<Option<V>, BoxError>> + Send + 'static,
{
    pending: Option<(M, oneshot::Sender<Load<V>>)>,
}

impl<V: Value, M, F> Handover<V, M, F>
where
    M: FnOnce() -> F,
    F: Future<Output = Result<Option<V>, BoxError>> + Send + 'static,
{
    /// The loader sends on `ask` when it is called.
    pub(crate) fn new<K: Key>(
        make: Option<M>,
        ask: oneshot::Sender<()>,
    ) -> (UserLoader<K, V>, Self) {
        let (give, given) = oneshot::channel::<Load<V>>();
        let load = async {
            _ = ask.send(());
            given.await?.await
        };
        (UserLoader::once(Some(|| load)), Self { pending: make.map(|make| (make, give)) })
    }

    pub(crate) fn withhold(mut self) {
        self.pending = None;
    }
}

impl<V, M, F> Drop for Handover<V, M, F>
where
    M: FnOnce() -> F,
    F: Future<Output = Result<Option<V>, BoxError>> + Send + 'static,
{
    fn drop(&mut self) {
        if let Some((make, give)) = self.pending.take() {
            _ = give.send(make_load(make));
        }
    }
}
