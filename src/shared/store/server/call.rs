//! The caller's side of the queue.

use std::sync::Arc;

use scopeguard::{ScopeGuard, guard};

use super::backend::{Backend, Fault, Trouble};
use super::link::Link;
use super::queue::{Caller, TIMEOUTS_PER_WAIT, Ticket};
use crate::Error;
use crate::shared::store::invalidation::Invalidation;
use crate::shared::store::request::{Action, EncodedKey, Reach, Request, Space};
use crate::shared::store::response::{Answer, Response};
use crate::shared::store::tier::closed;

/// A call's wait and round trip end before this, unless the store's runtime has stalled.
const TIMEOUTS_PER_CALL: u32 = TIMEOUTS_PER_WAIT + 3;

impl<B: Backend> Link<B> {
    /// The requests are queued at once.
    pub(super) fn call(
        &self,
        requests: Vec<Request>,
        caller: Caller,
    ) -> impl Future<Output = Vec<Answer>> {
        // Leases and claims may still be freed while the store closes.
        let is_urgent =
            |it: &Request| matches!(it.action, Action::Hold { .. } | Action::Settle { .. });
        let caller = if requests.first().is_some_and(is_urgent) { Caller::Store } else { caller };
        // Under the lock, so that an outage either refuses them or finds them in the queue.
        self.answers(self.with_queue(|queue| queue.submit(requests, self.refusal(caller))))
    }

    pub(super) fn answers(&self, tickets: Vec<Ticket>) -> impl Future<Output = Vec<Answer>> {
        let mut unanswered = guard(tickets.into_iter(), |rest| {
            if rest.len() > 0 {
                self.with_queue(|queue| rest.for_each(|ticket| queue.abandon(ticket)));
            }
        });
        async move {
            let (count, limit) = (unanswered.len(), self.timeout * TIMEOUTS_PER_CALL);
            let mut answers = Vec::with_capacity(count);
            let receive = async {
                while let [ticket, ..] = unanswered.as_mut_slice() {
                    // Only the end of the store's tasks drops a call.
                    let ended = |_| Err(self.refusal(Caller::User).unwrap_or_else(closed));
                    answers.push((&mut ticket.answer).await.unwrap_or_else(ended));
                    unanswered.next();
                }
            };
            _ = tokio::time::timeout(limit, receive).await;
            answers.resize_with(count, || Err(Fault::late(Trouble::Silent, limit).error));
            answers
        }
    }

    pub(super) async fn clear_for_user(
        &self,
        space: Arc<Space>,
        notice: Vec<u8>,
    ) -> Result<(), Error> {
        let unfinished = guard((), |()| self.with_queue(|queue| queue.owe(&space, None)));
        self.clear(&space, Reach::Any, notice, Caller::User).await?;
        ScopeGuard::into_inner(unfinished);
        Ok(())
    }

    pub(super) async fn clear(
        &self,
        space: &Arc<Space>,
        reach: Reach,
        notice: Vec<u8>,
        caller: Caller,
    ) -> Result<(), Error> {
        let began = self.with_queue(|queue| queue.next_number());
        let step = |cursor| Action::Clear { cursor, reach };
        self.run_steps(space, Arc::default(), step, notice, caller).await?;
        self.with_queue(|queue| queue.cleared(space, began));
        Ok(())
    }

    pub(super) async fn invalidate_for_user(
        &self,
        invalidation: Invalidation,
        notice: Vec<u8>,
    ) -> Result<(), Error> {
        let unfinished = guard(invalidation, |it| self.with_queue(|queue| queue.owe_tag(it)));
        self.invalidate(&unfinished, Reach::Any, notice, Caller::User).await?;
        ScopeGuard::into_inner(unfinished);
        Ok(())
    }

    pub(super) async fn invalidate(
        &self,
        invalidation: &Invalidation,
        reach: Reach,
        notice: Vec<u8>,
        caller: Caller,
    ) -> Result<(), Error> {
        let began = self.with_queue(|queue| queue.next_number());
        let step = |cursor| Action::Purge { cursor, reach };
        self.run_steps(&invalidation.space, invalidation.digest.into(), step, notice, caller)
            .await?;
        self.with_queue(|queue| queue.invalidated(invalidation, began));
        Ok(())
    }

    /// Follows the cursors to their end, and then sends the notice.
    async fn run_steps(
        &self,
        space: &Arc<Space>,
        key: EncodedKey,
        step: impl Fn(Vec<u8>) -> Action,
        notice: Vec<u8>,
        caller: Caller,
    ) -> Result<(), Error> {
        let call = async |request| self.call(vec![request], caller).await.pop().transpose();
        let mut progress = Some(Response::More(Vec::new()));
        while let Some(Response::More(cursor)) = progress {
            progress = call(Request::quiet(space, key.clone(), step(cursor))).await?;
        }
        call(Request::announcement(space, notice)).await.map(drop)
    }
}
