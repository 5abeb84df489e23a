//! Opens connections, each with the login of the moment.

use deadpool::managed::{Manager, Metrics, RecycleError, RecycleResult};
use deadpool_postgres::ClientWrapper;
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{Client, Config, Connection, Socket};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::store::contract::{CredentialSource, Fault, Reply};

type TlsStream = <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream;

pub(crate) struct Dialer {
    pub(super) config: Config,
    pub(super) tls: MakeRustlsConnect,
    pub(super) credentials: Option<CredentialSource>,
}

impl Dialer {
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
}

impl Manager for Dialer {
    type Type = ClientWrapper;
    type Error = Fault;

    async fn create(&self) -> Reply<ClientWrapper> {
        let (client, connection) = self.dial().await?;
        // The client's next statement reports a connection that has failed.
        Ok(ClientWrapper::new(client, tokio::spawn(async { _ = connection.await })))
    }

    async fn recycle(&self, client: &mut ClientWrapper, _: &Metrics) -> RecycleResult<Fault> {
        if client.is_closed() { Err(RecycleError::message("it has closed")) } else { Ok(()) }
    }
}
