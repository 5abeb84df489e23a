//! The settings of a store on a server.

use std::fmt;
use std::time::Duration;

/// Settings for a [`Store`](crate::Store) on a server.
///
/// ```
/// # tokio_test::block_on(async {
/// let builder = ebbcache::Store::builder("localhost:6379")
///     .prefix("shop:live")
///     .timeout(std::time::Duration::from_millis(250))
///     .pool_size(16)
///     .root_certificate("-----BEGIN CERTIFICATE-----");
/// assert!(builder.connect().await.unwrap_err().to_string().contains("redis://"));
/// # });
/// ```
#[derive(Clone)]
#[must_use]
pub struct StoreBuilder {
    pub(super) url: String,
    pub(super) prefix: String,
    pub(super) timeout: Duration,
    pub(super) pool_size: usize,
    pub(super) root_certificate: Option<Vec<u8>>,
}

impl StoreBuilder {
    /// Keeps these tables apart from others on the same server. It is 1 to 255 bytes, and
    /// `ebbcache` by default. [`StoreBuilder`] has an example.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// The longest that a round trip may take: 1 s by default, and from 1 ms to an hour. Making a
    /// connection may take four times as long. [`StoreBuilder`] has an example.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.clamp(Duration::from_millis(1), Duration::from_secs(3_600));
        self
    }

    /// The most SQL connections to use, beside two for invalidations: 8 by default, and from 1 to
    /// 1,024. Redis needs no pool. [`StoreBuilder`] has an example.
    pub fn pool_size(mut self, connections: usize) -> Self {
        self.pool_size = connections.clamp(1, 1_024);
        self
    }

    /// The certificate authorities to trust in place of the system's, as PEM text.
    /// [`StoreBuilder`] has an example.
    pub fn root_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.root_certificate = Some(pem.into());
        self
    }
}

/// The URL stays out, since it may hold a password.
impl fmt::Debug for StoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreBuilder")
            .field("prefix", &self.prefix)
            .field("timeout", &self.timeout)
            .field("pool_size", &self.pool_size)
            .field("has_root_certificate", &self.root_certificate.is_some())
            .finish_non_exhaustive()
    }
}
