//! A node's hits, its cost to the database when idle, and its memory in a bulk update.

use std::hint::black_box;
use std::time::{Duration, Instant};

use ebbcache::{Database, Table};
use tokio::runtime::Runtime;
use tokio::time::sleep;

use crate::call_rate::{HOT_KEYS, millis, rate};
use crate::heap;
use crate::rounds::compare;
use crate::servers::postgres;
use crate::site::{Site, node};

fn fill(table: &Table<u64, u64>) {
    (0..HOT_KEYS).for_each(|key| _ = table.sync().set(key, key));
}

pub fn hits(runtime: &Runtime) {
    let site = Site::new(1, &[]);
    let ((_, following), ordinary) = (runtime.block_on(node(&site.url)), Table::new());
    let hits = [("following", &following), ("ordinary", &ordinary)].map(|(name, table)| {
        fill(table);
        rate(runtime, name, async |key| assert!(black_box(table.get(&key).await).is_some()))
    });
    compare("million hits a second", 31, hits.into());
}

/// A node with no change to hear, on a database that is quiet and on one that commits other things.
pub async fn idle() {
    let site = Site::new(1, &["shared_preload_libraries=pg_stat_statements"]);
    site.sql(
        "CREATE EXTENSION pg_stat_statements; CREATE ROLE node SUPERUSER LOGIN;
         CREATE TABLE parted (id int) PARTITION BY LIST (id)",
    );
    let tables = (0..20).map(|number| format!("CREATE TABLE t{number} (id int);"));
    let parts = (0..1_000)
        .map(|id| format!("CREATE TABLE p{id} PARTITION OF parted FOR VALUES IN ({id});"));
    site.sql(&String::from_iter(tables.chain(parts)));

    let twenty = Vec::from_iter((0..20).map(|number| format!("t{number}")));
    for (title, tables) in [
        ("1 table", &twenty[..1]),
        ("20 tables", &twenty),
        ("1,000 partitions", &["parted".into()]),
    ] {
        let db = Database::connect(&site.url.replace("postgres@", "node@")).await.unwrap();
        let (start, mut rows) = (Instant::now(), Vec::new());
        for table in tables {
            rows.push(db.rows(table, &["id"]).await.unwrap());
        }
        println!("{title}: set up in {:.0} ms", millis(start));
        sleep(Duration::from_secs(1)).await;
        for is_busy in [false, true] {
            let (statements, cpu) = cost_a_second(&site, is_busy).await;
            let database = if is_busy { "busy" } else { "quiet" };
            println!(
                "idle, {title}, {database}: {statements:.0} statements, {cpu:.1} ms of CPU a second"
            );
        }
        db.health().unwrap();
    }
}

async fn cost_a_second(site: &Site, is_busy: bool) -> (f64, f64) {
    let session = site.sql("SELECT pid FROM pg_stat_activity WHERE usename = 'node'");
    let cpu_millis = || {
        let times = std::fs::read_to_string(format!("/proc/{session}/schedstat")).unwrap();
        times.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e6
    };
    let client = postgres::client(&site.server).await;
    site.sql("SELECT pg_stat_statements_reset()");
    let (start, cpu_before) = (Instant::now(), cpu_millis());
    while millis(start) < 20_000.0 {
        if is_busy {
            client.batch_execute("SELECT pg_current_xact_id()").await.unwrap();
        }
        sleep(Duration::from_millis(10)).await;
    }
    let (seconds, cpu) = (start.elapsed().as_secs_f64(), cpu_millis() - cpu_before);
    let calls =
        site.sql("SELECT sum(calls) FROM pg_stat_statements WHERE userid = 'node'::regrole");
    (calls.parse::<f64>().unwrap() / seconds, cpu / seconds)
}

pub async fn bulk_update() {
    let site = Site::new(100, &["fsync=off", "max_wal_size=4GB"]);
    let ((db, table), client) = (node(&site.url).await, postgres::client(&site.server).await);
    fill(&table);
    let (before, mut peak, mut unhealthy) = (heap::live(), 0, 0);
    let work = async {
        let start = Instant::now();
        client.batch_execute("UPDATE pgbench_accounts SET abalance = 1").await.unwrap();
        let committed = Instant::now();
        db.catch_up().await.unwrap();
        let left = (1..HOT_KEYS).filter(|key| table.contains(key)).count();
        let size = site.sql("SELECT pg_size_pretty(pg_total_relation_size('ebbcache_log'))");
        println!(
            "10,000,000 rows: updated in {:.0?}, dropped {:.0} ms later, {left} old entries left, \
             a log of {size}",
            committed - start,
            millis(committed)
        );
        while !client.query("SELECT FROM ebbcache_log LIMIT 1", &[]).await.unwrap().is_empty() {
            sleep(Duration::from_secs(1)).await;
        }
        println!("  trimmed after {:.0?}", committed.elapsed());
    };
    let watch = async {
        loop {
            peak = peak.max(heap::live() - before);
            unhealthy += u32::from(db.health().is_err());
            sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::select! { () = work => {}, () = watch => {} }
    println!("  the node's peak: {:.1} MB; unhealthy at {unhealthy} looks", peak as f64 / 1e6);
}
