//! Repeats the pending invalidations, whenever the store answers.

use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::runtime::Handle;
use tokio::time::sleep;

use super::queue::{Caller, Queue, Repeat, TargetKind, UnderWay};
use super::state::Client;
use crate::Error;
use crate::store::contract::{Backend, Invalidation, Request, Response, new_token};
use crate::store::tier::{self, Submit};

/// After a failure. While the node is busy, it also comes before each round or step.
const PAUSE: Duration = Duration::from_millis(200);
/// With more calls waiting, the node is busy.
const BUSY_CALLS: usize = 1_000;

/// Takes the steps of a tag's or a table's repeat.
struct Paced<'a, B>(&'a Client<B>);

impl<B: Backend> Submit for Paced<'_, B> {
    fn submit(&self, requests: Vec<Request>) -> BoxFuture<'_, Vec<Result<Response, Error>>> {
        Box::pin(async {
            self.0.give_way().await;
            self.0.call(requests, Caller::Store).await
        })
    }
}

impl<B: Backend> Client<B> {
    pub(super) async fn repeat_invalidations(&self) {
        tokio::join!(
            self.repeat_keys(),
            self.repeat_each_alone(TargetKind::Tag),
            self.repeat_each_alone(TargetKind::WholeTable),
        );
    }

    /// A key's repeat is one step, so they go in rounds.
    async fn repeat_keys(&self) {
        loop {
            self.backend.liveness().up().await;
            let responses = self.responses(self.with_queue(Queue::submit_key_repeats)).await;
            if responses.is_empty() {
                self.repeat_is_due[TargetKind::Key as usize].notified().await;
            } else if responses.iter().any(Result::is_err) {
                sleep(PAUSE).await;
            } else {
                self.give_way().await;
            }
        }
    }

    /// A large tag or table may take minutes, so none waits for another.
    async fn repeat_each_alone(&self, kind: TargetKind) {
        let mut under_way = UnderWay::default();
        let mut attempts = FuturesUnordered::new();
        loop {
            for (invalidation, repeat) in self.with_queue(|it| it.next_repeats(kind, &under_way)) {
                under_way.insert(&invalidation);
                attempts.push(self.repeat_in_steps(invalidation, repeat));
            }
            tokio::select! {
                Some(ended) = attempts.next() => under_way.remove(&ended),
                () = self.repeat_is_due[kind as usize].notified() => {}
            }
            // Those that ended together are replaced together, with one search of the list.
            while let Some(Some(ended)) = attempts.next().now_or_never() {
                under_way.remove(&ended);
            }
        }
    }

    /// In overload, each set that is refused leaves a repeat. With no pauses, those would take half
    /// of what the store can do, and so have more sets refused.
    async fn give_way(&self) {
        // When the processor is the limit, callers wait in Tokio's queue instead of ours.
        let unstarted = Handle::current().metrics().global_queue_depth();
        if self.with_queue(|queue| queue.calls()) + unstarted > BUSY_CALLS {
            sleep(PAUSE).await;
        }
    }

    /// Makes one attempt, and gives the invalidation back when it may have another.
    async fn repeat_in_steps(&self, invalidation: Invalidation, repeat: Repeat) -> Invalidation {
        self.backend.liveness().up().await;
        // A new token, so that this node too drops what it has read since.
        let notice = invalidation.notice(new_token());
        match tier::invalidate(&Paced(self), invalidation.clone(), repeat.reach, notice).await {
            Ok(()) => self.with_queue(|queue| queue.remove_pending(&invalidation, repeat.number)),
            Err(_) => sleep(PAUSE).await,
        }
        invalidation
    }
}
