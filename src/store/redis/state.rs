//! A node's connections to Redis, and what it knows of the server.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::clocks::Clocks;
use super::connection::Connection;
use super::connector::Connector;
use super::pruner::Pruner;
use crate::Error;
use crate::store::contract::{Fault, Liveness, Reply, StoreSettings, Trouble};

/// A connection that opens when it is first needed.
#[derive(Default)]
pub(super) struct LazyConnection(Mutex<Arc<OnceCell<Connection>>>);

impl LazyConnection {
    pub(super) fn cell(&self) -> Arc<OnceCell<Connection>> {
        self.0.lock().clone()
    }

    /// Those who use the old connection may finish.
    pub(super) fn reset(&self) {
        *self.0.lock() = Arc::default();
    }
}

pub(crate) struct Redis {
    pub(super) connector: Connector,
    pub(super) timeout: Duration,
    pub(super) liveness: Liveness,
    pub(super) clocks: Clocks,
    pub(super) calls: LazyConnection,
    /// For heartbeats and leases.
    pub(super) urgent: LazyConnection,
    /// For large values, which would hold up all that is behind them. It has its last use.
    pub(super) large: Mutex<Option<(Connection, Instant)>>,
    pub(super) pruner: Pruner,
    pub(super) prefix: String,
    /// It names the database, since channels are common to all of a server's databases.
    pub(super) channel: String,
    /// No entry has this key.
    unused_key: String,
    /// Its one address hides shards, as on Redis Cloud, so a script may have only one key.
    pub(super) has_slots: AtomicBool,
}

impl Redis {
    pub(crate) fn new(settings: &StoreSettings) -> Result<Self, Error> {
        let connector = Connector::new(settings)?;
        let prefix = settings.prefix.clone();
        Ok(Self {
            timeout: settings.timeout,
            liveness: Liveness::default(),
            clocks: Clocks::default(),
            calls: LazyConnection::default(),
            urgent: LazyConnection::default(),
            large: Mutex::default(),
            pruner: Pruner::default(),
            channel: format!("{prefix}:feed:{}", connector.endpoints.database()),
            unused_key: format!("{prefix}:heartbeat"),
            has_slots: AtomicBool::new(false),
            connector,
            prefix,
        })
    }

    pub(super) async fn open(&self) -> Reply<Connection> {
        let connection = self.connector.connect().await?;
        match self.check_primary(&connection).await {
            Err(fault) if fault.trouble == Trouble::NotPrimary => self.liveness.strayed(),
            checked => checked?,
        }
        Ok(connection)
    }

    /// A replica refuses this command, and a full primary does not. It changes nothing.
    pub(super) async fn check_primary(&self, connection: &Connection) -> Reply<()> {
        let check = connection.send::<()>(redis::cmd("PEXPIRE").arg(&self.unused_key).arg(1)).await;
        let Err(cause) = check else { return Ok(()) };
        match (connection.is_misaddressed(&cause), connection.fault(cause)) {
            (false, Fault { trouble: Trouble::Refused, .. }) => Ok(()),
            (_, fault) => Err(fault),
        }
    }
}
