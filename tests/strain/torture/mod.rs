//! A fleet reads, loads, writes, counts and listens while its servers and its network fail.
//!
//! `EBBCACHE_TORTURE_SECONDS` sets the least length, and `EBBCACHE_TORTURE_SEED` chooses the
//! faults, their order and each caller's calls.
//!
//! Four nodes read, load, run inits, write, delete, clear and invalidate tags against a source of
//! truth with versions. They also count, listen for expirations, and use a linked table. Calls are
//! cancelled, writes arrive after their repeats, and servers restart and fail over. A checker then
//! fails on:
//!
//! - a value older than the manual allows, or a call that outlasted its bound
//! - any key that differs from the source once all is quiet, on any node or on a new one
//! - a counter below its answered increments, or above those that were tried
//! - a report that is missing or wrong, or that came twice although its listener lived and could
//!   reach the store
//! - a lease, a connection or a task left behind
//!
//! The seed does not choose the timing. After an outage, the checker gives a node 3 s to reconnect
//! and repeat its invalidations. Each deployment needs about a core for that: with less, some
//! repeats of tags come late.

mod at_rest;
mod caller;
mod callers;
mod checker;
mod counters;
mod deployment;
mod faults;
mod history;
mod links;
mod logins;
mod source;
mod tables;

use std::time::{Duration, Instant};

use ebbcache::Store;
use fastrand::Rng;
use futures::future::try_join_all;
use tokio::runtime::Runtime;
use tokio::time::sleep;

use crate::MACHINE;
use crate::servers::process::wait_for;
use crate::servers::site::Kind;
use callers::Callers;
use counters::Counters;
use deployment::Deployment;
use links::Links;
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
    let mut stores =
        Vec::from_iter((0..NODES).map(|node| runtime.block_on(connect(node)).unwrap()));
    let length = Duration::from_secs(seconds);
    let mut callers = runtime.block_on(Callers::start(&stores, &mut random, length));
    logins::orphan_a_report(&deployment.url(0));
    let counters = runtime.block_on(Counters::start(&stores[..NODES - 1], &mut random));
    let logins = runtime.block_on(Logins::start(&stores[..NODES - 1], &mut random));
    let links = runtime.block_on(async { Links::start(&stores, &mut random) });

    let end = Instant::now() + length;
    let (calms, faults) = faults::inflict(&mut deployment, &mut random, end);
    stores.iter().for_each(|store| store.health().unwrap());
    let come_to_rest = async {
        let history = callers.stop().await;
        // By then the last repeats are due on every node.
        sleep(checker::DELAY).await;
        history
    };
    let (of_counters, of_logins, of_links, history) = runtime.block_on(async {
        tokio::join!(counters.stop(), logins.stop(&calms), links.stop(&calms), come_to_rest)
    });
    let fresh = Store::builder(&deployment.url(0)).timeout(LOAD_TIMEOUT).connect();
    let fresh = runtime.block_on(fresh).unwrap();
    let at_rest = runtime.block_on(at_rest::breaches(&callers, &fresh, &history));
    stores.push(fresh);
    runtime.block_on(callers.abandon_loads());
    runtime.block_on(try_join_all(stores.iter().map(Store::close))).unwrap();

    let breaches = [checker::breaches(&history, &calms), at_rest, of_counters, of_logins, of_links];
    let counts = breaches.each_ref().map(Vec::len);
    println!("{name}, seed {seed}: {faults:?}\n{history}");
    println!("breaches in calls, at rest, of counters, of logins, of links: {counts:?}");
    let examples = Vec::from_iter(breaches.iter().flat_map(|of_a_kind| of_a_kind.iter().take(5)));
    assert!(examples.is_empty(), "{examples:#?}");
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

#[test]
fn postgres_behind_pgbouncer() {
    torture("PgBouncer", || Deployment::pooled(NODES));
}
