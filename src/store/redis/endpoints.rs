//! The servers in a URL, and how to open a plain connection to any server.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::select_ok;
use redis::aio::PubSub;
use redis::{RedisConnectionInfo, RedisResult};
use rustls::CertificateError::{NotValidForName, NotValidForNameContext};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};
use tokio_rustls::TlsConnector;

use super::node_connection::{Address, NodeConnection};
use super::url::{Layout, Security, Server, Url};
use crate::Error;
use crate::store::contract::{CredentialSource, Reply, StoreSettings};
use crate::store::tls::{Checks, client_config};

/// `None` for a single server.
pub(super) type Primary = Option<Address>;

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

pub(super) struct Endpoints {
    /// The URL's servers. Never empty.
    pub(super) seeds: Vec<Server>,
    pub(super) timeout: Duration,
    tls: Option<TlsConnector>,
    is_cluster: bool,
    login: RedisConnectionInfo,
    credentials: Option<CredentialSource>,
}

impl Endpoints {
    pub(super) fn new(url: &Url, settings: &StoreSettings) -> Result<Self, Error> {
        let root = settings.root_certificate.as_deref();
        let own = settings.client_certificate.as_ref();
        let mut tls = None;
        if url.security != Security::Plain {
            let is_checked = url.security == Security::Checked;
            let checks = Checks { authority: is_checked, name: is_checked };
            tls = Some(Arc::new(client_config(checks, root, own)?).into());
        }
        Ok(Self {
            seeds: url.servers.clone(),
            timeout: settings.timeout,
            tls,
            is_cluster: matches!(url.layout, Layout::Cluster),
            login: url.login.clone(),
            credentials: settings.credentials.clone(),
        })
    }

    pub(super) fn is_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub(super) fn database(&self) -> i64 {
        self.login.db()
    }

    /// The URL's servers, unless that names a socket.
    pub(super) fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.seeds.iter().filter_map(|seed| match seed {
            Server::Tcp(address) => Some(address),
            Server::Socket(_) => None,
        })
    }

    pub(super) async fn login(&self) -> Reply<RedisConnectionInfo> {
        let Some(source) = &self.credentials else { return Ok(self.login.clone()) };
        let given = source.ask().await?;
        let login = self.login.clone().set_password(given.password);
        Ok(if given.user.is_empty() { login } else { login.set_username(given.user) })
    }

    /// With no address, it goes to the URL's.
    pub(super) async fn open(
        &self,
        address: Option<Address>,
        login: &RedisConnectionInfo,
    ) -> RedisResult<NodeConnection> {
        NodeConnection::over(self.dial(address).await?, login).await
    }

    pub(super) async fn subscriber(&self, address: Option<Address>) -> Reply<PubSub> {
        let login = self.login().await?;
        let stream = self.dial(address).await.map_err(redis::RedisError::from)?;
        Ok(PubSub::new(&login, stream).await?)
    }

    async fn dial(&self, address: Option<Address>) -> io::Result<Box<dyn Stream>> {
        let address = match address.map_or_else(|| self.seeds[0].clone(), Server::Tcp) {
            Server::Tcp(address) => address,
            #[cfg(unix)]
            Server::Socket(path) => {
                return Ok(Box::new(tokio::net::UnixStream::connect(path).await?));
            }
            #[cfg(not(unix))]
            Server::Socket(_) => return Err(io::ErrorKind::Unsupported.into()),
        };
        let Some(tls) = &self.tls else { return Ok(Box::new(dial_tcp(&address).await?)) };
        let mut dialed = dial_tls(tls, &address, address.0.clone()).await;
        // A cluster's certificates may name its host, and not the addresses that its nodes
        // announce, as Azure's do.
        let hosts = self.addresses().map(|(host, _)| host.clone());
        for host in Vec::from_iter(hosts.filter(|host| self.is_cluster && *host != address.0)) {
            if dialed.as_ref().is_err_and(has_another_name) {
                dialed = dial_tls(tls, &address, host).await;
            }
        }
        dialed
    }
}

/// A host's IPv4 and IPv6 addresses are tried at once, since one kind may lead nowhere.
async fn dial_tcp(address: &Address) -> io::Result<TcpStream> {
    let sockets = lookup_host(address.clone()).await?;
    let attempts = Vec::from_iter(sockets.map(|socket| Box::pin(TcpStream::connect(socket))));
    if attempts.is_empty() {
        return Err(io::ErrorKind::AddrNotAvailable.into());
    }
    let (stream, _) = select_ok(attempts).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// The server's certificate is checked for `name`.
async fn dial_tls(
    tls: &TlsConnector,
    address: &Address,
    name: String,
) -> io::Result<Box<dyn Stream>> {
    let name = ServerName::try_from(name).map_err(io::Error::other)?;
    Ok(Box::new(tls.connect(name, dial_tcp(address).await?).await?))
}

fn has_another_name(error: &io::Error) -> bool {
    matches!(
        error.get_ref().and_then(|cause| cause.downcast_ref()),
        Some(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }))
    )
}
