//! What tables need of a store, whether it is in this process or on a server.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::announcement::Announcement;
use super::contract::{
    Announce, Clear, Conclude, Cursor, Delete, EntryId, Invalidation, Logged, Operation, Purge,
    Reach, Request, Response, Space, Target, new_token, unanswered,
};
use super::feed::Feed;
use crate::{Error, ErrorKind};

pub(super) trait Submit: Send + Sync {
    /// The requests are of one kind and for one table. A tier queues them at once, and changes to
    /// one key keep their order. All but sets are sent even if the future is dropped.
    fn submit(&self, requests: Vec<Request>) -> BoxFuture<'_, Vec<Result<Response, Error>>>;
}

pub(super) trait Tier: Submit {
    fn feed(&self) -> &Feed;

    /// Makes the invalidation as soon as the store lets it. Until then, reads come back as doubted
    /// where they find a value that it will remove.
    fn invalidate_later(&self, invalidation: Invalidation, reach: Reach);

    /// Sends it as soon as the store lets it, after those that came before.
    fn announce(&self, announcement: Announcement);

    /// It ends once the store has all that was left to `invalidate_later` or `announce` before.
    fn flush(&self) -> BoxFuture<'_, Result<(), Error>>;

    /// Whether an `Increment` can win.
    fn can_add(&self) -> bool {
        false
    }

    /// It ends when a `Checkout` that has found nothing is worth repeating.
    fn wait_for_reports(&self, space: &Space) -> BoxFuture<'_, ()>;

    /// It ends once the feed has delivered the notice of every write that ended before the call.
    fn catch_up(&self) -> BoxFuture<'_, Result<(), Error>>;

    /// A call that has waited this long for its turn is refused.
    fn longest_wait(&self) -> Duration;

    fn health(&self) -> Result<(), Error>;

    fn close(&self) -> BoxFuture<'_, Result<(), Error>>;
}

/// A `submit` that gives each operation's own output.
pub(super) fn call<O: Operation>(
    store: &dyn Submit,
    operations: Vec<O>,
) -> impl Future<Output = Vec<Result<O::Output, Error>>> + Send {
    let typed = |response: Result<_, _>| O::output_of(response?).ok_or_else(unanswered);
    let responses = store.submit(operations.into_iter().map(Into::into).collect());
    responses.map(move |responses| responses.into_iter().map(typed).collect())
}

pub(super) async fn call_one<O: Operation>(
    store: &dyn Submit,
    operation: O,
) -> Result<O::Output, Error> {
    call(store, vec![operation]).await.pop().unwrap_or_else(|| Err(unanswered()))
}

/// Removes the values, in as many steps as that takes, and then sends the notice.
pub(super) async fn invalidate(
    store: &dyn Submit,
    invalidation: Invalidation,
    reach: Reach,
    notice: Vec<u8>,
) -> Result<(), Error> {
    let Invalidation { space, target } = invalidation;
    match target {
        Target::Key(key) => {
            let delete = Delete { entry: EntryId { space, key }, reach, undo: None, notice };
            call_one(store, delete).await.map(drop)
        }
        Target::Tag(digest, _) => {
            let logged = Logged { digest, table: space.table.clone(), owner: new_token() };
            purge(store, &space, &logged, reach).await?;
            let was_under_way = call_one(store, Conclude { space, logged, notice }).await?;
            if was_under_way { Ok(()) } else { Err(log_was_lost()) }
        }
        Target::WholeTable => {
            let mut next = Some(Cursor::new());
            while let Some(cursor) = next {
                next = call_one(store, Clear { space: space.clone(), reach, cursor }).await?;
            }
            call_one(store, Announce { space, notice }).await
        }
    }
}

/// Removes the values that have a tag, and leaves it under way.
pub(super) async fn purge(
    store: &dyn Submit,
    space: &Arc<Space>,
    logged: &Logged,
    reach: Reach,
) -> Result<(), Error> {
    let mut next = Some(Cursor::new());
    while let Some(cursor) = next {
        let space = space.clone();
        next = call_one(store, Purge { space, logged: logged.clone(), reach, cursor }).await?;
    }
    Ok(())
}

pub(super) fn log_was_lost() -> Error {
    Error::new(ErrorKind::Store, "the store is full, and has evicted its log of invalidated tags")
}
