//! The queue and its tasks on the paused clock, in front of a simulated server.

mod failed_writes;
mod lifetime;
mod links;
mod overload;
mod repeats;
mod rows;
mod simulated;

use std::time::Duration;

use tokio::time::sleep;

use crate::store::contract::Trouble;
use crate::{Builder, Error, ErrorKind, SharedTable, Store, Table};
use simulated::Simulated;

type Node = SharedTable<u32, u32>;

const TIMEOUT: Duration = Duration::from_secs(1);
/// What the loader gives for every key.
const LOADED: u32 = 777;

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn named(name: &str) -> Builder<u32, u32> {
    Table::builder().name(name)
}

async fn plain(store: &Store) -> Node {
    named("rows").build_shared(store).await.unwrap()
}

async fn loading(store: &Store) -> Node {
    named("rows").loader_fn(|_| async { Ok(Some(LOADED)) }).build_shared(store).await.unwrap()
}

fn kind<T>(result: Result<T, Error>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

const DOWN: Option<Trouble> = Some(Trouble::Unreachable);

/// A server that holds keys 1 to 3, and the store of a node that has just lost it.
async fn outage() -> (Simulated, Store) {
    let server = Simulated::default();
    let store = server.store().await;
    plain(&store).await.set_many([(1, 1), (2, 1), (3, 1)]).await.unwrap();
    sleep(ms(10)).await;
    server.go(DOWN).await;
    (server, store)
}

async fn stored(server: &Simulated) -> Vec<Option<u32>> {
    let found = plain(&server.store().await).await.get_many(1..=3).await.unwrap();
    (1..=3).map(|key| found.get(&key).copied()).collect()
}
