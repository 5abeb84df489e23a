//! Opens connections, each with the login of the moment.
//!
//! A connection is *direct* if the server's session started with its `application_name`, which is
//! `ebbcache` unless the URL gives another. Only a direct session gets settings, prepared
//! statements or `LISTEN`. Behind a pooler, each write is a transaction with settings of its own,
//! and nothing stays on the session.

use std::ops::Deref;
use std::time::SystemTime;

use deadpool::managed::{Manager, Metrics, RecycleError, RecycleResult};
use deadpool_postgres::ClientWrapper;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Config, Connection, Socket};

use super::tls::{self, Tls, TlsStream};
use super::{sql, url};
use crate::Error;
use crate::store::contract::{ClockReading, CredentialSource, Fault, Reply, StoreSettings};

pub(crate) struct Dialer {
    pub(super) config: Config,
    pub(super) tls: Tls,
    pub(super) credentials: Option<CredentialSource>,
}

/// What a server said when a connection opened.
#[derive(Clone, Copy)]
pub(super) struct Greeting {
    pub(super) is_read_only: bool,
    pub(super) clock: ClockReading,
    /// The server's session was started by this connection, and not by a pooler.
    pub(super) is_direct: bool,
}

pub(crate) struct SqlConnection {
    client: ClientWrapper,
    pub(super) greeting: Greeting,
}

impl Deref for SqlConnection {
    type Target = ClientWrapper;

    fn deref(&self) -> &ClientWrapper {
        &self.client
    }
}

impl SqlConnection {
    pub(crate) fn is_read_only(&self) -> bool {
        self.greeting.is_read_only
    }
}

impl Dialer {
    /// Also gives the schema that the URL names.
    pub(crate) fn new(settings: &StoreSettings) -> Result<(Self, Option<String>), Error> {
        let (mut config, extras) = url::parse(&settings.url)?;
        let (ssl_mode, tls) = tls::configure(&extras, settings)?;
        config.ssl_mode(ssl_mode);
        Ok((Self { config, tls, credentials: settings.credentials.clone() }, extras.schema))
    }

    /// Dropping the connection closes it.
    pub(crate) async fn open(&self) -> Reply<SqlConnection> {
        let (client, connection) = self.dial().await?;
        // The client's next statement reports a connection that has failed.
        let client = ClientWrapper::new(client, tokio::spawn(async { _ = connection.await }));
        Ok(SqlConnection { greeting: self.greet(&client).await?, client })
    }

    pub(super) async fn dial(&self) -> Reply<(Client, Connection<Socket, TlsStream>)> {
        let mut config = self.config.clone();
        if let Some(source) = &self.credentials {
            let given = source.ask().await?;
            config.password(given.password);
            if !given.user.is_empty() {
                config.user(given.user);
            }
        }
        Ok(config.connect(self.tls.clone()).await?)
    }

    pub(super) async fn greet(&self, client: &Client) -> Reply<Greeting> {
        let name = self.config.get_application_name();
        let row = client.query_typed_one(sql::GREET, &[(&name, Type::TEXT)]).await?;
        Ok(Greeting {
            is_read_only: row.try_get(0)?,
            clock: ClockReading::just_received(row.try_get::<_, SystemTime>(1)?),
            is_direct: row.try_get(2)?,
        })
    }
}

impl Manager for Dialer {
    type Type = SqlConnection;
    type Error = Fault;

    async fn create(&self) -> Reply<SqlConnection> {
        self.open().await
    }

    async fn recycle(&self, client: &mut SqlConnection, _: &Metrics) -> RecycleResult<Fault> {
        if client.is_closed() { Err(RecycleError::message("it has closed")) } else { Ok(()) }
    }
}
