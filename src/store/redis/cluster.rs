//! A connection to a cluster, and the addresses that its nodes announce.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select_ok;
use redis::cluster::{ClusterClient, NodeAddress};
use redis::cluster_async::ClusterConnection;
use redis::io::AsyncDNSResolver;
use redis::{
    Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, RedisConnectionInfo, RedisFuture,
    RedisResult, Value,
};
use tokio::time::timeout;

use super::endpoints::{Address, Endpoints, open};
use super::url::tcp_settings;
use crate::store::contract::Reply;

/// Redirects are retried, and a dead shard only briefly: its keys share round trips with others.
const RETRIES: u32 = 5;
const RETRY_WAITS_MS: [u64; 2] = [5, 100];
/// Nodes that are asked for their certificate. Some may be down.
const PROBES: usize = 3;

#[derive(Clone)]
pub(crate) struct Cluster {
    pub(super) client: ClusterConnection,
    /// The server in the URL that answered first.
    entrance: Arc<Address>,
    /// Certificates name the entrance's host, and not the announced addresses.
    is_aliased: bool,
}

impl Cluster {
    pub(super) async fn connect(endpoints: &Endpoints, login: &RedisConnectionInfo) -> Reply<Self> {
        // A plain connection also names a wrong password or certificate, as the client does not.
        let enter = async |seed: &ConnectionInfo| {
            let address = NodeAddress::try_from(seed.addr())?;
            let reply = slots().query_async(&mut open(seed.clone(), login).await?).await?;
            RedisResult::Ok((shards(reply, address.host())?, address))
        };
        let ((shards, entrance), _) =
            select_ok(endpoints.seeds.iter().map(|seed| enter(seed).boxed())).await?;
        let entrance = (entrance.host().to_string(), entrance.port());
        let elsewhere = shards.into_iter().flatten().filter(|(host, _)| *host != entrance.0);
        let elsewhere = Vec::from_iter(BTreeSet::from_iter(elsewhere));
        let is_aliased = has_unnamed(endpoints, login, &elsewhere).await;

        let seeds = endpoints.seeds.iter().map(|it| it.clone().set_redis_settings(login.clone()));
        let mut builder = ClusterClient::builder(seeds)
            .tcp_settings(tcp_settings())
            .retries(RETRIES)
            .min_retry_wait(RETRY_WAITS_MS[0])
            .max_retry_wait(RETRY_WAITS_MS[1])
            .connection_timeout(endpoints.timeout.max(Duration::from_secs(1)));
        if let Some(certificates) = endpoints.certificates.clone() {
            builder = builder.certs(certificates);
        }
        if is_aliased {
            let aliases = Aliases::new(endpoints, elsewhere);
            builder = builder.node_address_map(aliases.on(&entrance.0)).async_dns_resolver(aliases);
        }
        let client = builder.build()?.get_async_connection().await?;
        Ok(Self { client, entrance: entrance.into(), is_aliased })
    }

    pub(super) async fn primaries(&self) -> RedisResult<Vec<Address>> {
        let shards =
            shards(slots().query_async(&mut self.client.clone()).await?, &self.entrance.0)?;
        let primaries = shards.into_iter().filter_map(|nodes| nodes.into_iter().next());
        Ok(Vec::from_iter(BTreeSet::from_iter(primaries)))
    }

    /// The one node to subscribe on, if the announced ones would fail the check of their name.
    pub(super) fn only_named_node(&self) -> Option<Address> {
        self.is_aliased.then(|| (*self.entrance).clone())
    }
}

fn slots() -> Cmd {
    redis::cmd("CLUSTER").arg("SLOTS").take()
}

/// Each range's primary, and then its replicas. A node with no host is on the one that was `asked`.
fn shards(ranges: Vec<Vec<Value>>, asked: &str) -> RedisResult<Vec<Vec<Address>>> {
    let address = |node: Value| {
        let mut node = Vec::<Value>::from_redis_value(node)?;
        node.truncate(2);
        let (host, port) = <(Option<String>, u16)>::from_redis_value(Value::Array(node))?;
        let host = host.filter(|host| !["", "0.0.0.0", "::"].contains(&host.as_str()));
        Ok((host.unwrap_or_else(|| asked.into()), port))
    };
    ranges.into_iter().map(|range| range.into_iter().skip(2).map(address).collect()).collect()
}

/// Whether these nodes' certificates leave out the addresses that they announce, as Azure's do.
async fn has_unnamed(
    endpoints: &Endpoints,
    login: &RedisConnectionInfo,
    nodes: &[Address],
) -> bool {
    let is_checked =
        matches!(endpoints.seeds[0].addr(), ConnectionAddr::TcpTls { insecure: false, .. });
    if nodes.is_empty() || !is_checked {
        return false;
    }
    let probe = async |node: &Address| match open(endpoints.server(Some(node.clone())), login).await
    {
        Err(cause) => cause.to_string().contains("not valid for name").then_some(true).ok_or(()),
        Ok(_) => Ok(false),
    };
    let probes = select_ok(nodes.iter().take(PROBES).map(|node| probe(node).boxed()));
    matches!(timeout(endpoints.timeout, probes).await, Ok(Ok((true, _))))
}

/// The client checks a certificate against the host that it dials. So it is told that each node is
/// on the URL's host, at a made-up port, and this resolves that port to the announced address.
struct Aliases(HashMap<u16, Address>);

impl Aliases {
    fn new(endpoints: &Endpoints, nodes: Vec<Address>) -> Self {
        let seeds = endpoints.seeds.iter().filter_map(|it| NodeAddress::try_from(it.addr()).ok());
        let taken = Vec::from_iter(seeds.map(|seed| seed.port()));
        Self((1..=u16::MAX).filter(|port| !taken.contains(port)).zip(nodes).collect())
    }

    fn on(&self, named: &str) -> HashMap<NodeAddress, NodeAddress> {
        let alias = |(made_up, (host, port)): (&u16, &Address)| {
            (NodeAddress::new(host.as_str(), *port), NodeAddress::new(named, *made_up))
        };
        self.0.iter().map(alias).collect()
    }
}

impl AsyncDNSResolver for Aliases {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        host: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        let real = self.0.get(&port).cloned().unwrap_or_else(|| (host.into(), port));
        Box::pin(async move { Ok(Box::new(tokio::net::lookup_host(real).await?) as _) })
    }
}
