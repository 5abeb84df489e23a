//! What a node that makes no call asks of its server, by the server's own count.

use std::time::Duration;

use ebbcache::Store;
use tokio::time::sleep;

use crate::servers::{pgbouncer, postgres, redis};
use crate::{TTL, builder};

const SPAN: Duration = Duration::from_secs(30);

pub async fn costs() {
    let server = redis::server(&[]);
    let commands = async || {
        let info: String = redis::run(&server, "INFO stats");
        let total = info.lines().find_map(|line| line.strip_prefix("total_commands_processed:"));
        total.unwrap().parse().unwrap()
    };
    measure("Redis, commands", &redis::url(&server), commands).await;

    let server = postgres::server(&["shared_preload_libraries=pg_stat_statements"], &[]);
    let (pooler, admin) = (pgbouncer::before(&server), postgres::client(&server).await);
    admin.batch_execute("CREATE EXTENSION pg_stat_statements").await.unwrap();
    let statements = async || {
        let total = admin.query_one("SELECT sum(calls)::float8 FROM pg_stat_statements", &[]);
        total.await.unwrap().get(0)
    };
    measure("PostgreSQL, statements", &postgres::url(&server), statements).await;
    measure("PgBouncer, statements", &postgres::url(&pooler), statements).await;
}

async fn measure(title: &str, url: &str, total: impl AsyncFn() -> f64) {
    let rate = async || {
        // Connecting and making tables are not idle work.
        sleep(Duration::from_secs(2)).await;
        let before = total().await;
        sleep(SPAN).await;
        (total().await - before) / SPAN.as_secs_f64()
    };
    let store = Store::connect(url).await.unwrap();
    let table = builder("idle").report_expirations(TTL).build_shared(&store).await.unwrap();
    let alone = rate().await;
    let mut listener = table.expirations().unwrap();
    let listening = tokio::select! {
        rate = rate() => rate,
        _ = listener.recv() => panic!("no entry was stored"),
    };
    println!(
        "{title} a second: {alone:.1} for a store, {:.1} more for a listener",
        listening - alone
    );
    store.close().await.unwrap();
}
