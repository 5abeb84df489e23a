//! A user and a password that may change while the store is open.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::fault::{Fault, Reply, Trouble};
use crate::BoxError;

/// A login, for [`StoreBuilder::credentials`](crate::StoreBuilder::credentials).
///
/// ```
/// let login = ebbcache::Credentials::new("app", "hunter2");
/// assert!(!format!("{login:?}").contains("hunter2"));
/// ```
#[derive(Clone)]
pub struct Credentials {
    pub(crate) user: String,
    pub(crate) password: String,
}

impl Credentials {
    /// An empty `user` keeps the URL's user, or else the server's default one.
    ///
    /// ```
    /// let login = ebbcache::Credentials::new("app", "hunter2");
    /// assert!(format!("{login:?}").contains("app"));
    /// ```
    pub fn new(user: impl Into<String>, password: impl Into<String>) -> Self {
        Self { user: user.into(), password: password.into() }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("user", &self.user).finish_non_exhaustive()
    }
}

type AskForLogin = dyn Fn() -> BoxFuture<'static, Result<Credentials, BoxError>> + Send + Sync;

/// The user's closure. Its panics are caught, so it cannot make a builder unsafe to unwind.
#[derive(Clone)]
pub(crate) struct CredentialSource(Arc<AssertUnwindSafe<Box<AskForLogin>>>);

impl CredentialSource {
    pub(crate) fn new<F>(ask: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, BoxError>> + Send + 'static,
    {
        Self(Arc::new(AssertUnwindSafe(Box::new(move || ask().boxed()))))
    }

    pub(crate) async fn ask(&self) -> Reply<Credentials> {
        let answer = AssertUnwindSafe(async { (self.0.0)().await }).catch_unwind().await;
        let answer = answer.unwrap_or_else(|_| Err("it panicked".into()));
        answer.map_err(|cause| Fault::new(Trouble::Denied, "`credentials` gave no login", cause))
    }
}
