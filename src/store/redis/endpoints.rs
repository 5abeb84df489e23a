//! The servers in a URL, and how to open a plain connection to any server.

use std::time::Duration;

use redis::aio::{MultiplexedConnection, PubSub};
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, ConnectionInfo,
    RedisConnectionInfo, RedisResult, TlsCertificates,
};
use rustls::crypto::{CryptoProvider, aws_lc_rs};

use crate::store::contract::{CredentialSource, Reply, StoreSettings};
use crate::store::tls;
use crate::{Error, ErrorKind};

/// A host and a port.
pub(super) type Address = (String, u16);
/// `None` for a single server.
pub(super) type Primary = Option<Address>;

pub(super) struct Endpoints {
    /// The URL's servers, with the certificates and no login. Never empty.
    pub(super) seeds: Vec<ConnectionInfo>,
    pub(super) certificates: Option<TlsCertificates>,
    pub(super) timeout: Duration,
    login: RedisConnectionInfo,
    credentials: Option<CredentialSource>,
}

impl Endpoints {
    pub(super) fn new(
        servers: Vec<ConnectionInfo>,
        login: RedisConnectionInfo,
        settings: &StoreSettings,
    ) -> Result<Self, Error> {
        // The client takes the process's provider, and panics if rustls cannot choose one.
        if is_tls(&servers[0]) && CryptoProvider::get_default().is_none() {
            _ = aws_lc_rs::default_provider().install_default();
        }
        let certificates = certificates(settings)?;
        let certify = |server| match certificates.clone() {
            Some(certificates) => Client::build_with_tls(server, certificates)
                .map(|client| client.get_connection_info().clone())
                .map_err(|it| Error::caused(ErrorKind::Config, "cannot use the certificates", it)),
            None => Ok(server),
        };
        let seeds = servers.into_iter().map(certify).collect::<Result<Vec<_>, _>>()?;
        let credentials = settings.credentials.clone();
        Ok(Self { seeds, certificates, timeout: settings.timeout, login, credentials })
    }

    pub(super) fn is_tls(&self) -> bool {
        is_tls(&self.seeds[0])
    }

    pub(super) fn database(&self) -> i64 {
        self.login.db()
    }

    pub(super) async fn login(&self) -> Reply<RedisConnectionInfo> {
        let Some(source) = &self.credentials else { return Ok(self.login.clone()) };
        let given = source.ask().await?;
        let login = self.login.clone().set_password(given.password);
        Ok(if given.user.is_empty() { login } else { login.set_username(given.user) })
    }

    pub(super) async fn subscriber(&self, address: Option<Address>) -> Reply<PubSub> {
        let server = self.server(address).set_redis_settings(self.login().await?);
        Ok(Client::open(server)?.get_async_pubsub().await?)
    }

    /// With no address, it is the URL's.
    pub(super) fn server(&self, address: Option<Address>) -> ConnectionInfo {
        let seed = self.seeds[0].clone();
        let mut place = seed.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
            &mut place
            && let Some(address) = address
        {
            (*host, *port) = address;
        }
        seed.set_addr(place)
    }
}

fn is_tls(server: &ConnectionInfo) -> bool {
    matches!(server.addr(), ConnectionAddr::TcpTls { .. })
}

pub(super) async fn open(
    server: ConnectionInfo,
    login: &RedisConnectionInfo,
) -> RedisResult<MultiplexedConnection> {
    let untimed =
        AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let client = Client::open(server.set_redis_settings(login.clone()))?;
    client.get_multiplexed_async_connection_with_config(&untimed).await
}

/// They are checked here, since the client would fail later and say less.
fn certificates(settings: &StoreSettings) -> Result<Option<TlsCertificates>, Error> {
    let root_cert = settings.root_certificate.clone();
    let own = settings.client_certificate.clone();
    root_cert.as_deref().map(tls::root_certificates).transpose()?;
    own.as_ref().map(tls::identity).transpose()?;
    let client_tls = own.map(|own| ClientTlsConfig { client_cert: own.chain, client_key: own.key });
    let has_any = client_tls.is_some() || root_cert.is_some();
    Ok(has_any.then_some(TlsCertificates { client_tls, root_cert }))
}
