//! The settings of a followed database, and connecting with them.

use std::fmt;
use std::time::Duration;

use super::answers::within;
use super::common::{CONNECT_LIMIT, Common};
use super::handle::Database;
use super::setup;
use crate::store::contract::{ClientCertificate, CredentialSource, StoreSettings};
use crate::store::{Dialer, check_schema_name, normalize_url};
use crate::{BoxError, Credentials, Error, ErrorKind};

/// Settings for a [`Database`].
///
/// ```
/// let builder = ebbcache::Database::builder("postgres://db.internal/shop").schema("cache");
/// assert!(format!("{builder:?}").contains("cache"));
/// // Then `builder.connect().await?`.
/// ```
#[derive(Clone)]
#[must_use]
pub struct DatabaseBuilder {
    settings: StoreSettings,
    poll_interval: Duration,
}

impl Database {
    /// Connects with the default settings: see [`DatabaseBuilder::connect`].
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// // A service passes a URL such as "postgres://app@db.internal/shop".
    /// let error = ebbcache::Database::connect("db.internal").await.unwrap_err();
    /// assert_eq!(error.kind(), ebbcache::ErrorKind::Config);
    /// # });
    /// ```
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Self::builder(url).connect().await
    }

    /// Settings for the database at a `postgres://` URL, which takes the same options as a
    /// [store's](crate::Store::builder).
    ///
    /// ```
    /// let builder = ebbcache::Database::builder("postgres://app:hunter2@db.internal/shop");
    /// assert!(!format!("{builder:?}").contains("hunter2"), "it is safe to log");
    /// ```
    pub fn builder(url: &str) -> DatabaseBuilder {
        let poll_interval = Duration::from_millis(50);
        DatabaseBuilder { settings: StoreSettings::new(url), poll_interval }
    }
}

impl DatabaseBuilder {
    /// How often this node asks for changes, and so about how long an old value can be served after
    /// a commit. It is 50 ms by default, and from 1 ms to 1 s.
    ///
    /// ```
    /// let builder = ebbcache::Database::builder("postgres://db.internal/shop");
    /// let builder = builder.poll_interval(std::time::Duration::from_millis(200));
    /// assert!(format!("{builder:?}").contains("200ms"));
    /// ```
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.poll_interval = interval.clamp(Duration::from_millis(1), Duration::from_secs(1));
        self
    }

    /// The SQL schema for the log and the triggers' functions, in place of the URL's `schema` or
    /// the first on the role's search path. The name is 1 to 63 bytes, and is taken exactly as
    /// given. A missing schema is created.
    ///
    /// ```
    /// let builder = ebbcache::Database::builder("postgres://db.internal/shop").schema("cache");
    /// assert!(format!("{builder:?}").contains("cache"));
    /// ```
    pub fn schema(mut self, name: impl Into<String>) -> Self {
        self.settings.schema = Some(name.into());
        self
    }

    /// As [`StoreBuilder::root_certificate`](crate::StoreBuilder::root_certificate).
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Database::builder("postgres://localhost/shop");
    /// // A service passes `std::fs::read("authority.pem")?`.
    /// let error = builder.root_certificate("not PEM").connect().await.unwrap_err();
    /// assert_eq!(error.kind(), ebbcache::ErrorKind::Config);
    /// # });
    /// ```
    pub fn root_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.settings.root_certificate = Some(pem.into());
        self
    }

    /// As [`StoreBuilder::client_certificate`](crate::StoreBuilder::client_certificate).
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let builder = ebbcache::Database::builder("postgres://localhost/shop");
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

    /// As [`StoreBuilder::credentials`](crate::StoreBuilder::credentials).
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// use ebbcache::{Credentials, Database};
    /// let builder = Database::builder("postgres://localhost/shop").credentials(|| async {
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

    /// Connects, and makes nothing in the database yet. Its task runs on this runtime.
    ///
    /// It fails with `Config` for a bad URL or setting, a standby, CockroachDB, or PostgreSQL
    /// before 13. It fails with `Store` if the server refuses, or has not answered in 4 s.
    /// Cancelling it closes what it opened.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let error = ebbcache::Database::builder("mysql://db.internal").connect().await.unwrap_err();
    /// assert!(error.to_string().contains("postgres://"), "the error says what a URL needs");
    /// # });
    /// ```
    pub async fn connect(self) -> Result<Database, Error> {
        let Self { mut settings, poll_interval } = self;
        let url = normalize_url(&settings.url).ok().filter(|url| url.starts_with("postgres"));
        let cause = "the database's URL must start with postgres:// or postgresql://";
        settings.url = url.ok_or_else(|| Error::config(cause))?;
        let (dialer, url_schema) = Dialer::new(&settings)?;
        let schema = settings.schema.or(url_schema.clone());
        [&schema, &url_schema].into_iter().flatten().try_for_each(|it| check_schema_name(it))?;
        if tokio::runtime::Handle::try_current().is_err() {
            return Err(Error::new(ErrorKind::NoRuntime, "connecting needs a Tokio runtime"));
        }

        let connect = async {
            let client = dialer.open().await?;
            Ok((setup::survey(&client, schema).await?, client))
        };
        let ((names, role), client) =
            within(CONNECT_LIMIT, connect).await.map_err(|fault| fault.error)?;
        Ok(Database::start(Common::new(dialer, names, role), client, url_schema, poll_interval))
    }
}

/// The URL stays out, since it may hold a password.
impl fmt::Debug for DatabaseBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DatabaseBuilder")
            .field("poll_interval", &self.poll_interval)
            .field("schema", &self.settings.schema)
            .finish_non_exhaustive()
    }
}
