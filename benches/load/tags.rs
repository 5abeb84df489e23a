//! What an invalidation costs as a table grows, and what tags leave behind.

use std::ops::Range;
use std::time::{Duration, Instant};

use ebbcache::{Expiry, SharedTable, Store, Table};
use tokio::runtime::Runtime;
use tokio::time::sleep;

use crate::rounds::{Entrant, compare};
use crate::servers::pair::psql;
use crate::servers::process::Process;
use crate::servers::site::Kind;
use crate::servers::{postgres, redis};

const MILLION: u32 = 1_000_000;
const ENTRIES_PER_TAG: u32 = 100;
const ROUNDS: usize = 41;

/// A store on loopback, with the servers that it needs.
fn servers(name: &str) -> (Vec<Process>, Option<String>) {
    let (server, kind) = match name {
        "embedded" => return (Vec::new(), None),
        "Redis Cluster" => {
            let (nodes, url) = redis::cluster();
            return (nodes, Some(url));
        }
        "Redis" => (redis::server(&[]), Kind::Redis),
        _ => (postgres::server(&[], &[]), Kind::Postgres),
    };
    let url = kind.url(server.port);
    (vec![server], Some(url))
}

/// A value is its entry's tag.
async fn tagged(url: Option<&str>, expiry: Expiry) -> SharedTable<u32, u32> {
    let store = match url {
        Some(url) => Store::builder(url).timeout(Duration::from_secs(10)).connect().await.unwrap(),
        None => Store::memory(),
    };
    let builder = Table::builder().name("bench").expiry(expiry).local_ttl(Duration::ZERO);
    builder.tags_by(|_, tag: &u32| [tag.to_string()]).build_shared(&store).await.unwrap()
}

/// A tag's entries are spread over the whole table.
fn among<'a>(
    runtime: &'a Runtime,
    name: &'static str,
    size: u32,
    url: Option<&str>,
) -> Entrant<'a> {
    let (node, tags) = (runtime.block_on(tagged(url, Expiry::NEVER)), size / ENTRIES_PER_TAG);
    runtime.block_on(node.set_many((0..size).map(|key| (key, key % tags)))).unwrap();
    let mut turns: Range<u32> = 0..tags;
    let round = move || {
        let (tag, began) = (turns.next().unwrap(), Instant::now());
        runtime.block_on(node.invalidate_tag(&tag.to_string())).unwrap();
        let (took, keys) = (began.elapsed(), || (tag..size).step_by(tags as usize));
        assert!(runtime.block_on(node.get_many(keys())).unwrap().is_empty());
        runtime.block_on(node.set_many(keys().map(|key| (key, tag)))).unwrap();
        took.as_secs_f64() * 1e3
    };
    (name, Box::new(round))
}

pub fn invalidations(runtime: &Runtime) {
    println!("Milliseconds to invalidate {ENTRIES_PER_TAG} entries");
    for name in ["embedded", "Redis", "Redis Cluster", "PostgreSQL"] {
        let (large, small) = (servers(name), servers(name));
        let entrants = vec![
            among(runtime, "among a million", MILLION, large.1.as_deref()),
            among(runtime, "among 10,000", 10_000, small.1.as_deref()),
        ];
        compare(name, ROUNDS, entrants);
    }
}

/// Its keys or rows, and its bytes.
fn contents(name: &str, server: &Process) -> (u64, u64) {
    if name == "Redis" {
        let memory = redis::run::<::redis::InfoDict>(server, "INFO").get("used_memory");
        return (redis::run(server, "DBSIZE"), memory.unwrap());
    }
    let [rows, bytes] = [
        "SELECT (SELECT count(*) FROM ebbcache_entries) + (SELECT count(*) FROM ebbcache_tags)",
        "SELECT pg_total_relation_size('ebbcache_entries') + pg_total_relation_size('ebbcache_tags')",
    ]
    .map(|query| psql(server, query).parse().unwrap());
    (rows, bytes)
}

pub async fn litter() {
    for name in ["Redis", "PostgreSQL"] {
        let (servers, url) = servers(name);
        let node = tagged(url.as_deref(), Expiry::ttl(Duration::from_secs(20))).await;
        let settle = async || {
            while contents(name, &servers[0]).0 > 0 {
                sleep(Duration::from_secs(2)).await;
            }
            sleep(Duration::from_secs(5)).await;
            contents(name, &servers[0])
        };
        // So that the server has its scripts, tables and buffers.
        node.set_many((0..1_000).map(|key| (key, key))).await.unwrap();
        let before = settle().await;
        node.set_many((0..MILLION).map(|key| (key, key))).await.unwrap();
        let (full, began) = (contents(name, &servers[0]), Instant::now());
        let after = settle().await;
        println!(
            "{name}, records and bytes: before {before:?}, written {full:?}, {:.0?} later {after:?}",
            began.elapsed()
        );
    }
}
