//! The time from a commit to the drop, while pgbench commits 2,000 times a second.

use std::process::Stdio;
use std::time::{Duration, Instant};

use futures::future::join_all;
use tokio::time::{sleep, timeout};

use crate::call_rate::millis;
use crate::rounds::percentile;
use crate::servers::{pgbouncer, postgres};
use crate::site::{Site, commits_a_second, node};

/// Accounts from here on are beyond pgbench's reach.
const FIRST_PROBE: u64 = 2_000_000;

pub async fn measure(length: Duration, keeps_one_open: bool) {
    let site = Site::new(10, &[]);
    let pooler = pgbouncer::before(&site.server);
    let nodes = [node(&site.url).await, node(&postgres::url(&pooler)).await];
    let (client, open) =
        (postgres::client(&site.server).await, postgres::client(&site.server).await);
    let insert = |key| format!("INSERT INTO pgbench_accounts VALUES ({key})");
    if keeps_one_open {
        open.batch_execute(&format!("BEGIN; {}", insert(FIRST_PROBE))).await.unwrap();
    }
    let mut load = site.pgbench(&format!("-n -N -c 16 -j 2 -R 2000 -T {}", length.as_secs()));
    let load = load.stdout(Stdio::piped()).spawn().unwrap();

    let (start, mut samples) = (Instant::now(), Vec::new());
    for key in (FIRST_PROBE + 1..).take_while(|_| start.elapsed() < length) {
        // So that a poll is met at any point of its cycle.
        sleep(Duration::from_millis(fastrand::u64(..50))).await;
        let watches = nodes.each_ref().map(|(_, table)| {
            table.sync().set(key, 0);
            table.watch(&key)
        });
        client.batch_execute(&insert(key)).await.unwrap();
        let committed = Instant::now();
        let delays = watches.map(async |mut events| {
            timeout(Duration::from_secs(3), events.recv()).await.ok().map(|_| millis(committed))
        });
        samples.push(join_all(delays).await);
    }

    let rate =
        commits_a_second(&String::from_utf8(load.wait_with_output().unwrap().stdout).unwrap());
    let size = site.sql("SELECT pg_size_pretty(pg_total_relation_size('ebbcache_log'))");
    println!(
        "{length:?} at {rate:.0} commits a second, one open: {keeps_one_open}; a log of {size}"
    );
    for (place, way) in ["direct", "behind PgBouncer"].into_iter().enumerate() {
        let delays = Vec::from_iter(samples.iter().filter_map(|sample| sample[place]));
        let last_tenth = percentile(delays[delays.len() * 9 / 10..].to_vec(), 0.99);
        let [median, p99] = [0.5, 0.99].map(|share| percentile(delays.clone(), share));
        println!(
            "  commit to drop, {way}: median {median:.0} ms, p99 {p99:.0} ms, and \
             {last_tenth:.0} ms in the last tenth; {} of {} lost",
            samples.len() - delays.len(),
            samples.len()
        );
    }
}
