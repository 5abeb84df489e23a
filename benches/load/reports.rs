//! How late expiry reports come, and how listeners share a backlog.

use std::collections::HashSet;
use std::time::Duration;

use ebbcache::{Expiry, SharedTable, Store, Table};
use futures::StreamExt;
use futures::future::join_all;
use tokio::runtime::Runtime;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::{Instant, interval, sleep};

use crate::rounds::percentile;
use crate::servers::site::{Kind, Site};
use crate::{LATENCIES, TTL, node, value};

const BACKLOG: u32 = 100_000;
const STEADY: u32 = 20_000;

type Logins = SharedTable<u32, String>;

async fn reporting(site: &Site) -> Logins {
    let builder = Table::builder().name("logins").local_ttl(Duration::ZERO).report_expirations(TTL);
    builder
        .expiry(Duration::from_millis(1))
        .build_shared(&Store::connect(&site.url).await.unwrap())
        .await
        .unwrap()
}

/// Each listener is on a node of its own, and takes `work` over each report.
async fn listen(
    site: &Site,
    listeners: usize,
    work: Duration,
) -> (JoinSet<()>, UnboundedReceiver<(u32, Instant)>) {
    let (mut tasks, (tell, told)) = (JoinSet::new(), unbounded_channel());
    for node in join_all((0..listeners).map(|_| reporting(site))).await {
        let (mut listener, tell) = (node.expirations().unwrap(), tell.clone());
        tasks.spawn(async move {
            while let Some((key, _)) = listener.next().await {
                _ = tell.send((key, Instant::now()));
                if !work.is_zero() {
                    // Tokio's own sleep would round a millisecond up to two.
                    _ = tokio::task::spawn_blocking(move || std::thread::sleep(work)).await;
                }
            }
        });
    }
    (tasks, told)
}

/// A deadline falls each millisecond. Lateness counts from the one that the writer asked for.
async fn lateness(kind: Kind) {
    let site = Site::new(kind, LATENCIES[0]);
    let (writer, (_listeners, mut told)) =
        (reporting(&site).await, listen(&site, 1, Duration::ZERO).await);
    let (start, mut ticks) = (Instant::now(), interval(Duration::from_millis(1)));
    let deadline = move |key| start + Duration::from_millis(2_000 + u64::from(key));
    let mut writes = JoinSet::new();
    for key in 0..STEADY {
        ticks.tick().await;
        let writer = writer.clone();
        writes.spawn(async move {
            writer.set_with(key, value(), Expiry::at(deadline(key))).await.unwrap()
        });
    }
    writes.join_all().await;
    let mut late = Vec::new();
    for _ in 0..STEADY {
        let (key, heard) = told.recv().await.unwrap();
        late.push((heard - deadline(key)).as_secs_f64() * 1e3);
    }
    let [median, p99, most] = [0.5, 0.99, 1.0].map(|share| percentile(late.clone(), share));
    println!(
        "{kind:?}: 1,000 deadlines a second are late by {median:.0} ms, p99 {p99:.0}, most {most:.0}"
    );
}

/// The p99 of another table's sets and gets, in milliseconds, until `end`.
async fn bystander(site: &Site, end: impl Future) -> f64 {
    let (other, mut waits) = (node(&Store::connect(&site.url).await.unwrap()).await, Vec::new());
    let call = async {
        for key in 0.. {
            let began = Instant::now();
            other.set(key, value()).await.unwrap();
            other.get(&key).await.unwrap().unwrap();
            waits.push(began.elapsed().as_secs_f64() * 1e3);
            sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::select! {
        () = call => {}
        _ = end => {}
    }
    percentile(waits, 0.99)
}

/// Gives the reports a second.
async fn backlog(kind: Kind, listeners: usize) -> f64 {
    let site = Site::new(kind, LATENCIES[0]);
    let quiet = bystander(&site, sleep(Duration::from_secs(10))).await;
    reporting(&site).await.set_many((0..BACKLOG).map(|key| (key, value()))).await.unwrap();
    let (_listeners, mut told) = listen(&site, listeners, Duration::from_millis(1)).await;
    let (began, mut heard) = (Instant::now(), HashSet::new());
    let drain = async {
        while heard.len() < BACKLOG as usize {
            assert!(heard.insert(told.recv().await.unwrap().0), "a report came twice");
        }
    };
    let busy = bystander(&site, drain).await;
    let rate = f64::from(BACKLOG) / began.elapsed().as_secs_f64();
    println!(
        "{kind:?}, {listeners} listening: {rate:.0} a second; other calls' p99 {busy:.1} ms, before {quiet:.1}"
    );
    rate
}

pub fn run(runtime: &Runtime) {
    Kind::BOTH.into_iter().for_each(|kind| runtime.block_on(lateness(kind)));
    for kind in Kind::BOTH {
        let [one, four] = [1, 4].map(|listeners| runtime.block_on(backlog(kind, listeners)));
        println!("{kind:?}: four listeners are {:.2}x one", four / one);
    }
}
