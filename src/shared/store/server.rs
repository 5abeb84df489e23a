//! Keeps a store on a server connected, and its feed of notices proved.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::backend::{Backend, Fault, Reply};
use super::feed::Proof;
use super::link::{Link, within};
use crate::{BoxError, Error, ErrorKind};

/// How often a feed is proved.
pub(super) const HEARTBEAT: Duration = Duration::from_millis(500);
/// How long a proof lasts, from when it was asked for.
pub(super) const PROOF_LIFE: Duration = Duration::from_millis(2_500);
/// A connection takes several round trips.
const TIMEOUTS_PER_CONNECT: u32 = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(200);

#[async_trait]
pub(super) trait Server: Backend {
    /// Replaces the connections that calls use, and proves that the server answers.
    async fn connect(&self) -> Reply<()>;

    /// Runs once, after the first `connect`.
    async fn prepare(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Passes on notices and proofs, until some notice may have been missed.
    async fn follow(&self, session: &mut Session<'_>) -> Result<Infallible, Error>;

    /// Runs for as long as it has work and the store lives.
    async fn upkeep(&self) {}
}

/// What `follow` works with.
pub(super) struct Session<'a> {
    pub(super) link: &'a Link,
    pub(super) connect_limit: Duration,
    /// `connect` waits for the first proof or the first error.
    first: Option<oneshot::Sender<Result<(), Error>>>,
}

impl Session<'_> {
    /// Every notice sent before `asked` has been delivered.
    pub(super) fn prove(&mut self, asked: Instant) {
        self.link.feed.set_proof(Proof::Until(Some(asked + PROOF_LIFE)));
        self.first.take().map(|first| first.send(Ok(())));
    }
}

impl Fault {
    pub(super) fn new(what: &str, cause: impl Into<BoxError>, is_outage: bool) -> Self {
        Self { error: Error::caused(ErrorKind::Store, what, cause), is_outage }
    }
}

/// The store's tasks run until the guard is dropped.
pub(super) async fn start(
    server: impl Server,
    timeout: Duration,
) -> Result<(Arc<Link>, DropGuard), Error> {
    let (server, connect_limit) = (Arc::new(server), timeout * TIMEOUTS_PER_CONNECT);
    within(connect_limit, server.connect()).await?;
    server.prepare().await?;

    let (feed, outage) = Default::default();
    let link = Arc::new(Link { backend: server.clone(), feed, timeout: Some(timeout), outage });
    let ((first, proved), closed) = (oneshot::channel(), CancellationToken::new());
    let started = (link.clone(), closed.clone().drop_guard());
    tokio::spawn(closed.run_until_cancelled_owned(async move {
        let session = Session { link: &link, connect_limit, first: Some(first) };
        tokio::join!(
            reconnect(&*server, &link, connect_limit),
            follow(&*server, session),
            server.upkeep()
        );
    }));
    proved.await.map_err(|_| Error::new(ErrorKind::NoRuntime, "the runtime shut down"))??;
    Ok(started)
}

async fn reconnect(server: &dyn Server, link: &Link, limit: Duration) {
    let mut outage = link.outage.subscribe();
    while outage.wait_for(Option::is_some).await.is_ok() {
        tracing::warn!("the shared store is not answering");
        while let Err(fault) = within(limit, server.connect()).await {
            link.outage.send_replace(Some(fault.error));
            sleep(RETRY_PAUSE).await;
        }
        link.outage.send_replace(None);
        tracing::info!("the shared store answers again");
    }
}

async fn follow(server: &dyn Server, mut session: Session<'_>) {
    loop {
        let Err(error) = server.follow(&mut session).await;
        session.link.feed.set_proof(Proof::Lost);
        tracing::debug!(%error, "the invalidation feed broke");
        session.first.take().map(|first| first.send(Err(error)));
        sleep(RETRY_PAUSE).await;
    }
}

pub(super) fn root_certificates(pem: &[u8]) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten());
    if roots.is_empty() {
        return Err(Error::config("the root certificate holds no PEM certificate"));
    }
    Ok(roots)
}
