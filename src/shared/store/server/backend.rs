//! What a back end does: it speaks its server's protocol, and says what went wrong.

use std::convert::Infallible;
use std::time::Duration;

use async_trait::async_trait;

use super::{Session, Vitals, tls};
use crate::shared::store::request::Request;
use crate::shared::store::response::Response;
use crate::{BoxError, Error, ErrorKind};

#[async_trait]
pub(crate) trait Backend: Send + Sync + 'static {
    type Connection: Send;

    /// Whether an `Increment` can win.
    const CAN_ADD: bool = false;

    fn width(&self) -> Width;

    fn vitals(&self) -> &Vitals;

    /// A connection for one round trip. One that is new has been answered, and is reported to the
    /// vitals if its server is no primary.
    async fn connection(&self, line: Line) -> Reply<Self::Connection>;

    /// One reply for each request. The actions are of one kind, and may be for several tables,
    /// of which all or none are indexed. No key has two changes. A claim, or a step of a clear or
    /// a list, comes alone.
    async fn send(&self, on: Self::Connection, trip: &[&Request]) -> Reply<Vec<Reply<Response>>>;

    /// Makes later calls use new connections, which go to wherever the address points now.
    fn recycle(&self);

    /// What to check if the very first connection fails like this.
    fn first_remedy(&self, _: &Fault) -> Option<&'static str> {
        None
    }

    /// Runs after the first connection, until it has succeeded once.
    async fn prepare(&self) -> Reply<()> {
        Ok(())
    }

    /// Passes on notices and proofs, until some notice may have been missed.
    async fn follow(&self, session: &mut Session<'_>) -> Reply<Infallible>;

    /// Runs for as long as it has work and the store is open.
    async fn upkeep(&self);

    /// Runs when the store closes, after its last call.
    async fn finish(&self) {}
}

/// How many round trips of `Line::Calls` may run at once.
#[derive(Clone, Copy)]
pub(crate) struct Width {
    pub(crate) trips: usize,
    /// How many of them may be changes.
    pub(crate) changes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Line {
    Calls,
    /// Renewals and releases of leases and claims, which must not wait behind calls.
    Urgent,
}

pub(crate) type Reply<T> = Result<T, Fault>;

#[derive(Clone)]
pub(crate) struct Fault {
    pub(crate) error: Error,
    pub(crate) trouble: Trouble,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trouble {
    /// The server answered no.
    Refused,
    /// It refused the login.
    Denied,
    /// It takes no writes, as after a failover.
    NotPrimary,
    /// The connection broke, or could not be made.
    Unreachable,
    /// Time ran out, while the server answered something else.
    Slow,
    /// Time ran out, and the server answered nothing.
    Silent,
}

impl Fault {
    pub(crate) const CHECK_THE_LOGIN: &str = "check the URL's login, or the one from `credentials`";

    pub(crate) fn new(trouble: Trouble, what: &str, cause: impl Into<BoxError>) -> Self {
        let error = Error::caused(ErrorKind::Store, what, cause);
        let remedy = tls::remedy(&error.to_string());
        Self { error, trouble }.with_remedy(remedy)
    }

    pub(crate) fn with_remedy(self, remedy: Option<&str>) -> Self {
        let Self { error, trouble } = self;
        match remedy.filter(|remedy| !error.to_string().contains(remedy)) {
            Some(remedy) => {
                let message = format!("{}; {remedy}", error.to_string().trim_end_matches('.'));
                Self { error: Error::new(error.kind(), message), trouble }
            }
            None => Self { error, trouble },
        }
    }

    pub(crate) fn late(trouble: Trouble, limit: Duration) -> Self {
        let cause = format!("the store did not answer within {limit:?}");
        Self { error: Error::new(ErrorKind::Store, cause), trouble }
    }

    pub(crate) fn not_primary() -> Self {
        let error = Error::new(ErrorKind::Store, "the store's server is read-only, not a primary");
        Self { error, trouble: Trouble::NotPrimary }
    }
}

pub(crate) async fn within<T>(limit: Duration, work: impl Future<Output = Reply<T>>) -> Reply<T> {
    let late = |_| Err(Fault::late(Trouble::Silent, limit));
    tokio::time::timeout(limit, work).await.unwrap_or_else(late)
}
