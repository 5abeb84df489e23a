//! One face for a single server and a cluster, and what their errors mean.

use redis::{Cmd, ErrorKind as Kind, FromRedisValue, RedisError, RedisResult};
use tokio::time::Instant;

use super::cluster::Cluster;
use super::endpoints::Primary;
use super::node_connection::NodeConnection;
use crate::store::contract::{Fault, Reply, Trouble};

/// The code with which a script refuses to run past its deadline. The server's time follows.
pub(super) const LATE: &str = "LATE";

/// A connection, for one round trip.
pub(super) struct TimedConnection {
    pub(super) connection: Connection,
    /// No script that is sent on it may run later.
    pub(super) deadline: Instant,
}

#[derive(Clone)]
pub(crate) enum Connection {
    Single(NodeConnection),
    Cluster(Cluster),
}

impl Connection {
    pub(super) async fn send<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        match self {
            Self::Single(single) => command.query_async(&mut single.clone()).await,
            Self::Cluster(cluster) => command.query_async(&mut cluster.client.clone()).await,
        }
    }

    pub(super) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Reply<T> {
        self.send(command).await.map_err(|cause| self.fault(cause))
    }

    pub(super) async fn query_at<T: FromRedisValue>(
        &self,
        primary: &Primary,
        command: &Cmd,
    ) -> Reply<T> {
        match (self, primary) {
            (Self::Cluster(cluster), Some(node)) => Ok(cluster.query_at(node, command).await?),
            _ => self.query(command).await,
        }
    }

    pub(super) async fn primaries(&self) -> Reply<Vec<Primary>> {
        Ok(match self {
            Self::Single(_) => vec![None],
            Self::Cluster(cluster) => cluster.primaries().await?.into_iter().map(Some).collect(),
        })
    }

    pub(super) fn is_misaddressed(&self, cause: &RedisError) -> bool {
        matches!((self, cause.code()), (Self::Single(_), Some("MOVED" | "ASK")))
    }

    pub(super) fn fault(&self, cause: RedisError) -> Fault {
        if self.is_misaddressed(&cause) {
            return Fault::new(Trouble::Refused, "this Redis needs a redis+cluster:// URL", cause);
        }
        cause.into()
    }
}

pub(super) fn refusal(cause: String) -> Fault {
    // Each version has its own words for a script's command that the user may not run.
    let signs = ["no permissions", "No permissions", "user executing the script", "ACL failure"];
    let lacks_rights = signs.iter().any(|sign| cause.contains(sign));
    Fault::new(Trouble::Refused, "Redis refused", cause)
        .with_remedy(lacks_rights.then_some("docs/redis.md lists the rights to grant"))
}

impl From<RedisError> for Fault {
    fn from(cause: RedisError) -> Self {
        let says = |text| cause.detail().is_some_and(|detail| detail.contains(text));
        // Redis wraps the refusal of a script's command in an error of its own.
        let code = match cause.code() {
            _ if says("-READONLY ") => Some("READONLY"),
            code => code,
        };
        let (trouble, what, remedy) = match (code, cause.kind()) {
            (Some(LATE), _) => return Self::past_deadline(),
            (Some("TRYAGAIN"), _) => (Trouble::Migrating, "the key's slot is migrating", None),
            // The client has followed as many redirects as it will.
            (Some("MOVED" | "ASK"), _) => (
                Trouble::Migrating,
                "a shard of the cluster is down, or its slots are moving",
                None,
            ),
            (Some("READONLY" | "NOREPLICAS" | "MASTERDOWN" | "CLUSTERDOWN"), _) => {
                (Trouble::NotPrimary, "this Redis takes no writes", None)
            }
            (Some("NOAUTH" | "WRONGPASS"), _) | (_, Kind::AuthenticationFailed) => {
                (Trouble::Denied, "Redis refused the login", Some(Self::CHECK_THE_LOGIN))
            }
            (Some("LOADING"), _)
            | (_, Kind::Io | Kind::Parse | Kind::ClusterConnectionNotFound) => {
                (Trouble::Unreachable, "cannot reach Redis", None)
            }
            _ if says("cluster support disabled") => {
                (Trouble::Refused, "Redis refused", Some("leave +cluster out of the URL"))
            }
            _ => return refusal(cause.to_string()),
        };
        Self::new(trouble, what, cause).with_remedy(remedy)
    }
}
