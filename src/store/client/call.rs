//! The caller's side of the queue.

use super::queue::{Caller, Receipt, TIMEOUTS_PER_WAIT};
use super::state::Client;
use crate::Error;
use crate::store::contract::{Backend, Fault, Request, Response, Trouble, closed};

/// A call's wait and round trip end before this, unless the store's runtime has stalled.
const TIMEOUTS_PER_CALL: u32 = TIMEOUTS_PER_WAIT + 3;

impl<B: Backend> Client<B> {
    /// The requests are queued at once.
    pub(super) fn call(
        &self,
        requests: Vec<Request>,
        caller: Caller,
    ) -> impl Future<Output = Vec<Result<Response, Error>>> {
        // Under the lock, so that an outage either refuses them or finds them in the queue.
        let refusal = |caller| self.refusal(caller);
        self.responses(self.with_queue(|queue| queue.submit(requests, caller, refusal)))
    }

    pub(super) async fn responses(&self, receipts: Vec<Receipt>) -> Vec<Result<Response, Error>> {
        let count = receipts.len();
        let limit = self.timeout * TIMEOUTS_PER_CALL;
        let mut responses = Vec::with_capacity(count);
        let receive = async {
            for receipt in receipts {
                // Only the end of the store's tasks drops a call.
                let ended = |_| Err(self.refusal(Caller::User).unwrap_or_else(closed));
                responses.push(receipt.await.unwrap_or_else(ended));
            }
        };
        _ = tokio::time::timeout(limit, receive).await;
        responses.resize_with(count, || Err(Fault::timed_out(Trouble::Silent, limit).error));
        responses
    }
}
