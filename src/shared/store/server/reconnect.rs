//! Keeps the store connected, and its feed of notices proved.

use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::backend::{Backend, Fault, Line, Reply, Trouble, within};
use super::link::Link;
use crate::shared::store::builder::FirstAttempt;
use crate::shared::store::feed::{Feed, Proof};
use crate::{Error, ErrorKind};

/// How often a feed is proved.
pub(crate) const HEARTBEAT: Duration = Duration::from_millis(500);
/// How long a proof lasts, from when it was asked for.
pub(crate) const PROOF_LIFE: Duration = Duration::from_millis(2_500);

/// What a back end follows the feed with.
pub(crate) struct Session<'a> {
    pub(crate) feed: &'a Feed,
    pub(crate) connect_limit: Duration,
    /// Takes a moment before which every notice has been delivered, by a primary.
    pub(crate) prove: &'a mut (dyn FnMut(Instant) -> Reply<()> + Send),
}

/// The pauses between attempts that keep failing.
#[derive(Default)]
pub(super) struct Backoff(Duration);

impl Backoff {
    pub(super) fn after(&mut self, fault: &Fault) -> Duration {
        // Servers lock out a user who keeps giving a wrong password.
        let longest = Duration::from_secs(if fault.trouble == Trouble::Denied { 5 } else { 1 });
        self.0 = (self.0 * 2).clamp(Duration::from_millis(100), longest);
        self.0.mul_f64(1.0 - fastrand::f64() / 4.0)
    }
}

impl<B: Backend> Link<B> {
    async fn connect(&self) -> Reply<()> {
        self.recycle();
        within(self.connect_limit, self.backend.connection(Line::Calls)).await.map(drop)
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
                self.begin_outage(&Fault::late(Trouble::Silent, self.timeout).error);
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
        let mut outage = self.backend.vitals().outage.subscribe();
        while outage.wait_for(Option::is_some).await.is_ok() {
            self.retry(|| self.connect()).await;
            self.end_outage();
        }
    }

    async fn retry<F: Future<Output = Reply<()>>>(&self, attempt: impl Fn() -> F) {
        let mut backoff = Backoff::default();
        while let Err(fault) = attempt().await {
            let last = self.backend.vitals().outage.send_replace(Some(fault.error.clone()));
            if last.is_none_or(|last| differ(&last, &fault.error)) {
                tracing::warn!(cause = %fault.error, "the shared store is unavailable");
            }
            sleep(backoff.after(&fault)).await;
        }
    }

    fn end_outage(&self) {
        if self.backend.vitals().outage.send_replace(None).is_some() {
            tracing::info!("the shared store answers again");
        }
    }

    /// After a failover, calls must go to the server that the feed follows. So their connections
    /// are renewed when the feed is lost, and again before copies are trusted.
    pub(super) async fn follow(&self, mut first: Option<FirstAttempt>) {
        let (vitals, mut backoff, mut was_lost) =
            (self.backend.vitals(), Backoff::default(), false);
        loop {
            let mut prove = |asked| {
                if std::mem::take(&mut was_lost) {
                    vitals.has_strayed.store(false, SeqCst);
                    self.recycle();
                }
                if vitals.has_strayed.load(SeqCst) {
                    return Err(Fault::not_primary());
                }
                self.feed.set_proof(Proof::Until(Some(asked + PROOF_LIFE)));
                *self.proof.lock() = Ok(asked + PROOF_LIFE);
                first.take().map(|first| first.send(Ok(())));
                Ok(())
            };
            let (feed, connect_limit) = (&self.feed, self.connect_limit);
            let mut session = Session { feed, connect_limit, prove: &mut prove };
            let Err(fault) = self.backend.follow(&mut session).await;

            was_lost = true;
            let last = std::mem::replace(&mut *self.proof.lock(), Err(fault.error.clone()));
            if vitals.has_strayed.swap(false, SeqCst) || last.is_ok() {
                self.recycle();
            }
            self.feed.set_proof(Proof::Lost);
            match last {
                Ok(_) => backoff = Backoff::default(),
                Err(ref last) if !differ(last, &fault.error) => {}
                Err(_) => {
                    tracing::warn!(cause = %fault.error, "cannot follow the invalidation feed")
                }
            }
            // A read-only server still serves reads, and may be a primary in a moment.
            let is_usable = fault.trouble == Trouble::NotPrimary;
            first
                .take()
                .map(|first| first.send(is_usable.then_some(()).ok_or(fault.error.clone())));
            sleep(backoff.after(&fault)).await;
            vitals.up().await;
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
