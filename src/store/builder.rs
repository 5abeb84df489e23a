//! The settings of a store on a server, and connecting with them.

use std::fmt;
use std::time::Duration;

use tokio::sync::oneshot;

use super::contract::{
    ClientCertificate, CredentialSource, Credentials, StoreSettings, reseed_tokens,
};
use super::handle::Store;
use super::{address, names};
use crate::{BoxError, Error, ErrorKind};

/// Settings for a [`Store`] on a server.
///
/// ```
/// let builder = ebbcache::Store::builder("redis://cache.internal")
///     .prefix("shop:live")
///     .timeout(std::time::Duration::from_millis(250));
/// assert!(format!("{builder:?}").contains("shop:live"));
/// // Then `builder.connect().await?` or `builder.connect_lazy()?`.
/// ```
#[derive(Clone)]
#[must_use]
pub struct StoreBuilder {
    settings: StoreSettings,
}

impl Store {
    /// Connects with the default settings: see [`StoreBuilder::connect`].
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// use ebbcache::{ErrorKind, Store};
    /// // A service passes a URL such as "redis://cache.internal".
    /// let error = Store::connect("cache.internal").await.unwrap_err();
    /// assert_eq!(error.kind(), ErrorKind::Config);
    /// # });
    /// ```
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Self::builder(url).connect().await
    }

    /// Settings for a store at a `redis://`, `valkey://` or `postgres://` URL. Redis also has
    /// `rediss://` for TLS, `redis+cluster://`, `redis+sentinel://` and `redis+unix://`.
    ///
    /// TLS uses the process's rustls provider. If it has none, turn on the `tls-ring` or
    /// `tls-aws-lc` feature.
    ///
    /// A PostgreSQL URL may also have `currentSchema` for `schema`, `target_session_attrs=primary`,
    /// and `ssl=true` or `sslmode=no-verify` for `sslmode=require`. Idle connections send a TCP
    /// keep-alive after 60 s, unless `keepalives_idle` gives other seconds.
    ///
    /// ```
    /// let builder = ebbcache::Store::builder("redis://:hunter2@cache.internal");
    /// assert!(!format!("{builder:?}").contains("hunter2"), "it is safe to log");
    /// ```
    pub fn builder(url: &str) -> StoreBuilder {
        StoreBuilder { settings: StoreSettings::new(url) }
    }
}

impl StoreBuilder {
    /// Keeps these tables apart from others on the same server. It is 1 to 255 bytes, and
    /// `ebbcache` by default.
    ///
    /// ```
    /// let builder = ebbcache::Store::builder("redis://cache.internal");
    /// let staging = builder.prefix("shop:staging");
    /// assert!(format!("{staging:?}").contains("shop:staging"));
    /// ```
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.settings.prefix = prefix.into();
        self
    }

    /// The longest that a round trip may take: 1 s by default, and from 1 ms to an hour. Making a
    /// connection may take four times as long, and a call may wait five times as long for its turn.
    ///
    /// ```
    /// let builder = ebbcache::Store::builder("redis://cache.internal");
    /// let patient = builder.timeout(std::time::Duration::from_secs(5));
    /// assert!(format!("{patient:?}").contains("5s"));
    /// ```
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout.clamp(Duration::from_millis(1), Duration::from_secs(3_600));
        self
    }

    /// The most SQL connections to use, beside two for invalidations: 4 by default, and from 1 to
    /// 1,024. Redis needs no pool.
    ///
    /// ```
    /// let builder = ebbcache::Store::builder("postgres://db.internal/shop").pool_size(2);
    /// assert!(format!("{builder:?}").contains("pool_size: 2"));
    /// ```
    pub fn pool_size(mut self, connections: usize) -> Self {
        self.settings.pool_size = connections.clamp(1, 1_024);
        self
    }

    /// The certificate authorities to trust in place of the system's, as PEM text. It turns TLS on.
    ///
    /// PostgreSQL checks the host name too only with `sslmode=verify-full`.
    ///
    /// A self-signed certificate may be its own authority. An X.509 version 1 certificate works
    /// only if it is unchecked or self-signed. Beside `sslmode=disable`, a certificate given here
    /// is refused, and those in the URL are ignored.
    ///
    /// ```
    /// # #[cfg(feature = "redis")]
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Store::builder("rediss://cache.internal");
    /// // A service passes `std::fs::read("authority.pem")?`.
    /// let error = builder.root_certificate("not PEM").connect().await.unwrap_err();
    /// assert_eq!(error.kind(), ebbcache::ErrorKind::Config);
    /// # });
    /// ```
    pub fn root_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.settings.root_certificate = Some(pem.into());
        self
    }

    /// The certificate that this node shows to the server, and its unencrypted key, as PEM text.
    /// Any intermediate certificates follow the node's own. It turns TLS on.
    ///
    /// ```
    /// # #[cfg(feature = "redis")]
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Store::builder("rediss://localhost");
    /// let error = builder.client_certificate("not PEM", "nor this").connect().await.unwrap_err();
    /// assert_eq!(error.kind(), ebbcache::ErrorKind::Config);
    /// # });
    /// ```
    pub fn client_certificate(
        mut self,
        chain_pem: impl Into<Vec<u8>>,
        key_pem: impl Into<Vec<u8>>,
    ) -> Self {
        let certificate = ClientCertificate { chain: chain_pem.into(), key: key_pem.into() };
        self.settings.client_certificate = Some(certificate);
        self
    }

    /// Asks `ask` for the login of each new connection, in place of the URL's. It suits passwords
    /// that rotate and tokens that expire. Several calls may run at once, so cache a costly answer.
    ///
    /// An error or a panic counts as a refused login, and the store tries again. The wait for an
    /// answer is part of the four timeouts that a connection may take.
    ///
    /// Open connections keep their login. If the server ends one when its token expires, the node
    /// reconnects as after any outage: it drops its copies, and calls that were in flight fail.
    ///
    /// ```
    /// # #[cfg(feature = "redis")]
    /// # tokio_test::block_on(async {
    /// use ebbcache::{Credentials, Store};
    /// let builder = Store::builder("redis+unix:///no/server/here").credentials(|| async {
    ///     let password = tokio::fs::read_to_string("/run/secrets/no-such-file").await?;
    ///     Ok(Credentials::new("app", password.trim()))
    /// });
    /// assert!(builder.connect().await.unwrap_err().to_string().contains("gave no login"));
    /// # });
    /// ```
    pub fn credentials<F>(mut self, ask: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, BoxError>> + Send + 'static,
    {
        self.settings.credentials = Some(CredentialSource::new(ask));
        self
    }

    /// The SQL schema that holds the store's tables, in place of the URL's `schema` or the role's
    /// search path. The name is 1 to 63 bytes, and is taken exactly as given. A missing schema is
    /// created. Redis has none.
    ///
    /// ```
    /// let builder = ebbcache::Store::builder("postgres://localhost/shop").schema("cache");
    /// assert!(format!("{builder:?}").contains("cache"));
    /// ```
    pub fn schema(mut self, name: impl Into<String>) -> Self {
        self.settings.schema = Some(name.into());
        self
    }

    /// Connects, and proves that invalidations arrive. The store's tasks run on this runtime.
    ///
    /// It fails with `Config` for a bad URL or setting, and with `Store` if the server is
    /// unreachable or refuses. Cancelling it closes what it opened.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let error = ebbcache::Store::builder("cache.internal:6379").connect().await.unwrap_err();
    /// assert!(error.to_string().contains("redis://"), "the error says what a URL needs");
    /// # });
    /// ```
    pub async fn connect(self) -> Result<Store, Error> {
        let (first, outcome) = oneshot::channel();
        let store = self.start(Some(first))?;
        outcome.await.map_err(|_| Error::new(ErrorKind::NoRuntime, "the runtime shut down"))??;
        Ok(store)
    }

    /// Gives a store at once, which connects in the background on this runtime. So a service can
    /// start while its server is down.
    ///
    /// Calls wait for the first attempt to connect, for up to the timeout. If that fails, they
    /// behave as in any outage until the server is up. It fails only with `Config` or `NoRuntime`.
    ///
    /// ```
    /// # #[cfg(feature = "redis")]
    /// # tokio_test::block_on(async {
    /// let store = ebbcache::Store::builder("redis+unix:///no/server/here").connect_lazy()?;
    /// assert!(store.health().is_err(), "it has not connected yet");
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub fn connect_lazy(self) -> Result<Store, Error> {
        self.start(None)
    }

    /// `first` takes the outcome of the first attempt to connect.
    fn start(self, first: Option<oneshot::Sender<Result<(), Error>>>) -> Result<Store, Error> {
        let mut settings = self.settings;
        settings.prefix = names::escape_prefix(&settings.prefix)?;
        settings.url = address::normalize(&settings.url)?;
        if tokio::runtime::Handle::try_current().is_err() {
            return Err(Error::new(ErrorKind::NoRuntime, "connecting needs a Tokio runtime"));
        }
        reseed_tokens()?;
        let tier = match address::feature(&settings.url) {
            #[cfg(feature = "redis")]
            "redis" => super::redis::Redis::new(&settings)
                .map(|redis| super::client::start(redis, settings.timeout, first)),
            #[cfg(feature = "postgres")]
            "postgres" => super::postgres::Postgres::new(&settings)
                .map(|postgres| super::client::start(postgres, settings.timeout, first)),
            feature => {
                drop(first);
                Err(Error::config(format!("this URL needs ebbcache's `{feature}` feature")))
            }
        };
        Ok(Store::new(tier?, &settings.prefix))
    }
}

/// The URL stays out, since it may hold a password.
impl fmt::Debug for StoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreBuilder")
            .field("prefix", &self.settings.prefix)
            .field("timeout", &self.settings.timeout)
            .field("pool_size", &self.settings.pool_size)
            .field("has_root_certificate", &self.settings.root_certificate.is_some())
            .field("has_client_certificate", &self.settings.client_certificate.is_some())
            .field("has_credentials", &self.settings.credentials.is_some())
            .field("schema", &self.settings.schema)
            .finish_non_exhaustive()
    }
}
