//! The one primary of a cluster, its *hub*, at which all nodes listen.
//!
//! A cluster passes each message to all its servers, but loses those that are on their way when a
//! link between two of them breaks, and heartbeats may not notice. A shared table's copy would then
//! end at `local_ttl`, but a linked table's entry might stay for ever. So all that linked tables
//! hear is published at the hub, and crosses no link.
//!
//! The hub is the primary that has the log of tags, since that log's script publishes the notices
//! of tags. When the log's slot moves, every node loses its feed. So it drops what it holds, and
//! sends its last invalidations again.

use std::time::Duration;

use redis::Cmd;
use tokio::time::sleep;

use super::cluster::{Cluster, SlotRange};
use super::connection::Connection;
use super::names::log_key;
use super::node_connection::Address;
use super::state::Redis;
use crate::store::contract::{Fault, PROOF_LIFE, Reply, Trouble, within};

/// Within the life of a proof, and seldom, since each answer lists all the cluster's slots.
const CHECK_PAUSE: Duration = Duration::from_secs(2);

impl Redis {
    pub(super) async fn publish_at_hub(&self, on: &Connection, publish: Cmd) -> Reply<()> {
        match on {
            Connection::Single(_) => on.query(&publish).await,
            Connection::Cluster(it) => Ok(it.run_beside(&log_key(&self.prefix), publish).await?),
        }
    }

    /// Gives the hub's address, and a future that ends when that is no longer the hub.
    pub(super) async fn find_hub(
        &self,
        cluster: Cluster,
    ) -> Reply<(Address, impl Future<Output = Fault> + use<>)> {
        let key = log_key(&self.prefix);
        let SlotRange { primary, id, .. } =
            cluster.range_of(&key, None).await?.ok_or_else(moved)?;
        let address = primary.clone();
        let until_moved = async move {
            loop {
                sleep(CHECK_PAUSE).await;
                let ask = async { Ok(cluster.range_of(&key, Some(&primary)).await?) };
                match within(PROOF_LIFE, ask).await {
                    Ok(Some(range)) if range.id == id => {}
                    Ok(_) => return moved(),
                    Err(fault) => return fault,
                }
            }
        };
        Ok((address, until_moved))
    }
}

fn moved() -> Fault {
    Fault::new(Trouble::Migrating, "the cluster is changing", "the feed's slot has left its server")
}
