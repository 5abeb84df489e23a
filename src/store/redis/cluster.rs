//! A connection to a cluster, and the addresses that its nodes announce.

use std::collections::BTreeSet;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select_ok;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, Slot, SlotAddr};
use redis::{Cmd, ErrorKind, FromRedisValue, RedisConnectionInfo, RedisResult, Value};
use tokio::time::timeout;

use super::endpoints::Endpoints;
use super::node_connection::{Address, NodeConnection, Opener};
use crate::store::contract::Reply;

/// Redirects are retried, and a dead shard only briefly: its keys share round trips with others.
const RETRIES: u32 = 5;
const RETRY_WAITS_MS: [u64; 2] = [5, 100];

#[derive(Clone)]
pub(crate) struct Cluster {
    pub(super) client: ClusterConnection<NodeConnection>,
    opener: Arc<Opener>,
    /// The host in the URL that answered first.
    entrance: Arc<str>,
}

/// Some slots, and the primary that has them.
pub(super) struct SlotRange {
    slots: RangeInclusive<u16>,
    pub(super) primary: Address,
    /// Nodes may know the primary by different addresses, but all know it by this.
    pub(super) id: Option<Value>,
}

impl Cluster {
    pub(super) async fn connect(
        endpoints: Arc<Endpoints>,
        login: RedisConnectionInfo,
    ) -> Reply<Self> {
        let seeds = Vec::from_iter(endpoints.addresses().cloned());
        // A plain connection also names a wrong password or certificate, as the client does not.
        let enter = async |seed: Address| {
            slots().exec_async(&mut endpoints.open(Some(seed.clone()), &login).await?).await?;
            RedisResult::Ok(seed.0)
        };
        let attempts = Vec::from_iter(seeds.iter().map(|seed| enter(seed.clone()).boxed()));
        let (entrance, _) = select_ok(attempts).await?;

        let limit = endpoints.timeout.max(Duration::from_secs(1));
        let opener = Opener::new(Arc::new(move |address| {
            let (endpoints, login) = (endpoints.clone(), login.clone());
            Box::pin(async move {
                let opened = timeout(limit, endpoints.open(Some(address), &login)).await;
                opened.map_err(io::Error::from)?
            })
        }));
        let builder = ClusterClient::builder(seeds)
            .username(&opener.name)
            .retries(RETRIES)
            .min_retry_wait(RETRY_WAITS_MS[0])
            .max_retry_wait(RETRY_WAITS_MS[1]);
        let client = builder.build()?.get_async_generic_connection().await?;
        Ok(Self { client, opener: opener.into(), entrance: entrance.into() })
    }

    pub(super) async fn primaries(&self) -> RedisResult<Vec<Address>> {
        let ranges = ranges(slots().query_async(&mut self.client.clone()).await?, &self.entrance)?;
        Ok(Vec::from_iter(BTreeSet::from_iter(ranges.into_iter().map(|range| range.primary))))
    }

    /// The range that has the key's slot, by the word of the node that is `asked`, or else of any.
    pub(super) async fn range_of(
        &self,
        key: &[u8],
        asked: Option<&Address>,
    ) -> RedisResult<Option<SlotRange>> {
        let answer = match asked {
            Some(node) => self.query_at(node, &slots()).await?,
            None => slots().query_async(&mut self.client.clone()).await?,
        };
        let slot = Some(Slot::for_key(key));
        let has_slot = |range: &SlotRange| range.slots.clone().any(|it| Slot::new(it) == slot);
        Ok(ranges(answer, &self.entrance)?.into_iter().find(has_slot))
    }

    /// Runs a command that has no key on the primary that has this one.
    pub(super) async fn run_beside(&self, key: &[u8], command: Cmd) -> RedisResult<()> {
        let node = SingleNodeRoutingInfo::SpecificNode(Route::with_key(key, SlotAddr::Master));
        let reply = self.client.clone().route_command(command, RoutingInfo::SingleNode(node)).await;
        reply?.extract_error().map(drop)
    }

    pub(super) async fn query_at<T: FromRedisValue>(
        &self,
        node: &Address,
        command: &Cmd,
    ) -> RedisResult<T> {
        let (host, port) = node.clone();
        let route = RoutingInfo::SingleNode(SingleNodeRoutingInfo::ByAddress { host, port });
        match self.client.clone().route_command(command.clone(), route).await {
            // The client knows only the nodes that have slots.
            Err(cause) if cause.kind() == ErrorKind::ClusterConnectionNotFound => {
                command.query_async(&mut (self.opener.open)(node.clone()).await?).await
            }
            reply => Ok(T::from_redis_value(reply?.extract_error()?)?),
        }
    }
}

fn slots() -> Cmd {
    redis::cmd("CLUSTER").arg("SLOTS").take()
}

/// Reads the answer to `CLUSTER SLOTS`. A node with no host is on the one that was `asked`.
fn ranges(answer: Vec<Vec<Value>>, asked: &str) -> RedisResult<Vec<SlotRange>> {
    let range = |mut fields: Vec<Value>| {
        // The replicas follow.
        fields.truncate(3);
        let (first, last, mut node) =
            <(u16, u16, Vec<Value>)>::from_redis_value(Value::Array(fields))?;
        let id = node.get(2).cloned();
        node.truncate(2);
        let (host, port) = <(Option<String>, u16)>::from_redis_value(Value::Array(node))?;
        let host = host.filter(|host| !["", "0.0.0.0", "::"].contains(&host.as_str()));
        let primary = (host.unwrap_or_else(|| asked.into()), port);
        Ok(SlotRange { slots: first..=last, primary, id })
    };
    answer.into_iter().filter(|fields| fields.len() > 2).map(range).collect()
}
