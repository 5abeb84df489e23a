//! A fleet reads, loads, writes, counts and listens while its servers and its network fail.
//!
//! `EBBCACHE_TORTURE_SECONDS` sets the least length, and `EBBCACHE_TORTURE_SEED` chooses the
//! faults, their order and each caller's calls.

mod callers;
mod checker;
mod counters;
mod deployment;
mod faults;
mod history;
mod logins;

use std::time::{Duration, Instant};

use ebbcache::Store;
use fastrand::Rng;
use futures::future::join_all;
use tokio::runtime::Runtime;

use crate::MACHINE;
use crate::servers::process::wait_for;
use crate::servers::site::Kind;
use callers::Callers;
use counters::Counters;
use deployment::Deployment;
use logins::Logins;

const NODES: usize = 4;
const TIMEOUT: Duration = Duration::from_millis(500);
const LOAD_TIMEOUT: Duration = Duration::from_secs(10);

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

fn torture(name: &str, deploy: impl FnOnce() -> Deployment) {
    let _machine = MACHINE.blocking_read();
    let (seed, seconds) =
        (setting("EBBCACHE_TORTURE_SEED", 1), setting("EBBCACHE_TORTURE_SECONDS", 0));
    let (mut deployment, runtime, mut random) =
        (deploy(), Runtime::new().unwrap(), Rng::with_seed(seed));
    let connect = |node| Store::builder(&deployment.url(node)).timeout(TIMEOUT).connect();
    let stores = Vec::from_iter((0..NODES).map(|node| runtime.block_on(connect(node)).unwrap()));
    let callers = runtime.block_on(Callers::start(&stores, &mut random));
    logins::orphan_a_report(&deployment.url(0));
    let counters = runtime.block_on(Counters::start(&stores[..NODES - 1], &mut random));
    let logins = runtime.block_on(Logins::start(&stores[..NODES - 1], &mut random));

    let end = Instant::now() + Duration::from_secs(seconds);
    let (calms, faults) = faults::inflict(&mut deployment, &mut random, end);
    stores.iter().for_each(|store| store.health().unwrap());
    let (of_counters, of_logins) =
        runtime.block_on(async { tokio::join!(counters.stop(), logins.stop(&calms)) });
    let history = runtime.block_on(callers.stop());
    runtime.block_on(join_all(stores.iter().map(Store::close)));

    let breaches = [checker::breaches(&history, &calms), of_counters, of_logins].concat();
    println!("{name}, seed {seed}: {faults:?}\n{history}; {} breaches", breaches.len());
    assert!(breaches.is_empty(), "{:#?}", &breaches[..breaches.len().min(5)]);
    assert!(history.has_every_outcome(), "the faults were not felt");
    assert_eq!(deployment.leases(), 0);
    wait_for("connections to close", || deployment.connections() == 0);
    wait_for("tasks to end", || runtime.metrics().num_alive_tasks() == 0);
}

#[test]
fn redis_with_a_replica() {
    torture("Redis", || Deployment::pair(Kind::Redis, NODES));
}

#[test]
fn redis_cluster() {
    torture("Redis Cluster", Deployment::cluster);
}

#[test]
fn redis_with_three_sentinels() {
    torture("Redis with Sentinels", Deployment::watched);
}

#[test]
fn postgres_with_a_standby() {
    torture("PostgreSQL", || Deployment::pair(Kind::Postgres, NODES));
}
