//! 256 callers, beside as many that use the client libraries directly.

use std::sync::Arc;
use std::time::Duration;

use deadpool_postgres::{Manager, Pool};
use ebbcache::Store;
use futures::future::join_all;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncCommands, IntoConnectionInfo};
use tokio::runtime::Runtime;

use crate::rounds::{Entrant, compare};
use crate::servers::crowd::crowd;
use crate::servers::site::{Kind, Site};
use crate::{LATENCIES, Node, TTL, node, value};

const CALLERS: u32 = 256;
const KEYS: u32 = 100 * CALLERS;
pub const ROUNDS: usize = 9;

pub fn entrant<'a, F: Future + Send>(
    runtime: &'a Runtime,
    name: &'static str,
    call: impl Fn(u32) -> F + Clone + Send + 'static,
) -> Entrant<'a> {
    let keyed = move |number| call(number % KEYS);
    let round = move || runtime.block_on(crowd(CALLERS, Duration::from_secs(1), keyed.clone()));
    (name, Box::new(round))
}

fn sets<'a>(runtime: &'a Runtime, name: &'static str, url: &str, nodes: usize) -> Entrant<'a> {
    let connect = (0..nodes).map(async |_| node(&Store::connect(url).await.unwrap()).await);
    let fleet: Arc<[Node]> = runtime.block_on(join_all(connect)).into();
    entrant(runtime, name, move |key| {
        let node = fleet[key as usize % nodes].clone();
        async move { node.set(key, value()).await.unwrap() }
    })
}

pub fn beside_plain_clients(runtime: &Runtime) {
    println!("Calls a second");
    LATENCIES.into_iter().for_each(|latency| on_redis(runtime, latency));
    LATENCIES.into_iter().for_each(|latency| on_postgres(runtime, latency));
}

pub async fn plain_redis(site: &Site) -> MultiplexedConnection {
    let info = site.url.as_str().into_connection_info().unwrap();
    let client =
        redis::Client::open(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)));
    client.unwrap().get_multiplexed_async_connection().await.unwrap()
}

pub fn plain_pool(site: &Site, connections: usize) -> Pool {
    let manager = Manager::new(site.url.parse().unwrap(), tokio_postgres::NoTls);
    Pool::builder(manager).max_size(connections).build().unwrap()
}

fn on_redis(runtime: &Runtime, latency: Duration) {
    let site = Site::new(Kind::Redis, latency);
    let (mut plain, node) = runtime.block_on(async {
        let node = node(&Store::connect(&site.url).await.unwrap()).await;
        node.set_many((0..KEYS).map(|key| (key, value()))).await.unwrap();
        (plain_redis(&site).await, node)
    });
    let entries = Vec::from_iter((0..KEYS).map(|key| (key, value())));
    runtime.block_on(plain.mset::<_, _, ()>(&entries)).unwrap();

    let (reader, plain_reader) = (node.clone(), plain.clone());
    let ours = entrant(runtime, "ebbcache", move |key| {
        let node = reader.clone();
        async move { node.get(&key).await.unwrap().unwrap() }
    });
    let theirs = entrant(runtime, "GET", move |key| {
        let mut plain = plain_reader.clone();
        async move { plain.get::<_, String>(key).await.unwrap() }
    });
    compare(&format!("Redis: get, {latency:?} away"), ROUNDS, vec![ours, theirs]);

    let ours = entrant(runtime, "ebbcache", move |key| {
        let node = node.clone();
        async move { node.set(key, value()).await.unwrap() }
    });
    let theirs = entrant(runtime, "SET", move |key| {
        let mut plain = plain.clone();
        async move { plain.set_ex::<_, _, ()>(key, value(), TTL.as_secs()).await.unwrap() }
    });
    compare(&format!("Redis: set, {latency:?} away"), ROUNDS, vec![ours, theirs]);
}

/// Each entrant has its own server, so that no node hears of another entrant's writes.
fn on_postgres(runtime: &Runtime, latency: Duration) {
    let sites = [(); 3].map(|()| Site::new(Kind::Postgres, latency));
    let pool = plain_pool(&sites[2], 64);
    let table = "CREATE TABLE plain (key INT8 PRIMARY KEY, value TEXT, expired_at TIMESTAMPTZ)";
    runtime.block_on(async { pool.get().await.unwrap().batch_execute(table).await.unwrap() });
    let upserts = entrant(runtime, "64 connections of upserts", move |key| {
        let pool = pool.clone();
        async move {
            let upsert = "INSERT INTO plain VALUES ($1, $2, now() + '10 minutes')
                ON CONFLICT (key) DO UPDATE SET value = $2, expired_at = excluded.expired_at";
            let client = pool.get().await.unwrap();
            let upsert = client.prepare_cached(upsert).await.unwrap();
            client.execute(&upsert, &[&i64::from(key), &value()]).await.unwrap()
        }
    });
    let one = sets(runtime, "one node", &sites[0].url, 1);
    let four = sets(runtime, "four nodes", &sites[1].url, 4);
    compare(&format!("PostgreSQL: set, {latency:?} away"), ROUNDS, vec![one, four, upserts]);
}
