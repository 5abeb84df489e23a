//! Keeps the store connected, and its feed of notices proved.

use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use super::state::Client;
use crate::backoff::Backoff;
use crate::pace::run_in_slices;
use crate::remote::Proof;
use crate::store::contract::{
    Backend, Fault, PROOF_LIFE, Priority, Reply, Session, Trouble, within,
};
use crate::{Error, ErrorKind};

/// Takes the outcome of the first attempt to connect.
pub(super) type FirstAttempt = oneshot::Sender<Result<(), Error>>;

/// After an attempt to connect has failed.
pub(super) const FIRST_PAUSE: Duration = Duration::from_millis(100);

impl<B: Backend> Client<B> {
    async fn connect(&self) -> Reply<()> {
        self.recycle();
        within(self.connect_limit, self.backend.connection(Priority::Normal)).await.map(drop)
    }

    /// Says whether it got through. It gives up only if there is a `first` to tell.
    pub(super) async fn connect_first(&self, first: &mut Option<FirstAttempt>) -> bool {
        let attempt = || async {
            self.connect().await.map_err(|fault| {
                let remedy = self.backend.first_remedy(&fault);
                fault.with_remedy(remedy)
            })?;
            self.backend.prepare().await
        };
        let mut earliest = pin!(attempt());
        let outcome = match timeout(self.timeout, &mut earliest).await {
            Ok(outcome) => outcome,
            Err(_) if first.is_some() => earliest.await,
            Err(_) => {
                self.begin_outage(&Fault::timed_out(Trouble::Silent, self.timeout).error);
                earliest.await
            }
        };
        if let Err(fault) = outcome {
            if let Some(first) = first.take() {
                _ = first.send(Err(fault.error));
                return false;
            }
            self.begin_outage(&fault.error);
            self.retry(attempt).await;
        }
        self.end_outage();
        true
    }

    pub(super) async fn reconnect(&self) {
        let mut outage = self.backend.liveness().outage.subscribe();
        while outage.wait_for(Option::is_some).await.is_ok() {
            self.retry(|| self.connect()).await;
            self.end_outage();
        }
    }

    async fn retry<F: Future<Output = Reply<()>>>(&self, attempt: impl Fn() -> F) {
        let mut backoff = Backoff::starting_at(FIRST_PAUSE);
        while let Err(fault) = attempt().await {
            let last = self.backend.liveness().outage.send_replace(Some(fault.error.clone()));
            if last.is_none_or(|last| differ(&last, &fault.error)) {
                tracing::warn!(cause = %fault.error, "the shared store is unavailable");
            }
            backoff.pause(fault.longest_pause()).await;
        }
    }

    fn end_outage(&self) {
        if self.backend.liveness().outage.send_replace(None).is_some() {
            tracing::info!("the shared store answers again");
        }
    }

    /// After a failover, calls must go to the server that the feed follows. So their connections
    /// are renewed when the feed is lost, and again before copies are trusted.
    pub(super) async fn follow(&self, mut first: Option<FirstAttempt>) {
        let liveness = self.backend.liveness();
        let mut backoff = Backoff::starting_at(FIRST_PAUSE);
        let mut was_lost = false;
        loop {
            let mut prove = |asked| {
                if std::mem::take(&mut was_lost) {
                    liveness.has_strayed.store(false, SeqCst);
                    self.recycle();
                    self.announce_again();
                }
                self.announcements.lock().forget_older_deliveries();
                if liveness.has_strayed.load(SeqCst) {
                    return Err(Fault::not_primary());
                }
                self.feed.set_proof(Proof::Until(Some(asked + PROOF_LIFE)));
                *self.proof.lock() = Ok(asked + PROOF_LIFE);
                if let Some(first) = first.take() {
                    _ = first.send(Ok(()));
                }
                Ok(())
            };
            let mut session = Session {
                connect_limit: self.connect_limit,
                deliver: &|notice| Some(run_in_slices(self.feed.deliver(notice)?).boxed()),
                prove: &mut prove,
            };
            let Err(fault) = self.backend.follow(&mut session).await;

            was_lost = true;
            let last = std::mem::replace(&mut *self.proof.lock(), Err(fault.error.clone()));
            if liveness.has_strayed.swap(false, SeqCst) || last.is_ok() {
                self.recycle();
                self.announce_again();
            }
            self.feed.set_proof(Proof::Lost);
            match last {
                Ok(_) => backoff = Backoff::starting_at(FIRST_PAUSE),
                Err(ref last) if !differ(last, &fault.error) => {}
                Err(_) => {
                    tracing::warn!(cause = %fault.error, "cannot follow the invalidation feed")
                }
            }
            if let Some(first) = first.take() {
                // A read-only server still serves reads, and may be a primary in a moment.
                let is_usable = fault.trouble == Trouble::NotPrimary;
                _ = first.send(if is_usable { Ok(()) } else { Err(fault.error.clone()) });
            }
            backoff.pause(fault.longest_pause()).await;
            liveness.up().await;
        }
    }

    pub(super) fn feed_health(&self) -> Result<(), Error> {
        let lapsed = || Error::new(ErrorKind::Store, "the invalidation feed has gone silent");
        let until = self.proof.lock().clone()?;
        (Instant::now() < until).then_some(()).ok_or_else(lapsed)
    }
}

/// A cause is logged once, however often it repeats.
fn differ(last: &Error, new: &Error) -> bool {
    last.to_string() != new.to_string()
}
