//! Clusters that are not as the textbook has them.

use ebbcache::Store;
use futures::future::join_all;

use super::{refused, works};
use crate::faults::connect;
use crate::servers::process::{Process, wait_for};
use crate::servers::redis::{self, run};

/// It has met no other node, so it may not know its own address.
fn cluster_of_one() -> Process {
    let server = redis::server(&["--cluster-enabled", "yes"]);
    redis::add_slots(&server, 0..16_384);
    wait_for("a cluster", || run::<String>(&server, "CLUSTER INFO").contains("cluster_state:ok"));
    server
}

#[tokio::test(flavor = "multi_thread")]
async fn slots_behind_one_address_get_one_key_a_script() {
    let server = cluster_of_one();
    works(Store::builder(&redis::url(&server))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_announces_no_host_is_on_the_one_that_was_asked() {
    let server = cluster_of_one();
    let url = redis::url(&server).replace("redis:", "valkey+cluster:");
    works(Store::builder(&url)).await;
    // From Redis 7 on, the host can also be null.
    let hide = ["SET", "cluster-preferred-endpoint-type", "unknown-endpoint"];
    let is_hidden = ::redis::cmd("CONFIG").arg(&hide).exec(&mut redis::connection(&server)).is_ok();
    assert!(is_hidden || run::<String>(&server, "INFO").contains("redis_version:6"));
    works(Store::builder(&url)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_wrong_kind_of_url_and_a_dead_shard_are_told_apart() {
    let (single, (mut nodes, url)) = (redis::server(&[]), redis::cluster());
    let as_cluster = Store::builder(&redis::url(&single).replace("redis:", "redis+cluster:"));
    refused(as_cluster, &["leave +cluster out"]).await;
    let slot: u16 = run(&nodes[0], "CLUSTER KEYSLOT ebbcache:heartbeat");
    let other = if slot <= 5_000 { 1 } else { 0 };
    refused(Store::builder(&redis::url(&nodes[other])), &["needs a redis+cluster://"]).await;

    let node = connect([&url; 3], 1_000).await.node(0).await;
    nodes[2].stop();
    for _ in 0..3 {
        let results = join_all((0..30).map(|key| node.set(key, 1))).await;
        let errors =
            Vec::from_iter(results.into_iter().filter_map(|it| Some(it.err()?.to_string())));
        assert!(!errors.is_empty() && !errors.concat().contains("URL"), "{errors:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hung_replica_does_not_hold_up_the_loading_of_scripts() {
    let nodes = redis::cluster_of(&vec![vec!["--repl-diskless-sync-delay", "0"]; 4]);
    let id: String = run(&nodes[0], "CLUSTER MYID");
    run::<()>(&nodes[3], &format!("CLUSTER REPLICATE {id}"));
    let knows_it =
        |node| run::<Vec<Vec<::redis::Value>>>(node, "CLUSTER SLOTS").concat().len() == 10;
    // A replica is listed once it has had some data.
    wait_for("a replica", || {
        run::<()>(&nodes[0], "SET {b} 1");
        nodes.iter().all(knows_it)
    });
    let url = format!("redis+cluster://127.0.0.1:{}", nodes[0].port);
    let node = connect([&url; 3], 1_000).await.node(0).await;
    nodes[3].signal("STOP");
    node.set_many((0..30).map(|key| (key, 1))).await.unwrap();
    assert_eq!(node.get(&30).await.unwrap(), None);
}
