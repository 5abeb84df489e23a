//! Asks Sentinels where the primary is.
//!
//! A primary that was replaced takes writes until they demote it, which may be ten seconds later.
//! So they are asked at every heartbeat. The client's own lookup would open a connection each time,
//! and believe the first Sentinel alone.

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use redis::{RedisConnectionInfo, RedisResult};
use tokio::sync::watch;
use tokio::time::sleep;

use super::endpoints::Endpoints;
use super::node_connection::{Address, NodeConnection};
use crate::store::contract::{Fault, HEARTBEAT, Reply, Trouble, within};

pub(super) struct Sentinels {
    members: Vec<Member>,
    service: String,
    /// It has no password unless the URL gives the Sentinels one of their own.
    login: RedisConnectionInfo,
    primary: watch::Sender<Option<Address>>,
}

struct Member {
    address: Address,
    connection: Mutex<Option<NodeConnection>>,
}

impl Sentinels {
    pub(super) fn new(endpoints: &Endpoints, service: String, login: RedisConnectionInfo) -> Self {
        let member = |address| Member { address, connection: Mutex::default() };
        let members = endpoints.addresses().cloned().map(member).collect();
        Self { members, service, login, primary: watch::Sender::new(None) }
    }

    /// What most of them say. If none answers, the primary is where it was.
    pub(super) async fn locate(&self, endpoints: &Endpoints) -> Reply<Address> {
        let ask = |member| self.ask(member, endpoints);
        let mut answers = FuturesUnordered::from_iter(self.members.iter().map(ask));
        let mut votes = Vec::new();
        let mut failure = Fault::not_primary();
        let count = |votes: &[Address], one: &Address| votes.iter().filter(|it| *it == one).count();
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(address) => votes.push(address),
                Err(fault) => failure = fault,
            }
            if votes.last().is_some_and(|last| 2 * count(&votes, last) > self.members.len()) {
                break;
            }
        }
        let last = self.primary.borrow().clone();
        let rank = |address: &&Address| (count(&votes, address), last.as_ref() == Some(*address));
        let chosen = votes.iter().chain(&last).max_by_key(rank).cloned().ok_or(failure)?;
        self.primary.send_if_modified(|it| it.replace(chosen.clone()).as_ref() != Some(&chosen));
        Ok(chosen)
    }

    /// Where the primary is, and a future that ends once it has moved.
    pub(super) fn until_failover(
        &self,
        endpoints: &Endpoints,
    ) -> (Option<Address>, impl Future<Output = Fault>) {
        let mut moves = self.primary.subscribe();
        let address = moves.borrow_and_update().clone();
        (address, async move {
            while moves.has_changed().is_ok_and(|has_moved| !has_moved) {
                sleep(HEARTBEAT).await;
                _ = self.locate(endpoints).await;
            }
            Fault::new(Trouble::NotPrimary, "Redis has failed over", "its Sentinels say so")
        })
    }

    pub(super) fn hang_up(&self) {
        self.members.iter().for_each(|member| *member.connection.lock() = None);
    }

    async fn ask(&self, member: &Member, endpoints: &Endpoints) -> Reply<Address> {
        let kept = member.connection.lock().clone();
        let ask = async {
            let mut connection = match kept {
                Some(connection) => connection,
                None => self.connect(member, endpoints).await?,
            };
            *member.connection.lock() = Some(connection.clone());
            Ok(self.query(&mut connection).await?)
        };
        let address = within(2 * endpoints.timeout, ask).await.map_err(|fault| {
            member.connection.lock().take();
            Fault::new(fault.trouble, "cannot ask a Sentinel", fault.error)
        })?;
        let unknown = || format!("`{}`; SENTINEL MASTERS lists their names", self.service);
        address
            .ok_or_else(|| Fault::new(Trouble::Refused, "no Sentinel knows the service", unknown()))
    }

    /// A Sentinel refuses a password that it does not need, so it gets the primary's only on
    /// request.
    async fn connect(&self, member: &Member, endpoints: &Endpoints) -> Reply<NodeConnection> {
        let mut connection = endpoints.open(Some(member.address.clone()), &self.login).await?;
        match self.query(&mut connection).await {
            Err(cause) if cause.code() == Some("NOAUTH") => Ok(endpoints
                .open(Some(member.address.clone()), &endpoints.login().await?.set_db(0))
                .await?),
            _ => Ok(connection),
        }
    }

    async fn query(&self, on: &mut NodeConnection) -> RedisResult<Option<Address>> {
        redis::cmd("SENTINEL")
            .arg("GET-MASTER-ADDR-BY-NAME")
            .arg(&self.service)
            .query_async(on)
            .await
    }
}
