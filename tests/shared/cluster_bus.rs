//! A Redis Cluster whose bus, which passes messages between its servers, loses some.

use std::time::Duration;

use ebbcache::{Error, Store, Table};
use futures::future::try_join_all;

use crate::faults::PATIENT_MS;
use crate::fleet::*;
use crate::migrations::Migration;
use crate::servers::process::Process;
use crate::servers::proxy::Proxy;
use crate::servers::redis::{self, run};

const CHANNEL: &str = "ebbcache:feed:0";
/// Nodes listen at the server that has this key.
const LOG_OF_TAGS: &str = "ebbcache:/tags";
/// A server's bus is at its port plus this.
const BUS_OFFSET: u16 = 10_000;

/// Enough that some would listen to each server, if they chose at random.
const NODES: usize = 9;

struct Rig {
    servers: Vec<Process>,
    buses: Vec<Proxy>,
    stores: Vec<Store>,
    tables: Vec<Table<u32, u32>>,
}

impl Rig {
    async fn new() -> Self {
        let buses = Vec::from_iter((0..3).map(|_| Proxy::new(0, Duration::ZERO)));
        let start = |bus: &Proxy| {
            let server =
                redis::lone_cluster_node(&["--cluster-announce-bus-port", &bus.port.to_string()]);
            bus.point_at(server.port + BUS_OFFSET);
            server
        };
        let servers = redis::joined(buses.iter().map(start).collect());
        let url = format!("redis+cluster://127.0.0.1:{}", servers[0].port);
        let connect = |_| Store::builder(&url).timeout(ms(PATIENT_MS)).connect();
        let stores = try_join_all((0..NODES).map(connect)).await.unwrap();
        let table = |store| Table::builder().link(store, "rows").tags_by(|_, _| ["tag"]).build();
        let tables = stores.iter().map(table);
        Self { servers, buses, tables: tables.collect(), stores }
    }

    async fn invalidations_reach_every_node_although_the_bus_breaks(&self) {
        let (table, store) = (&self.tables[0], &self.stores[0]);
        let delete = async {
            table.delete(&1).await;
            store.flush().await
        };
        self.empties_every_table(delete).await;
        self.empties_every_table(store.invalidate_tag("tag")).await;
    }

    async fn empties_every_table(&self, invalidation: impl Future<Output = Result<(), Error>>) {
        // The last break may have lost a heartbeat, and a lost feed would empty the table too.
        eventually(async || try_join_all(self.stores.iter().map(Store::catch_up)).await.is_ok())
            .await;
        for table in &self.tables {
            fill(table, 1, 1).await;
        }
        self.buses.iter().for_each(|bus| bus.set_stalled(true));
        invalidation.await.unwrap();
        // A server writes to its bus just after it has answered.
        tokio::time::sleep(ms(10)).await;
        for bus in &self.buses {
            bus.cut();
            bus.set_stalled(false);
        }
        eventually(async || self.tables.iter().all(Table::is_empty)).await;
    }

    fn listeners(&self) -> Vec<usize> {
        let count = |server| run::<(String, usize)>(server, &format!("PUBSUB NUMSUB {CHANNEL}")).1;
        self.servers.iter().map(count).collect()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_linked_table_misses_no_invalidation() {
    Rig::new().await.invalidations_reach_every_node_although_the_bus_breaks().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nor_does_it_once_the_feeds_slot_has_moved() {
    let rig = Rig::new().await;
    let from = rig.listeners().iter().position(|count| *count == NODES).unwrap();
    let to = (from + 1) % 3;
    let slot: u16 = run(&rig.servers[0], &format!("CLUSTER KEYSLOT {LOG_OF_TAGS}"));
    Migration::of_slot(&rig.servers, slot, &rig.servers[to]).finish();
    eventually(async || rig.listeners()[to] == NODES).await;
    rig.invalidations_reach_every_node_although_the_bus_breaks().await;
}
