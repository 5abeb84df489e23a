//! Repeats the pending invalidations, whenever the store answers.

use std::time::Duration;

use futures::future::{BoxFuture, join_all};
use tokio::runtime::Handle;
use tokio::time::sleep;

use super::queue::{Caller, Queue, Repeat, TargetKind};
use super::state::Client;
use crate::Error;
use crate::store::contract::{Backend, Invalidation, Request, Response, new_token};
use crate::store::tier::{self, Submit};

/// After a round that has failed. While the node is busy, it also comes before each round or step.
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
    /// Keys, tags and tables apart, since clearing a table may take minutes.
    pub(super) async fn repeat_invalidations(&self) {
        join_all(TargetKind::ALL.map(|kind| self.repeat_for_ever(kind))).await;
    }

    async fn repeat_for_ever(&self, kind: TargetKind) {
        loop {
            self.backend.liveness().up().await;
            let successes = self.round(kind).await;
            if successes.is_empty() {
                self.repeat_is_due[kind as usize].notified().await;
                continue;
            }
            if successes.contains(&false) {
                sleep(PAUSE).await;
            } else {
                self.give_way().await;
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

    /// Says for each repeat that it made whether it succeeded.
    async fn round(&self, kind: TargetKind) -> Vec<bool> {
        if kind == TargetKind::Key {
            let responses = self.responses(self.with_queue(Queue::submit_key_repeats)).await;
            return responses.iter().map(Result::is_ok).collect();
        }
        let round = self.with_queue(|queue| queue.next_repeats(kind));
        let repeats = round.into_iter().map(|(it, repeat)| self.repeat_in_steps(it, repeat));
        join_all(repeats).await
    }

    async fn repeat_in_steps(&self, invalidation: Invalidation, repeat: Repeat) -> bool {
        // A new token, so that this node too drops what it has read since.
        let notice = invalidation.notice(new_token());
        let result =
            tier::invalidate(&Paced(self), invalidation.clone(), repeat.reach, notice).await;
        if result.is_ok() {
            self.with_queue(|queue| queue.remove_pending(&invalidation, repeat.number));
        }
        result.is_ok()
    }
}
