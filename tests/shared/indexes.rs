//! What tags, reports and atomic changes leave on a server, and what they survive there.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use ebbcache::{Expiry, Store};
use futures::StreamExt;
use futures::future::join_all;
use tokio::join;
use tokio::time::{sleep, timeout};

use crate::faults::{PATIENT_MS, connect};
use crate::fleet::*;
use crate::servers::postgres;
use crate::servers::process::{Process, wait_for};
use crate::servers::proxy::Proxy;
use crate::servers::redis::{self, run};

async fn reporting(fleet: &Fleet, keep_ms: u64) -> Node {
    let builder = fleet.builder().tags_by(|key: &u32, _| [key.to_string(), "all".into()]);
    builder.report_expirations(ms(keep_ms)).build_shared(&fleet.stores[0]).await.unwrap()
}

/// Entries end in every way. Some reports are taken, and the rest are left to lapse.
async fn come_and_go(fleet: &Fleet) {
    let node = reporting(fleet, 3_000).await;
    node.set_many((0..300).map(|key| (key, 1))).await.unwrap();
    for key in 0..20 {
        assert!(node.expire(&key, ms(1)).await.unwrap());
        node.update(&(key + 100), |old| old + 1).await.unwrap();
        node.set_with(key + 200, 2, HOUR).await.unwrap();
    }
    assert_eq!(node.expirations().unwrap().take(5).count().await, 5);
    node.delete_many(100..110).await.unwrap();
    for key in 195..205 {
        node.invalidate_tag(&key.to_string()).await.unwrap();
    }
    fleet.stores[1].invalidate_tag("205").await.unwrap();
    node.clear().await.unwrap();
    node.set_with(1, 1, ms(1)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_left_on_redis() {
    let server = redis::server(&[]);
    come_and_go(&connect([&redis::url(&server); 3], 1_000).await).await;
    eventually(async || run::<Vec<Vec<u8>>>(&server, "KEYS *").is_empty()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_left_on_postgres_but_the_tags_of_live_entries() {
    let server = postgres::server(&["fsync=off"], &[]);
    let (fleet, admin) =
        (connect([&postgres::url(&server); 3], PATIENT_MS).await, postgres::client(&server).await);
    // All three create the tables at once.
    join_all(fleet.stores.iter().map(async |store| store.invalidate_tag("any").await.unwrap()))
        .await;
    come_and_go(&fleet).await;
    let node = reporting(&fleet, 3_000).await;
    node.set(1_000, 1).await.unwrap();
    let count = async |rows: &str| -> i64 {
        admin.query_one(&format!("SELECT count(*) FROM {rows}"), &[]).await.unwrap().get(0)
    };
    admin
        .batch_execute("UPDATE ebbcache_tags SET expired_at = now() WHERE key = '1000'")
        .await
        .unwrap();
    sleep(ms(10_000)).await;
    eventually(async || count("ebbcache_tags").await + count("ebbcache_expiries").await == 2).await;
    assert_eq!(count("ebbcache_tags WHERE key = '1000' AND expired_at > now()").await, 2);
}

/// Each node's reads race with the other's writes, which replace what they have just read.
#[tokio::test(flavor = "multi_thread")]
async fn a_hot_key_leaves_nothing_in_its_tags_set() {
    let server = redis::server(&[]);
    let proxy = Proxy::new(server.port, ms(4));
    let far = format!("redis://127.0.0.1:{}", proxy.port);
    let fleet = connect([&far, &redis::url(&server), &far], PATIENT_MS).await;
    let (reader, writer) = (fleet.tagged(0).await, fleet.tagged(1).await);
    let read = async {
        for _ in 0..30 {
            assert!(reader.ttl(&1).await.unwrap().is_some());
        }
    };
    writer.set(1, 7).await.unwrap();
    let write = async {
        loop {
            writer.set(1, 7).await.unwrap();
        }
    };
    tokio::select! { () = read => {}, () = write => {} }
    writer.delete(&1).await.unwrap();
    eventually(async || run::<usize>(&server, "DBSIZE") == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_update_that_is_cut_off_halfway_loses_no_entry() {
    let server = redis::server(&[]);
    let proxy = Proxy::new(server.port, ms(0));
    let far = format!("redis://127.0.0.1:{}", proxy.port);
    let fleet = connect([&far, &redis::url(&server), &far], 1_000).await;
    let (node, other) = (fleet.tagged(0).await, fleet.tagged(1).await);
    node.set(1, 7).await.unwrap();
    proxy.set_latency(ms(200));
    let (updated, ()) = join!(node.update(&1, |old| old + 10), async {
        eventually(async || run::<Vec<u8>>(&server, "GET ebbcache:rows/1").ends_with(&[17])).await;
        proxy.set_stalled(true);
    });
    proxy.cut();
    // Past the time that a write is given, and then a write that tidies the set.
    sleep(ms(8_500)).await;
    other.set(2, 7).await.unwrap();
    assert!(updated.is_err() && other.get(&1).await.unwrap() == Some(17));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_cannot_put_off_a_report_that_an_expire_has_just_brought_forward() {
    let server = redis::server(&[]);
    let proxy = Proxy::new(server.port, ms(0));
    let far = format!("redis://127.0.0.1:{}", proxy.port);
    let fleet = connect([&redis::url(&server), &far, &far], PATIENT_MS).await;
    let distant = Fleet::new(fleet.stores[1..].to_vec());
    let (node, reader) = (reporting(&fleet, 60_000).await, reporting(&distant, 60_000).await);
    node.set_with(1, 1, Expiry::idle(HOUR)).await.unwrap();
    let reports: String = run::<Vec<String>>(&server, "KEYS ebbcache:rows{*").remove(0);
    let times = || run::<Vec<Vec<u8>>>(&server, &format!("HVALS {reports}"));
    let before = times();
    proxy.set_latency(ms(500));
    let (read, ()) = join!(reader.get(&1), async {
        eventually(async || times() != before).await;
        assert!(node.expire(&1, ms(1_000)).await.unwrap());
    });
    let mut listener = node.expirations().unwrap();
    assert_eq!(read.unwrap(), Some(1));
    assert_eq!(timeout(ms(5_000), listener.recv()).await, Ok(Some((1, 1))));
}

fn evict(server: &Process, pattern: &str) {
    let keys: Vec<String> = run(server, &format!("KEYS {pattern}"));
    assert!(run::<usize>(server, &format!("DEL {}", keys.join(" "))) > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_evicted_set_or_log_costs_a_reload_and_never_a_stale_read() {
    let server = redis::server(&[]);
    let (fleet, source) = (connect([&redis::url(&server); 3], 1_000).await, Source::new(false));
    let (a, b) = (fleet.tagged(0).await, fleet.tagged(1).await);
    a.set_many([(1, 7), (2, 7), (3, 7)]).await.unwrap();
    evict(&server, "ebbcache:/tag/*");
    a.invalidate_tag("7").await.unwrap();
    a.set(4, 7).await.unwrap();
    assert_eq!(b.update(&2, |old| old + 10).await.unwrap(), None);
    assert!(b.set_if_absent(3, 8, HOUR).await.unwrap());
    assert_eq!(found(&b, 1..=4).await, [3, 4]);

    let loading =
        fleet.tagging().loader(source.clone()).build_shared(&fleet.stores[2]).await.unwrap();
    let (loaded, ()) = join!(loading.get(&5), async {
        source.called(1).await;
        a.invalidate_tag("1").await.unwrap();
        evict(&server, "ebbcache:/tags");
        a.get_or_load(&6, || async { Ok(1) }).await.unwrap();
        source.is_open.send_replace(true);
    });
    assert_eq!((loaded.unwrap(), found(&b, 5..=6).await), (Some(1), vec![6]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_redis_refuses_whole_writes_and_still_invalidates_and_reports() {
    let server = redis::server(&[]);
    let fleet = connect([&redis::url(&server); 3], 1_000).await;
    let (node, counts) = (reporting(&fleet, 60_000).await, fleet.table(1).await);
    node.get_or_load(&1, || async { Ok(1) }).await.unwrap();
    node.set_with(2, 1, ms(100)).await.unwrap();
    node.set(4, 1).await.unwrap();
    counts.increment(3, 1, HOUR).await.unwrap();
    run::<()>(&server, "CONFIG SET maxmemory 1");
    let errors = [
        node.update(&1, |_| 2).await.unwrap_err(),
        node.update(&4, |_| 2).await.unwrap_err(),
        counts.increment(3, 1, HOUR).await.unwrap_err(),
    ];
    assert!(errors.iter().all(|error| error.to_string().contains("memory")), "{errors:?}");
    assert_eq!((node.get(&4).await.unwrap(), counts.get(&3).await.unwrap()), (Some(1), Some(1)));
    // A failed update takes a loaded value with it.
    eventually(async || fleet.stored(1).await.is_none()).await;
    assert_eq!(node.expirations().unwrap().recv().await, Some((2, 1)));
    node.invalidate_tag("all").await.unwrap();
    assert_eq!(fleet.stored(4).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_increment_that_a_clusters_client_sends_twice_counts_once() {
    let proxy = Proxy::new(0, ms(0));
    let port = proxy.port.to_string();
    let server = redis::server(&["--cluster-enabled", "yes", "--cluster-announce-port", &port]);
    proxy.point_at(server.port);
    redis::add_slots(&server, 0..16_384);
    wait_for("a cluster", || run::<String>(&server, "CLUSTER INFO").contains("cluster_state:ok"));
    let url = format!("redis+cluster://127.0.0.1:{port}");
    let counts = connect([&url; 3], PATIENT_MS).await.table(0).await;
    counts.increment(1, 1, HOUR).await.unwrap();
    let count = || *run::<Vec<u8>>(&server, "GET ebbcache:rows/1").last().unwrap();
    proxy.set_latency(ms(1_000));
    let (entry, ()) = join!(counts.increment(1, 1, HOUR), async {
        eventually(async || count() == 2).await;
        proxy.set_latency(ms(0));
        proxy.cut();
    });
    assert_eq!((entry.unwrap().value, count()), (2, 2));
}

/// It is 40 times further away than a node that never stops updating.
async fn a_distant_node_gets_its_turn(server: &Process, url: &str) {
    let proxy = Proxy::new(server.port, ms(40));
    let far = url.replace(&format!(":{}", server.port), &format!(":{}", proxy.port));
    let stores = [url, &far].map(|url| Store::builder(url).timeout(ms(PATIENT_MS)).connect());
    let fleet = Fleet::new(futures::future::try_join_all(stores).await.unwrap());
    let (near, far, is_done) =
        (fleet.tagged(0).await, fleet.tagged(1).await, AtomicBool::new(false));
    let keep_updating = async {
        while !is_done.load(SeqCst) {
            near.upsert(1, Expiry::NEVER, |old| old.unwrap_or(&0) + 10).await.unwrap();
        }
    };
    let update_once = async {
        let updated =
            timeout(ms(10_000), far.upsert(1, Expiry::NEVER, |old| old.unwrap_or(&0) + 1)).await;
        is_done.store(true, SeqCst);
        updated
    };
    join!(keep_updating, update_once).1.unwrap().unwrap();
    assert_eq!(near.update(&1, |old| *old).await.unwrap().unwrap() % 10, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_near_node_cannot_starve_a_distant_one() {
    let (cache, database) = (redis::server(&[]), postgres::server(&["fsync=off"], &[]));
    a_distant_node_gets_its_turn(&cache, &redis::url(&cache)).await;
    a_distant_node_gets_its_turn(&database, &postgres::url(&database)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_report_that_was_acked_before_a_close_is_taken() {
    let server = redis::server(&[]);
    let fleet = connect([&redis::url(&server); 3], 1_000).await;
    let node = reporting(&fleet, 60_000).await;
    node.set_with(1, 1, ms(1)).await.unwrap();
    let mut listener = node.expirations().unwrap();
    assert_eq!(listener.recv().await, Some((1, 1)));
    listener.ack();
    fleet.stores[0].close().await.unwrap();
    assert_eq!(run::<Vec<String>>(&server, "KEYS ebbcache:rows*"), [""; 0]);
}

/// The delete begins while all three are live. It locks the first, and waits for the second.
#[tokio::test(flavor = "multi_thread")]
async fn on_postgres_an_entry_is_deleted_or_reported_and_never_both() {
    let server = postgres::server(&["fsync=off"], &[]);
    let fleet = connect([&postgres::url(&server); 3], PATIENT_MS).await;
    let (node, rival) = (reporting(&fleet, 60_000).await, postgres::client(&server).await);
    for key in 1..=3 {
        node.set_with(key, 1, ms(2_000)).await.unwrap();
    }
    let hold = "BEGIN; SELECT FROM ebbcache_entries WHERE key = '2' FOR UPDATE";
    rival.batch_execute(hold).await.unwrap();
    let mut listener = node.expirations().unwrap();
    let (deleted, ()) = join!(node.delete_many(1..=3), async {
        assert_eq!(listener.recv().await, Some((3, 1)));
        rival.batch_execute("COMMIT").await.unwrap();
    });
    assert_eq!(deleted.unwrap(), 2);
    assert!(timeout(ms(300), listener.recv()).await.is_err());
}

async fn a_crowd_and_large_values_get_through(url: &str) {
    let fleet = connect([url; 3], PATIENT_MS).await;
    let (node, counts) = (reporting(&fleet, 60_000).await, fleet.table(1).await);
    let caller = async |key: u32| {
        assert_eq!(node.get_or_load(&key, || async { Ok(1) }).await.unwrap(), 1);
        assert_eq!(node.update(&key, |old| old + 1).await.unwrap(), Some(2));
        counts.increment(5_000 + key % 100, 1, HOUR).await.unwrap();
        match key % 2 {
            0 => node.invalidate_tag(&key.to_string()).await.unwrap(),
            _ => assert!(node.expire(&key, ms(1)).await.unwrap()),
        }
    };
    join_all((0..2_000).map(caller)).await;
    let reported = node.expirations().unwrap().take(1_000).collect::<Vec<_>>();
    let reported = timeout(ms(30_000), reported).await.expect(url);
    assert!(reported.iter().all(|(key, value)| (key % 2, *value) == (1, 2)));
    assert_eq!(
        (found(&node, 0..=1_999).await.len(), counts.get(&5_000).await.unwrap()),
        (0, Some(20))
    );

    let builder = ebbcache::Table::<u32, String>::builder().name("large").tags_by(|_, _| ["large"]);
    let large = builder.report_expirations(HOUR).build_shared(&fleet.stores[2]).await.unwrap();
    let value = String::from_iter((0..3 << 20).map(|_| fastrand::alphabetic()));
    large.set_many([(1, value.clone()), (2, value.clone())]).await.unwrap();
    large.update(&1, |old| old.repeat(2)).await.unwrap();
    assert!(large.expire(&1, ms(1)).await.unwrap());
    assert!(large.expirations().unwrap().recv().await == Some((1, value.repeat(2))));
    large.invalidate_tag("large").await.unwrap();
    assert_eq!(large.ttl(&2).await.unwrap(), None);
}

#[tokio::test(flavor = "multi_thread")]
async fn thousands_of_callers_and_large_values_get_through_from_10_ms_away() {
    let (cache, database) = (redis::server(&[]), postgres::server(&["fsync=off"], &[]));
    let [to_cache, to_database] = [&cache, &database].map(|it| Proxy::new(it.port, ms(10)));
    a_crowd_and_large_values_get_through(&format!("redis://127.0.0.1:{}", to_cache.port)).await;
    let url = format!("postgres://postgres@127.0.0.1:{}/postgres", to_database.port);
    a_crowd_and_large_values_get_through(&url).await;
}
