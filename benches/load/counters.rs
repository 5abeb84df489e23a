//! One counter that 4 nodes of 64 callers add to, beside as many callers of the server's own sum.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use ebbcache::{SharedTable, Store, Table};
use futures::future::join_all;
use redis::AsyncCommands;
use tokio::runtime::Runtime;

use crate::callers::{ROUNDS, entrant, plain_pool, plain_redis};
use crate::rounds::{Entrant, compare};
use crate::servers::site::{Kind, Site};
use crate::{LATENCIES, TTL};

const NODES: usize = 4;

fn theirs<'a>(runtime: &'a Runtime, kind: Kind, site: &Site) -> Entrant<'a> {
    if kind == Kind::Redis {
        let connections: Arc<[_]> =
            runtime.block_on(join_all((0..NODES).map(|_| plain_redis(site)))).into();
        return entrant(runtime, "INCR", move |caller| {
            let mut connection = connections[caller as usize % NODES].clone();
            async move { connection.incr::<_, _, i64>("count", 1).await.unwrap() }
        });
    }
    // Its callers all queue for one row.
    let pool = plain_pool(site, 8);
    let table = "CREATE TABLE plain AS SELECT 0::INT8 AS count";
    runtime.block_on(async { pool.get().await.unwrap().batch_execute(table).await.unwrap() });
    entrant(runtime, "UPDATE", move |_| {
        let pool = pool.clone();
        async move {
            let (client, add) =
                (pool.get().await.unwrap(), "UPDATE plain SET count = count + 1 RETURNING count");
            client.query_one(&client.prepare_cached(add).await.unwrap(), &[]).await.unwrap()
        }
    })
}

pub fn one_hot_key(runtime: &Runtime) {
    for kind in Kind::BOTH {
        let (site, answered) = (Site::new(kind, LATENCIES[0]), Arc::new(AtomicI64::new(0)));
        let connect = (0..NODES).map(async |_| {
            let store = Store::connect(&site.url).await.unwrap();
            Table::builder().name("counts").build_shared(&store).await.unwrap()
        });
        let nodes: Arc<[SharedTable<u8, i64>]> = runtime.block_on(join_all(connect)).into();
        let (fleet, total) = (nodes.clone(), answered.clone());
        let ours = entrant(runtime, "increment", move |caller| {
            let (fleet, total) = (fleet.clone(), total.clone());
            async move {
                fleet[caller as usize % NODES].increment(0, 1, TTL).await.unwrap();
                total.fetch_add(1, SeqCst)
            }
        });
        compare(
            &format!("{kind:?}: calls a second"),
            ROUNDS,
            vec![ours, theirs(runtime, kind, &site)],
        );
        assert_eq!(runtime.block_on(nodes[0].get(&0)).unwrap(), Some(answered.load(SeqCst)));
    }
}
