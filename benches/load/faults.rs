//! What a long transaction, a switchover and a lost feed cost.

use std::time::{Duration, Instant};

use ebbcache::Store;
use tokio::task::{block_in_place, yield_now};
use tokio::time::sleep;

use crate::servers::crowd::crowd;
use crate::servers::pair::Pair;
use crate::servers::postgres;
use crate::servers::proxy::Proxy;
use crate::servers::site::{Kind, Site};
use crate::{LATENCIES, TTL, builder, node, value};

/// Two servers take turns, and a session on one of them holds a snapshot as `pg_dump` does.
pub async fn held_snapshot() {
    let sites = [(); 2].map(|()| Site::new(Kind::Postgres, LATENCIES[0]));
    let mut nodes = Vec::new();
    for site in &sites {
        nodes.push(node(&Store::connect(&site.url).await.unwrap()).await);
    }
    let dump = postgres::client(&sites[0].server).await;
    let hold = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM ebbcache_feeds";
    dump.batch_execute(hold).await.unwrap();
    for seconds in (5..=40).step_by(5) {
        let mut rates = Vec::new();
        for node in nodes.clone() {
            let set = move |number| {
                let node = node.clone();
                async move { node.set(number % 64_000, value()).await.unwrap() }
            };
            rates.push(crowd(64, Duration::from_secs(5), set).await);
        }
        let (held, free) = (rates[0], rates[1]);
        println!(
            "64 writers, {seconds} s into a snapshot: {held:.0} a second ({:.2}x)",
            held / free
        );
    }
}

/// From when the address moves until a write has reached a node that only reads.
pub async fn switchovers() {
    for (kind, latency) in Kind::BOTH.into_iter().flat_map(|kind| LATENCIES.map(|it| (kind, it))) {
        let mut pair = block_in_place(|| Pair::new(kind));
        let address = Proxy::new(pair.primary.port, latency);
        let connect = async || {
            let store = Store::connect(&kind.url(address.port)).await.unwrap();
            builder("bench").build_shared(&store).await.unwrap()
        };
        let (writer, reader) = (connect().await, connect().await);
        let spread = async |version: u32| {
            let value = version.to_string();
            while writer.set(1, value.clone()).await.is_err() {
                sleep(Duration::from_millis(5)).await;
            }
            while !reader.get(&1).await.is_ok_and(|found| found.as_ref() == Some(&value)) {
                sleep(Duration::from_millis(5)).await;
            }
        };
        spread(0).await;
        let mut times = Vec::new();
        for version in 1..=5 {
            sleep(Duration::from_millis(fastrand::u64(2_000..2_500))).await;
            reader.get(&1).await.unwrap();
            block_in_place(|| pair.switch_over());
            address.point_at(pair.primary.port);
            let start = Instant::now();
            spread(version).await;
            times.push(start.elapsed());
            block_in_place(|| pair.replace_standby());
        }
        println!("{kind:?}, {latency:?} away: switchovers took {times:.0?}");
    }
}

/// On one thread, so that any stall shows.
pub fn feed_loss() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    for (title, stale) in [("", Duration::ZERO), (", with stale_if_error", TTL)] {
        runtime.block_on(async {
            let site = Site::new(Kind::Redis, LATENCIES[0]);
            let store = Store::connect(&site.url).await.unwrap();
            let builder = builder("bench").local_ttl(TTL).stale_if_error(stale);
            let node = builder.build_shared(&store).await.unwrap();
            node.set_many((0..2_000_000).map(|key| (key, String::new()))).await.unwrap();
            drop(site);
            let (start, mut longest) = (Instant::now(), Duration::ZERO);
            while !node.local().is_empty() {
                let before = Instant::now();
                yield_now().await;
                longest = longest.max(before.elapsed());
            }
            let took = start.elapsed();
            println!("2 million copies{title}: gone in {took:.1?}, longest stall {longest:.1?}");
        });
    }
}
