//! A Redis Cluster whose slots are moving.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};
use tokio::join;
use tokio::time::{sleep, timeout};

use crate::faults::{PATIENT_MS, connect};
use crate::fleet::*;
use crate::servers::process::{Process, output};
use crate::servers::redis::{self, run};

fn id(node: &Process) -> String {
    run(node, "CLUSTER MYID")
}

/// The move of one slot.
pub struct Migration<'a> {
    slot: u16,
    from: &'a Process,
    to: &'a Process,
}

impl<'a> Migration<'a> {
    /// Moves the slot that has this key of the table `rows`.
    fn begin(nodes: &'a [Process], key: u32, to: &'a Process) -> Self {
        Self::of_slot(nodes, slot_of(nodes, key), to)
    }

    pub fn of_slot(nodes: &'a [Process], slot: u16, to: &'a Process) -> Self {
        let from = &nodes[owner_of(slot)];
        run::<()>(to, &format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
        run::<()>(from, &format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));
        Self { slot, from, to }
    }

    fn move_keys(&self) {
        let keys: Vec<Vec<u8>> = run(self.from, &format!("CLUSTER GETKEYSINSLOT {} 99", self.slot));
        for key in keys {
            let mut migrate = ::redis::cmd("MIGRATE");
            migrate.arg(("127.0.0.1", self.to.port, key, 0, 10_000));
            migrate.exec(&mut redis::connection(self.from)).unwrap();
        }
    }

    pub fn finish(self) {
        self.move_keys();
        for node in [self.to, self.from] {
            run::<()>(node, &format!("CLUSTER SETSLOT {} NODE {}", self.slot, id(self.to)));
        }
    }
}

fn slot_of(nodes: &[Process], key: u32) -> u16 {
    run(&nodes[0], &format!("CLUSTER KEYSLOT ebbcache:rows/{key}"))
}

/// As the cluster was made.
fn owner_of(slot: u16) -> usize {
    usize::from(slot > 5_000) + usize::from(slot > 11_000)
}

fn another(nodes: &[Process], key: u32) -> &Process {
    &nodes[(owner_of(slot_of(nodes, key)) + 1) % 3]
}

async fn indexed(fleet: &Fleet, node: usize) -> Node {
    let builder = fleet.tagging().expiry(HOUR).report_expirations(HOUR).local_ttl(ms(0));
    builder.build_shared(&fleet.stores[node]).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_of_several_keys_waits_for_its_slot_and_holds_up_no_other() {
    let (nodes, url) = redis::cluster();
    let counts = connect([&url; 3], PATIENT_MS).await.table::<u32, i64>(0).await;
    counts.increment(1, 1, HOUR).await.unwrap();
    let migration = Migration::begin(&nodes, 1, another(&nodes, 1));
    let (counted, ()) = join!(counts.increment(1, 1, HOUR), async {
        counts.increment(2, 1, HOUR).await.unwrap();
        // The client's own retries are over by then.
        sleep(ms(1_000)).await;
        migration.finish();
    });
    assert_eq!(counted.unwrap().value, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_script_that_empties_a_key_of_a_migrating_slot_runs_to_its_end() {
    let (nodes, url) = redis::cluster();
    let node = indexed(&connect([&url; 3], PATIENT_MS).await, 0).await;
    node.set_many([(1, 1), (2, 1)]).await.unwrap();
    let migrations = [1, 2].map(|key| Migration::begin(&nodes, key, another(&nodes, key)));
    node.set_with(1, 2, ms(200)).await.unwrap();
    assert!(node.delete(&2).await.unwrap());
    migrations.into_iter().for_each(Migration::finish);
    let report = timeout(ms(15_000), node.expirations().unwrap().recv()).await;
    assert_eq!(report, Ok(Some((1, 2))));
}

#[tokio::test(flavor = "multi_thread")]
async fn many_callers_follow_a_key_that_has_moved_ahead_of_its_slot() {
    let (nodes, url) = redis::cluster();
    let fleet = connect([&url; 3], PATIENT_MS).await;
    let node: Node = fleet.builder().local_ttl(ms(0)).build_shared(&fleet.stores[0]).await.unwrap();
    let to = another(&nodes, 1);
    let moving = Vec::from_iter((1..60).filter(|key| std::ptr::eq(another(&nodes, *key), to)));
    let _migrations = Vec::from_iter(moving.iter().map(|key| Migration::begin(&nodes, *key, to)));
    node.set_many((1..200).map(|key| (key, 1))).await.unwrap();
    assert_eq!(node.get_many(1..200).await.unwrap().len(), 199);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scan_misses_no_key_that_moves() {
    let nodes = redis::cluster_of(&vec![vec![]; 4]);
    let url = format!("redis+cluster://127.0.0.1:{}", nodes[0].port);
    let fleet = connect([&url; 3], PATIENT_MS).await;
    let node = fleet.node(0).await;
    node.set_many((0..30).map(|key| (key, 1))).await.unwrap();

    // Keys move to the primary that has been scanned.
    let mut keys = node.keys();
    let first = keys.next().await.unwrap().unwrap();
    let scanned = owner_of(slot_of(&nodes, first));
    let mut elsewhere = (0..30).filter(|key| owner_of(slot_of(&nodes, *key)) != scanned);
    for key in elsewhere.by_ref().take(3) {
        Migration::begin(&nodes, key, &nodes[scanned]).finish();
    }
    let mut listed: BTreeSet<u32> = keys.try_collect().await.unwrap();
    listed.insert(first);
    assert_eq!(listed.len(), 30);

    // A key has moved to a node that has no slot yet.
    Migration::begin(&nodes, elsewhere.next().unwrap(), &nodes[3]).move_keys();
    node.clear().await.unwrap();
    assert!(found(&fleet.node(1).await, 0..=29).await.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn it_is_resharded_under_load() {
    const KEYS: u32 = 200;
    let (nodes, url) = redis::cluster();
    let fleet = connect([&url; 3], PATIENT_MS).await;
    let node = indexed(&fleet, 0).await;
    let counts = Fleet { name: "counts".into(), ..fleet.clone() }.table::<u32, i64>(1).await;
    let mut reshard = Command::new("redis-cli");
    reshard.args([
        "--cluster",
        "reshard",
        &format!("127.0.0.1:{}", nodes[0].port),
        "--cluster-yes",
    ]);
    reshard.args(["--cluster-from", &id(&nodes[0]), "--cluster-to", &id(&nodes[1])]);
    reshard.args(["--cluster-slots", "1500"]);

    let is_over = AtomicBool::new(false);
    let work = async |key: u32| {
        let mut rounds = 0;
        while rounds == 0 || !is_over.load(SeqCst) {
            rounds += 1;
            assert_eq!(counts.increment(key, 1, HOUR).await.unwrap().value, rounds);
            node.set(key, 1).await.unwrap();
            assert_eq!(node.update(&key, |count| count + 1).await.unwrap(), Some(2));
            assert!(node.delete(&key).await.unwrap());
        }
        node.set_with(key, 3, ms(1)).await.unwrap();
    };
    join!(join_all((0..KEYS).map(work)), async {
        tokio::task::spawn_blocking(move || output(&mut reshard)).await.unwrap();
        is_over.store(true, SeqCst);
    });
    let reports = node.expirations().unwrap().take(KEYS as usize).collect::<BTreeSet<_>>();
    let reports = timeout(ms(30_000), reports).await.unwrap();
    assert_eq!(reports, (0..KEYS).map(|key| (key, 3)).collect());
}
