//! What tables need of a store, whether it is in this process or on a server.

use std::sync::Arc;

use futures::future::BoxFuture;

use super::feed::Feed;
use super::invalidation::Invalidation;
use super::request::{EncodedKey, Request, Space};
use super::response::Answer;
use crate::{Error, ErrorKind};

/// A table with this many calls waiting is refused more.
pub(crate) const MAX_CALLS: usize = 65_536;

pub(crate) trait Tier: Send + Sync {
    fn feed(&self) -> &Feed;

    /// One answer for each request. The requests are for one table, and are sent although the
    /// future is dropped, unless they are reads. Changes to one key keep their order.
    fn call(&self, requests: Vec<Request>) -> BoxFuture<'_, Vec<Answer>>;

    /// Removes all of a table's entries and leases, and then sends `notice`.
    fn clear(&self, space: Arc<Space>, notice: Vec<u8>) -> BoxFuture<'_, Result<(), Error>>;

    /// Removes the values that have a tag, and then sends `notice`.
    fn invalidate(
        &self,
        invalidation: Invalidation,
        notice: Vec<u8>,
    ) -> BoxFuture<'_, Result<(), Error>>;

    /// Deletes the key when it can, as it does after a delete that failed.
    fn owe(&self, space: &Arc<Space>, key: EncodedKey);

    /// Whether an `Increment` can win.
    fn can_add(&self) -> bool {
        false
    }

    /// It ends when a claim that has found nothing is worth repeating.
    fn wait_for_reports(&self, space: &Space) -> BoxFuture<'_, ()>;

    fn health(&self) -> Result<(), Error>;

    fn close(&self) -> BoxFuture<'_, ()>;
}

pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Store, "the store is closed")
}

pub(crate) fn overloaded(cause: &str) -> Error {
    Error::new(ErrorKind::Overloaded, format!("the store is overloaded: {cause}"))
}
