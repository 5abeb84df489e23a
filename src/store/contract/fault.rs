//! What can go wrong between a node and its store.

use std::time::Duration;

use crate::{BoxError, Error, ErrorKind};

/// The drivers pass on rustls's errors as text.
const TLS_REMEDIES: [(&str, &str); 7] = [
    ("UnknownIssuer", "give the server's authority to `root_certificate`"),
    ("not valid for name", "put a name that the certificate lists in the URL"),
    ("UnsupportedCertVersion", "reissue it as X.509 version 3, with a subjectAltName"),
    ("CaUsedAsEndEntity", "give the server a certificate that this authority has signed"),
    ("CertificateRequired", "give `client_certificate`"),
    ("requires a valid client certificate", "give `client_certificate`"),
    ("UnknownCA", "give `client_certificate` one from an authority that the server trusts"),
];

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
    /// It did nothing, since by its clock the request's deadline had passed.
    PastDeadline,
    /// It did nothing, since the keys are moving between the shards of a cluster.
    Migrating,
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

impl Trouble {
    /// Whether the request may still be on its way to the server.
    pub(crate) fn is_unanswered(self) -> bool {
        match self {
            Self::Unreachable | Self::Slow | Self::Silent => true,
            Self::Refused
            | Self::PastDeadline
            | Self::Migrating
            | Self::Denied
            | Self::NotPrimary => false,
        }
    }
}

impl Fault {
    pub(crate) const CHECK_THE_LOGIN: &str = "check the URL's login, or the one from `credentials`";

    pub(crate) fn new(trouble: Trouble, what: &str, cause: impl Into<BoxError>) -> Self {
        let error = Error::caused(ErrorKind::Store, what, cause);
        let text = error.to_string();
        let known = TLS_REMEDIES.iter().find(|(sign, _)| text.contains(sign));
        Self { error, trouble }.with_remedy(known.map(|(_, remedy)| *remedy))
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

    /// Between attempts to connect that keep ending like this.
    pub(crate) fn longest_pause(&self) -> Duration {
        // Servers lock out a user who keeps giving a wrong password.
        Duration::from_secs(if self.trouble == Trouble::Denied { 5 } else { 1 })
    }

    pub(crate) fn timed_out(trouble: Trouble, limit: Duration) -> Self {
        let cause = format!("the store did not answer within {limit:?}");
        Self { error: Error::new(ErrorKind::Store, cause), trouble }
    }

    pub(crate) fn past_deadline() -> Self {
        let error = Error::new(ErrorKind::Store, "the call reached the store after its timeout");
        Self { error, trouble: Trouble::PastDeadline }
    }

    pub(crate) fn not_primary() -> Self {
        let error = Error::new(ErrorKind::Store, "the store's server is read-only, not a primary");
        Self { error, trouble: Trouble::NotPrimary }
    }
}

pub(crate) async fn within<T>(limit: Duration, work: impl Future<Output = Reply<T>>) -> Reply<T> {
    let timed_out = |_| Err(Fault::timed_out(Trouble::Silent, limit));
    tokio::time::timeout(limit, work).await.unwrap_or_else(timed_out)
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Store, "the store is closed")
}

pub(crate) fn overloaded(cause: &str) -> Error {
    Error::new(ErrorKind::Overloaded, format!("the store is overloaded: {cause}"))
}

pub(crate) fn unanswered() -> Error {
    Error::new(ErrorKind::Store, "the store left a call unanswered")
}
