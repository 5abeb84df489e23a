//! Opens connections: to one server, to a cluster, or to the primary that Sentinels name.

use super::cluster::Cluster;
use super::connection::Connection;
use super::endpoints::{Endpoints, open};
use super::sentinel::Sentinels;
use super::url::{self, Layout, Url};
use crate::Error;
use crate::store::contract::{Reply, StoreSettings};

pub(super) struct Connector {
    pub(super) endpoints: Endpoints,
    pub(super) sentinels: Option<Sentinels>,
    is_cluster: bool,
}

impl Connector {
    pub(super) fn new(settings: &StoreSettings) -> Result<Self, Error> {
        let Url { servers, login, layout } = url::parse(&settings.url)?;
        let endpoints = Endpoints::new(servers, login, settings)?;
        let is_cluster = matches!(layout, Layout::Cluster);
        let sentinels = match layout {
            Layout::Sentinel { service, login } => {
                Some(Sentinels::new(&endpoints.seeds, service, login))
            }
            Layout::Single | Layout::Cluster => None,
        };
        Ok(Self { endpoints, sentinels, is_cluster })
    }

    pub(super) async fn connect(&self) -> Reply<Connection> {
        let endpoints = &self.endpoints;
        let login = endpoints.login().await?;
        if self.is_cluster {
            return Cluster::connect(endpoints, &login).await.map(Connection::Cluster);
        }
        let address = match &self.sentinels {
            Some(sentinels) => Some(sentinels.locate(endpoints).await?),
            None => None,
        };
        Ok(Connection::Single(open(endpoints.server(address), &login).await?))
    }

    pub(super) fn hang_up_on_sentinels(&self) {
        if let Some(sentinels) = &self.sentinels {
            sentinels.hang_up();
        }
    }
}
