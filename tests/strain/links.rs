//! Linked tables when one node's network fails.

use std::time::Instant;

use ebbcache::{Store, Table};
use tokio::time::sleep;

use crate::MACHINE;
use crate::fleet::*;
use crate::servers::site::{Kind, Site};

/// Node 0 reaches the server through the site's proxy, and node 1 directly.
async fn nodes(kind: Kind, site: &Site) -> (Fleet, [Table<u32, u64>; 2]) {
    let direct = kind.url(site.server.port);
    let (far, near) = tokio::try_join!(Store::connect(&site.url), Store::connect(&direct)).unwrap();
    let fleet = Fleet::new(vec![far, near]);
    let tables = [0, 1].map(|node| fleet.linking(node).build());
    (fleet, tables)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_whose_connections_die_in_silence_stops_serving_and_forgets_no_write() {
    let _machine = MACHINE.read().await;
    for kind in Kind::BOTH {
        let site = Site::new(kind, ms(1));
        let (fleet, [far, near]) = nodes(kind, &site).await;
        fill(&far, 1, 1).await;
        fill(&near, 2, 1).await;

        site.proxy.set_stalled(true);
        near.delete(&1).await;
        far.delete(&2).await;
        sleep(ms(3_000)).await;
        assert_eq!(far.get(&1).await, None, "{kind:?}");
        let error = fleet.stores[0].flush().await.unwrap_err();
        assert!(error.to_string().contains(&fleet.name) && near.contains(&2), "{error}");

        // What was on its way is lost.
        site.proxy.cut();
        site.proxy.set_stalled(false);
        eventually(async || !near.contains(&2)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn thousands_of_writers_lose_nothing_to_latency_and_cuts() {
    const WRITERS: u32 = 4_000;
    let _machine = MACHINE.read().await;
    for kind in Kind::BOTH {
        let site = Site::new(kind, ms(20));
        let (fleet, [far, near]) = nodes(kind, &site).await;
        for key in 0..WRITERS {
            fill(&near, key, 1).await;
        }
        let mut writers = tokio::task::JoinSet::new();
        for key in 0..WRITERS {
            let far = far.clone();
            writers.spawn(async move {
                sleep(ms((key % 1_000).into())).await;
                far.set(key, 2).await;
            });
        }
        let start = Instant::now();
        while start.elapsed() < ms(1_000) {
            sleep(ms(130)).await;
            site.proxy.cut();
        }
        writers.join_all().await;
        eventually(async || fleet.stores[0].flush().await.is_ok()).await;
        fleet.stores[1].catch_up().await.unwrap();
        assert!((0..WRITERS).all(|key| !near.contains(&key)), "{kind:?}");
    }
}
