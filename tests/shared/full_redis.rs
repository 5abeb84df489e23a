//! Redis at its limit of memory, and scripts that keep it busy.

use ebbcache::Expiry;
use futures::future::join_all;

use crate::faults::{PATIENT_MS, connect};
use crate::fleet::*;
use crate::servers::process::Process;
use crate::servers::redis::{self, run};

const LIMIT: usize = 5 << 20;

fn full(policy: &str) -> Process {
    redis::server(&["--maxmemory", &LIMIT.to_string(), "--maxmemory-policy", policy])
}

fn keys(server: &Process, pattern: &str) -> Vec<String> {
    run(server, &format!("KEYS {pattern}"))
}

fn members(server: &Process, pattern: &str) -> usize {
    keys(server, pattern).iter().map(|set| run::<usize>(server, &format!("ZCARD {set}"))).sum()
}

/// New keys stream in. `keys_per_tag` in a row have the same tag.
async fn stream(policy: &str, keys_per_tag: u32, has_reports: bool) {
    let server = full(policy);
    let fleet = connect([&redis::url(&server); 3], PATIENT_MS).await;
    let builder = fleet.builder::<u32, String>().expiry(HOUR).local_ttl(ms(0));
    let builder = builder.tags_by(move |key, _| [(key / keys_per_tag).to_string()]);
    let builder = if has_reports { builder.report_expirations(HOUR) } else { builder };
    let node = builder.build_shared(&fleet.stores[0]).await.unwrap();
    let mut worst = 0.0_f64;
    for first in (0..14_000).step_by(100) {
        node.set_many((first..first + 100).map(|key| (key, "v".repeat(1_000)))).await.unwrap();
        // All along, since the server may evict an index too.
        if first % 1_000 == 900 {
            let entries = keys(&server, "ebbcache:rows/*").len();
            let reports = keys(&server, "ebbcache:rows{*").len();
            assert!(entries + reports >= 500, "{policy}: {entries} entries");
            let tagged = members(&server, "ebbcache:/tag/*") as f64 / entries as f64;
            let due = members(&server, "ebbcache:/due/*") as f64 / (entries + reports) as f64;
            worst = worst.max(tagged).max(due);
        }
    }
    println!("{policy}: at most {worst:.2} members for each that is held");
    assert!(worst <= 2.0, "{policy}");
    node.clear().await.unwrap();
    assert_eq!(members(&server, "ebbcache:/tag/*"), 0, "{policy}");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_index_stays_within_twice_what_is_held_under_every_policy() {
    for keys in ["allkeys", "volatile"] {
        for order in ["lfu", "lru", "random"] {
            stream(&format!("{keys}-{order}"), u32::MAX, false).await;
        }
    }
    stream("volatile-ttl", u32::MAX, false).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn so_do_the_times_of_reports_and_the_sets_that_nobody_writes_any_more() {
    stream("allkeys-lfu", u32::MAX, true).await;
    stream("allkeys-lfu", 500, false).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn pruning_loses_no_value_that_is_being_written() {
    let server = redis::server(&[]);
    let fleet = connect([&redis::url(&server); 3], PATIENT_MS).await;
    let nodes = join_all((0..3).map(|node| fleet.tagged(node))).await;
    let write = async |(node, nth): (&Node, u32)| {
        for first in (nth * 10_000..).step_by(50).take(40) {
            node.set_many((first..first + 50).map(|key| (key, 1))).await.unwrap();
            // To a node, these look evicted.
            let doomed = (first..first + 25).map(|key| format!("ebbcache:rows/{key}"));
            run::<()>(&server, &format!("DEL {}", Vec::from_iter(doomed).join(" ")));
        }
    };
    join_all(nodes.iter().chain(&nodes).zip(0..).map(write)).await;
    assert!(members(&server, "ebbcache:/tag/*") < 11_000, "it has pruned");
    let written = (0..6).flat_map(|nth| nth * 10_000..nth * 10_000 + 2_000);
    assert_eq!(fleet.tagged(0).await.get_many(written).await.unwrap().len(), 6_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refused_set_removes_the_old_value_of_a_table_with_an_index() {
    let server = redis::server(&[]);
    let fleet = connect([&redis::url(&server); 3], PATIENT_MS).await;
    let reporting = fleet.builder().expiry(HOUR).report_expirations(HOUR);
    let nodes = [fleet.tagged(0).await, reporting.build_shared(&fleet.stores[0]).await.unwrap()];
    for (node, key) in nodes.iter().zip(1..) {
        node.set(key, 1).await.unwrap();
    }
    run::<()>(&server, "CONFIG SET maxmemory 1");
    for (node, key) in nodes.iter().zip(1..) {
        assert!(node.set(key, 2).await.unwrap_err().to_string().contains("OOM"));
        assert_eq!(fleet.stored(key).await, None);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn deletes_among_the_sets_do_not_lift_the_limit() {
    let server = full("noeviction");
    let fleet = connect([&redis::url(&server); 3], PATIENT_MS).await;
    let over_if_empty = |_: &u32, value: &String| Expiry::ttl(HOUR * !value.is_empty() as u32);
    let builder = fleet.builder().expiry_by(over_if_empty).local_ttl(ms(0));
    let node = builder.build_shared(&fleet.stores[0]).await.unwrap();
    for first in (0..4_000).step_by(20) {
        let value = |key: u32| "v".repeat(if key.is_multiple_of(2) { 0 } else { 10_000 });
        _ = node.set_many((first..first + 20).map(|key| (key, value(key)))).await;
    }
    let held = keys(&server, "ebbcache:rows/*").len();
    assert!((100..LIMIT / 10_000).contains(&held), "{held}");
}

#[tokio::test(flavor = "multi_thread")]
async fn no_script_takes_more_than_a_few_hundred_keys() {
    let server = redis::server(&["--slowlog-log-slower-than", "300", "--slowlog-max-len", "99999"]);
    let fleet = connect([&redis::url(&server); 3], 6 * PATIENT_MS).await;
    let builder = fleet.builder().tags_by(|_, _| (0..64).map(|tag| tag.to_string()));
    let node: Node = builder.build_shared(&fleet.stores[0]).await.unwrap();
    node.set_many((0..1_000).map(|key| (key, 1))).await.unwrap();
    node.invalidate_tag("0").await.unwrap();
    assert!(keys(&server, "ebbcache:rows/*").is_empty());
    assert!(members(&server, "ebbcache:/tag/*") <= 1, "only the mark of the scan may be left");

    type Logged = (u64, u64, u64, Vec<Vec<u8>>, String, String);
    let logged: Vec<Logged> = run(&server, "SLOWLOG GET 99999");
    let scripts = logged.iter().map(|it| &it.3).filter(|words| words[0].starts_with(b"EVAL"));
    let sizes = scripts.map(|words| String::from_utf8_lossy(&words[2]).parse::<usize>().unwrap());
    assert!(sizes.max().unwrap() <= 400);
}
