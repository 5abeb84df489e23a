//! The client of a store on a server, written once for all back ends: one queue, and the tasks that
//! empty it, repeat failed invalidations, send linked tables' ones, reconnect and follow the feed.
//!
//! Overload and outage are told apart by evidence. Calls that wait too long are `Overloaded`, and
//! change nothing else. An outage begins only when the server cannot be reached, or answers
//! nothing on any connection for a timeout.
//!
//! 1. A call becomes an `Op` in the `Queue`, which is plain data under one lock. A key has one
//!    change on its way at most. Later ones wait in `KeyOrder`, where they merge if they can.
//! 2. The op joins the `BatchQueue` for its kind; tables with tags or reports have their own. A
//!    fixed number of runner tasks each get a connection, take the next `RoundTrip`, and send it.
//!    Renewals of leases and reports have a runner of their own.
//! 3. The runners together wake 48 callers at a time, and a table's `Admission` refuses new ones
//!    early. Together they keep the store's own tasks running when the processor is the limit.
//! 4. When a round trip is slow, the runner asks the feed for a heartbeat. An answer means that
//!    only this one is slow, and silence begins an outage.
//! 5. Every op leaves through `Queue::end`. If a write has failed, its invalidation joins the list
//!    of `Pending` ones, which a task repeats.

mod announce;
mod announcements;
mod backlog;
mod call;
mod flush;
mod queue;
mod reconnect;
mod repeat;
mod runner;
mod state;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::time::{sleep, timeout};

use super::announcement::Announcement;
use super::contract::{
    Backend, Fault, Invalidation, Priority, Reach, Request, Response, Space, Trouble, closed,
};
use super::feed::Feed;
use super::tier::{Submit, Tier};
use crate::remote::Proof;
use crate::{Error, ErrorKind};
use queue::{Caller, TIMEOUTS_PER_WAIT};
use reconnect::FirstAttempt;
use state::Client;

/// The look at the feed that is under way, and the next.
const TIMEOUTS_PER_CATCH_UP: u32 = 2;
/// How often an idle listener asks for reports.
const REPORT_PAUSE: Duration = Duration::from_millis(40);

/// The users' end of a client. Dropping it closes the store in the background.
struct ServerTier<B: Backend>(Arc<Client<B>>);

/// With no `first` to tell, it keeps trying to connect.
pub(super) fn start<B: Backend>(
    backend: B,
    timeout: Duration,
    first: Option<FirstAttempt>,
) -> Arc<dyn Tier> {
    let client = Arc::new(Client::new(backend, timeout));
    let tasks = scopeguard::guard(client.clone(), |client| {
        let gone = Error::new(ErrorKind::NoRuntime, "the runtime that connected the store is gone");
        client.end(if client.closing.is_cancelled() { closed() } else { gone });
    });
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = tasks.finish_calls() => {}
            () = serve(&tasks, first) => {}
        }
        tasks.feed.set_proof(Proof::Closed);
    });
    Arc::new(ServerTier(client))
}

async fn serve<B: Backend>(client: &Arc<Client<B>>, mut first: Option<FirstAttempt>) {
    if !client.connect_first(&mut first).await {
        return;
    }
    for _ in 0..client.backend.width().round_trips {
        client.spawn(client.clone().run(Priority::Normal));
    }
    client.spawn(client.clone().run(Priority::Urgent));
    tokio::join!(
        client.reconnect(),
        client.follow(first),
        client.repeat_invalidations(),
        client.send_announcements(),
        client.backend.upkeep()
    );
}

impl<B: Backend> Submit for ServerTier<B> {
    fn submit(&self, requests: Vec<Request>) -> BoxFuture<'_, Vec<Result<Response, Error>>> {
        self.0.call(requests, Caller::User).boxed()
    }
}

impl<B: Backend> Tier for ServerTier<B> {
    fn feed(&self) -> &Feed {
        &self.0.feed
    }

    fn invalidate_later(&self, invalidation: Invalidation, reach: Reach) {
        self.0.with_queue(|queue| queue.add_pending(invalidation, reach, None));
    }

    fn announce(&self, announcement: Announcement) {
        self.0.announce(announcement);
    }

    fn flush(&self) -> BoxFuture<'_, Result<(), Error>> {
        self.0.flush().boxed()
    }

    fn can_add(&self) -> bool {
        B::CAN_ADD
    }

    fn wait_for_reports(&self, _: &Space) -> BoxFuture<'_, ()> {
        sleep(REPORT_PAUSE).boxed()
    }

    fn catch_up(&self) -> BoxFuture<'_, Result<(), Error>> {
        let client = &self.0;
        Box::pin(async move {
            self.health()?;
            let limit = client.timeout * TIMEOUTS_PER_CATCH_UP;
            let caught_up = timeout(limit, client.backend.liveness().catch_up()).await;
            caught_up.map_err(|_| Fault::timed_out(Trouble::Silent, limit).error)
        })
    }

    fn longest_wait(&self) -> Duration {
        self.0.timeout * TIMEOUTS_PER_WAIT
    }

    fn health(&self) -> Result<(), Error> {
        self.0.refusal(Caller::User).map_or_else(|| self.0.feed_health(), Err)
    }

    fn close(&self) -> BoxFuture<'_, Result<(), Error>> {
        self.0.closing.cancel();
        self.0.closed().boxed()
    }
}

impl<B: Backend> Drop for ServerTier<B> {
    fn drop(&mut self) {
        self.0.closing.cancel();
    }
}
