//! A store on a server: one queue, and the tasks that empty it, reconnect and follow the feed.
//!
//! Overload and outage are told apart by evidence. Calls that wait too long are `Overloaded`, and
//! change nothing else. An outage begins only when the server cannot be reached, or answers
//! nothing on any connection for a timeout.

mod backend;
mod call;
mod link;
mod queue;
mod reconnect;
mod repay;
mod runner;
#[cfg(test)]
mod tests;
pub(super) mod tls;
mod vitals;

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::time::{sleep, timeout};

use super::builder::FirstAttempt;
use super::feed::{Feed, Proof};
use super::invalidation::Invalidation;
use super::request::{EncodedKey, Request, Space};
use super::response::Answer;
use super::tier::{Tier, closed};
use crate::{Error, ErrorKind};
pub(super) use backend::{Backend, Fault, Line, Reply, Trouble, Width, within};
use link::Link;
use queue::Caller;
pub(super) use reconnect::{HEARTBEAT, PROOF_LIFE, Session};
pub(super) use vitals::Vitals;

const TIMEOUTS_PER_CLOSE: u32 = 5;
/// How often an idle listener asks for reports.
const REPORT_PAUSE: Duration = Duration::from_millis(40);

/// Dropping it closes the store in the background.
struct Server<B: Backend>(Arc<Link<B>>);

/// With no `first` to tell, it keeps trying to connect.
pub(super) fn start<B: Backend>(
    backend: B,
    timeout: Duration,
    first: Option<FirstAttempt>,
) -> Arc<dyn Tier> {
    let link = Arc::new(Link::new(backend, timeout));
    let tasks = scopeguard::guard(link.clone(), |link| {
        let gone = Error::new(ErrorKind::NoRuntime, "the runtime that connected the store is gone");
        link.end(if link.closing.is_cancelled() { closed() } else { gone });
    });
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = finish_calls(&tasks) => {}
            () = serve(&tasks, first) => {}
        }
        tasks.feed.set_proof(Proof::Closed);
    });
    Arc::new(Server(link))
}

async fn serve<B: Backend>(link: &Arc<Link<B>>, mut first: Option<FirstAttempt>) {
    if !link.connect_first(&mut first).await {
        return;
    }
    for line in std::iter::repeat_n(Line::Calls, link.backend.width().trips).chain([Line::Urgent]) {
        tokio::spawn(link.ended.clone().run_until_cancelled_owned(link.clone().run(line)));
    }
    tokio::join!(link.reconnect(), link.follow(first), link.repay(), link.backend.upkeep());
}

/// It ends once the store is closing, and has sent what it can.
async fn finish_calls<B: Backend>(link: &Link<B>) {
    link.closing.cancelled().await;
    let finish = async {
        while !link.with_queue(|queue| queue.is_settled()) {
            sleep(Duration::from_millis(2)).await;
        }
        link.backend.finish().await;
    };
    if timeout(link.timeout * TIMEOUTS_PER_CLOSE, finish).await.is_err() {
        let tables = link.with_queue(|queue| queue.unsettled_tables());
        tracing::error!(?tables, "the shared store closed before it could send every invalidation");
    }
}

impl<B: Backend> Tier for Server<B> {
    fn feed(&self) -> &Feed {
        &self.0.feed
    }

    fn call(&self, requests: Vec<Request>) -> BoxFuture<'_, Vec<Answer>> {
        self.0.call(requests, Caller::User).boxed()
    }

    fn clear(&self, space: Arc<Space>, notice: Vec<u8>) -> BoxFuture<'_, Result<(), Error>> {
        self.0.clear_for_user(space, notice).boxed()
    }

    fn invalidate(
        &self,
        invalidation: Invalidation,
        notice: Vec<u8>,
    ) -> BoxFuture<'_, Result<(), Error>> {
        self.0.invalidate_for_user(invalidation, notice).boxed()
    }

    fn owe(&self, space: &Arc<Space>, key: EncodedKey) {
        self.0.with_queue(|queue| queue.owe(space, Some(key)));
    }

    fn can_add(&self) -> bool {
        B::CAN_ADD
    }

    fn wait_for_reports(&self, _: &Space) -> BoxFuture<'_, ()> {
        sleep(REPORT_PAUSE).boxed()
    }

    fn health(&self) -> Result<(), Error> {
        self.0.refusal(Caller::User).map_or_else(|| self.0.feed_health(), Err)
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        self.0.closing.cancel();
        // The store's own runtime may have stalled.
        timeout(self.0.timeout * (TIMEOUTS_PER_CLOSE + 1), self.0.ended.cancelled())
            .map(drop)
            .boxed()
    }
}

impl<B: Backend> Drop for Server<B> {
    fn drop(&mut self) {
        self.0.closing.cancel();
    }
}
