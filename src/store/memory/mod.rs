//! The embedded store. It answers at once, so it has no queue and needs no runtime.

mod entries;
mod record;
mod reports;

use std::future::ready;
use std::iter::once;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::announcement::{self, Announcement};
use super::contract::{
    Answers, Batch, Invalidation, Reach, Request, Response, Space, closed, new_token, unanswered,
};
use super::feed::Feed;
use super::tier::{self, Submit, Tier};
use crate::Error;
use crate::remote::Proof;
use crate::sync::Mutex;
use entries::MemoryEntries;

#[derive(Default)]
pub(super) struct Memory {
    /// The lock makes each request atomic.
    entries: Mutex<MemoryEntries>,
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

    fn respond(&self, request: Request) -> Result<Response, Error> {
        self.health()?;
        let mut entries = self.entries.lock();
        let answers = answer(&mut entries, Batch::of(request.kind(), once(&request)));
        let notices = std::mem::take(&mut entries.notices);
        // A notice runs user code, which may call the store.
        drop(entries);
        for notice in notices {
            self.feed.deliver(&notice).into_iter().flatten().for_each(drop);
        }
        answers.into_replies().pop().ok_or_else(unanswered)?.map_err(|fault| fault.error)
    }
}

fn answer(entries: &mut MemoryEntries, batch: Batch<'_>) -> Answers {
    match batch {
        Batch::Read(all) => all.answer(all.iter().map(|read| entries.read(read))),
        Batch::Fill(all) => all.answer(all.iter().map(|fill| entries.fill(fill))),
        Batch::Hold(all) => all.answer(all.iter().map(|hold| entries.hold(hold))),
        Batch::Set(all) => all.answer(all.iter().map(|set| entries.set(&set.0))),
        Batch::Add(all) => all.answer(all.iter().map(|add| entries.add(&add.0))),
        Batch::Create(all) => all.answer(all.iter().map(|create| entries.create(&create.0))),
        Batch::Swap(all) => all.answer(all.iter().map(|swap| entries.swap(swap))),
        Batch::Increment(all) => all.answer_each(None),
        Batch::Expire(all) => all.answer(all.iter().map(|expire| entries.expire(expire))),
        Batch::Delete(all) => all.answer(all.iter().map(|delete| entries.delete(delete))),
        Batch::Clear(all) => all.answer(all.iter().map(|clear| entries.clear(clear))),
        Batch::Purge(all) => all.answer(all.iter().map(|purge| entries.purge(purge))),
        Batch::Conclude(all) => all.answer(all.iter().map(|it| entries.conclude(it))),
        Batch::Announce(all) => all.answer(all.iter().map(|it| entries.announce(&it.notice))),
        Batch::List(all) => all.answer(all.iter().map(|list| entries.list(&list.space))),
        Batch::Checkout(all) => all.answer(all.iter().map(|it| entries.check_out(it))),
        Batch::Settle(all) => all.answer(all.iter().map(|settle| entries.reports.settle(settle))),
    }
}

impl Submit for Memory {
    fn submit(&self, requests: Vec<Request>) -> BoxFuture<'_, Vec<Result<Response, Error>>> {
        ready(requests.into_iter().map(|request| self.respond(request)).collect()).boxed()
    }
}

impl Tier for Memory {
    fn feed(&self) -> &Feed {
        &self.feed
    }

    /// It fails only if the store is closed, and nobody can read the entries then.
    fn invalidate_later(&self, invalidation: Invalidation, reach: Reach) {
        let notice = invalidation.notice(new_token());
        _ = tier::invalidate(self, invalidation, reach, notice).now_or_never();
    }

    fn announce(&self, announcement: Announcement) {
        if self.health().is_ok() {
            let notice = announcement::encode(&[announcement]);
            self.feed.deliver(&notice).into_iter().flatten().for_each(drop);
        }
    }

    fn flush(&self) -> BoxFuture<'_, Result<(), Error>> {
        ready(self.health()).boxed()
    }

    fn wait_for_reports(&self, space: &Space) -> BoxFuture<'_, ()> {
        self.entries.lock().reports.next_due(space).boxed()
    }

    fn catch_up(&self) -> BoxFuture<'_, Result<(), Error>> {
        ready(self.health()).boxed()
    }

    /// As on a server with the default timeout.
    fn longest_wait(&self) -> Duration {
        Duration::from_secs(5)
    }

    fn health(&self) -> Result<(), Error> {
        if self.is_closed.load(SeqCst) { Err(closed()) } else { Ok(()) }
    }

    fn close(&self) -> BoxFuture<'_, Result<(), Error>> {
        self.is_closed.store(true, SeqCst);
        self.feed.set_proof(Proof::Closed);
        ready(Ok(())).boxed()
    }
}
