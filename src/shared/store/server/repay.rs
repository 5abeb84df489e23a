//! Repeats the invalidations that failed, once the store answers.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::sleep;

use super::backend::Backend;
use super::link::Link;
use super::queue::{Caller, Queue};
use crate::shared::store::request::{Reach, new_token};

const RETRY_PAUSE: Duration = Duration::from_millis(200);

impl<B: Backend> Link<B> {
    /// Keys, tags and tables apart, since clearing a table may take minutes.
    pub(super) async fn repay(&self) {
        tokio::join!(
            self.repay_with(|| self.delete_some()),
            self.repay_with(|| self.invalidate_some()),
            self.repay_with(|| self.clear_all())
        );
    }

    /// `round` says whether it paid all that it took on.
    async fn repay_with<F: Future<Output = bool>>(&self, round: impl Fn() -> F) {
        loop {
            let new_debt = self.new_debt.notified();
            if !self.with_queue(|queue| queue.has_debts()) {
                new_debt.await;
            }
            self.backend.vitals().up().await;
            if !round().await {
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    async fn delete_some(&self) -> bool {
        let answers = self.answers(self.with_queue(Queue::submit_repayments)).await;
        !answers.is_empty() && answers.iter().all(Result::is_ok)
    }

    async fn invalidate_some(&self) -> bool {
        let owed = self.with_queue(|queue| queue.owed_tags());
        let repeats = owed.iter().map(|(tag, failed)| {
            self.invalidate(
                tag,
                Reach::WrittenBefore(*failed),
                tag.notice(new_token()),
                Caller::Store,
            )
        });
        !owed.is_empty() && join_all(repeats).await.iter().all(Result::is_ok)
    }

    async fn clear_all(&self) -> bool {
        let owed = self.with_queue(|queue| queue.owed_clears());
        let clears = owed.iter().map(|(space, reach)| {
            self.clear(space, *reach, space.notice_to_all(None), Caller::Store)
        });
        !owed.is_empty() && join_all(clears).await.iter().all(Result::is_ok)
    }
}
