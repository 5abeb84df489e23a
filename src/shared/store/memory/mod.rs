//! The embedded store. It answers at once, so it has no queue and needs no runtime.

mod entries;
mod reports;

use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures::FutureExt;
use futures::future::BoxFuture;

use super::feed::{Feed, Proof};
use super::invalidation::Invalidation;
use super::request::{Action, EncodedKey, Reach, Request, Space};
use super::response::{Answer, Response};
use super::tier::{Tier, closed};
use crate::Error;
use crate::sync::Mutex;
use entries::Entries;

#[derive(Default)]
pub(super) struct Memory {
    /// The lock makes each request atomic.
    entries: Mutex<Entries>,
    feed: Feed,
    is_closed: AtomicBool,
}

impl Memory {
    pub(super) fn new() -> Self {
        let memory = Self::default();
        // Notices are delivered within the write, so none is ever missed.
        memory.feed.set_proof(Proof::Until(None));
        memory
    }

    fn answer(&self, Request { space, key, action, notice }: Request) -> Answer {
        self.health()?;
        let may_lose = matches!(action, Action::Add(_) | Action::Swap(_));
        let response = self.entries.lock().answer(&space, key, action);
        let has_lost = may_lose && matches!(response, Response::Done(false));
        if !notice.is_empty() && !has_lost {
            self.feed.deliver(&notice);
        }
        Ok(response)
    }

    fn finish(&self, request: Request) -> BoxFuture<'_, Result<(), Error>> {
        ready(self.answer(request).map(drop)).boxed()
    }
}

impl Tier for Memory {
    fn feed(&self) -> &Feed {
        &self.feed
    }

    fn call(&self, requests: Vec<Request>) -> BoxFuture<'_, Vec<Answer>> {
        ready(requests.into_iter().map(|request| self.answer(request)).collect()).boxed()
    }

    fn clear(&self, space: Arc<Space>, notice: Vec<u8>) -> BoxFuture<'_, Result<(), Error>> {
        let action = Action::Clear { cursor: Vec::new(), reach: Reach::Any };
        self.finish(Request { space, key: Arc::default(), action, notice })
    }

    fn invalidate(
        &self,
        invalidation: Invalidation,
        notice: Vec<u8>,
    ) -> BoxFuture<'_, Result<(), Error>> {
        let action = Action::Purge { cursor: Vec::new(), reach: Reach::Any };
        self.finish(Request {
            space: invalidation.space,
            key: invalidation.digest.into(),
            action,
            notice,
        })
    }

    fn owe(&self, space: &Arc<Space>, key: EncodedKey) {
        _ = self.answer(Request::repeated_delete(space, key, Reach::Any));
    }

    fn wait_for_reports(&self, space: &Space) -> BoxFuture<'_, ()> {
        self.entries.lock().reports.next_due(space).boxed()
    }

    fn health(&self) -> Result<(), Error> {
        if self.is_closed.load(SeqCst) { Err(closed()) } else { Ok(()) }
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        self.is_closed.store(true, SeqCst);
        self.feed.set_proof(Proof::Closed);
        ready(()).boxed()
    }
}
