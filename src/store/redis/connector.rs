//! Opens connections: to one server, to a cluster, or to the primary that Sentinels name.

use std::sync::Arc;

use super::cluster::Cluster;
use super::connection::Connection;
use super::endpoints::Endpoints;
use super::sentinel::Sentinels;
use super::url::{self, Layout};
use crate::Error;
use crate::store::contract::{Reply, StoreSettings};

pub(super) struct Connector {
    pub(super) endpoints: Arc<Endpoints>,
    pub(super) sentinels: Option<Sentinels>,
    is_cluster: bool,
}

impl Connector {
    pub(super) fn new(settings: &StoreSettings) -> Result<Self, Error> {
        let has_certificates =
            settings.root_certificate.is_some() || settings.client_certificate.is_some();
        let url = url::parse(&settings.url, has_certificates)?;
        let endpoints = Arc::new(Endpoints::new(&url, settings)?);
        let is_cluster = matches!(url.layout, Layout::Cluster);
        let sentinels = match url.layout {
            Layout::Sentinel { service, login } => Some(Sentinels::new(&endpoints, service, login)),
            Layout::Single | Layout::Cluster => None,
        };
        Ok(Self { endpoints, sentinels, is_cluster })
    }

    pub(super) async fn connect(&self) -> Reply<Connection> {
        let endpoints = &self.endpoints;
        let login = endpoints.login().await?;
        if self.is_cluster {
            return Cluster::connect(endpoints.clone(), login).await.map(Connection::Cluster);
        }
        let address = match &self.sentinels {
            Some(sentinels) => Some(sentinels.locate(endpoints).await?),
            None => None,
        };
        Ok(Connection::Single(endpoints.open(address, &login).await?))
    }

    pub(super) fn hang_up_on_sentinels(&self) {
        if let Some(sentinels) = &self.sentinels {
            sentinels.hang_up();
        }
    }
}
