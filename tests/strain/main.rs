//! Shared tables on real servers, under too much load and through failovers.

mod busy_keys;
mod cuts;
mod failed_writes;
mod failover;
#[allow(dead_code, reason = "the `shared` tests use the rest")]
#[path = "../shared/fleet.rs"]
mod fleet;
mod following;
mod links;
#[path = "../support/log.rs"]
mod log;
mod overload;
#[allow(dead_code, reason = "other tests and the benchmarks use the rest")]
#[path = "../support"]
mod servers {
    pub mod offer;
    pub mod pair;
    pub mod pgbouncer;
    pub mod postgres;
    pub mod process;
    pub mod proxy;
    pub mod redis;
    pub mod sentinel;
    pub mod site;
}
mod torture;
#[path = "../support/waiting.rs"]
mod waiting;

use ebbcache::Store;
use futures::future::try_join_all;
use tokio::sync::RwLock;

use fleet::Fleet;

/// A test that saturates the machine writes this, and any other reads it.
static MACHINE: RwLock<()> = RwLock::const_new(());

/// Nodes with the default settings.
async fn connect(url: &str, nodes: usize) -> Fleet {
    Fleet::new(try_join_all((0..nodes).map(|_| Store::connect(url))).await.unwrap())
}
