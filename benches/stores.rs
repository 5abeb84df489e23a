//! Shared tables beside raw calls through the same clients, on servers that it starts.

#[path = "compare/rounds.rs"]
mod rounds;
#[path = "../tests/support"]
mod servers {
    pub mod pgbouncer;
    pub mod postgres;
    pub mod process;
    pub mod redis;
}

use std::hint::black_box;
use std::time::{Duration, Instant};

use ebbcache::{SharedTable, Store, Table};
use futures::StreamExt;
use futures::future::join_all;
use redis::AsyncCommands;
use rounds::{Entrant, compare, percentile};
use servers::{pgbouncer, postgres, redis as redis_servers};
use tokio::runtime::Runtime;

const ROUNDS: usize = 11;
const KEYS: u64 = 1_000;
const TTL: Duration = Duration::from_secs(600);

type Node = SharedTable<u64, String>;

fn value() -> String {
    "v".repeat(100)
}

/// With a `local_ttl` of zero, every read goes to the store.
async fn node(url: &str, local_ttl: Duration) -> Node {
    let store = Store::builder(url).timeout(Duration::from_secs(10)).connect().await.unwrap();
    Table::builder()
        .name("bench")
        .expiry(TTL)
        .local_ttl(local_ttl)
        .build_shared(&store)
        .await
        .unwrap()
}

/// Gives the microseconds for each call, over a round of 0.2 s.
fn timed<'a>(
    runtime: &'a Runtime,
    name: &'static str,
    mut call: impl AsyncFnMut(u64) + 'a,
) -> Entrant<'a> {
    let mut round = async move || {
        let (start, mut calls) = (Instant::now(), 0);
        while start.elapsed() < Duration::from_millis(200) {
            call(calls).await;
            calls += 1;
        }
        start.elapsed().as_secs_f64() * 1e6 / calls as f64
    };
    (name, Box::new(move || runtime.block_on(round())))
}

fn hundred(call: u64) -> std::ops::Range<u64> {
    let first = call * 100 % KEYS;
    first..first + 100
}

fn local_hits(runtime: &Runtime) {
    let builder = || {
        Table::builder()
            .name("bench")
            .expiry(TTL)
            .loader_fn(|key: u64| async move { Ok(Some(key)) })
    };
    let (loading, shared) =
        (builder().build(), runtime.block_on(builder().build_shared(&Store::memory())).unwrap());
    macro_rules! hits {
        ($table:ident) => {
            timed(runtime, stringify!($table), async |_| {
                for key in 0..KEYS {
                    black_box($table.get(&key).await.unwrap());
                }
            })
        };
    }
    compare("1,000 local hits", ROUNDS, vec![hits!(shared), hits!(loading)]);
}

/// An entrant for reading one key, and one for reading a hundred.
fn reads<'a>(runtime: &'a Runtime, reader: &'a Node) -> [Entrant<'a>; 2] {
    runtime.block_on(join_all((0..KEYS).map(async |key| reader.set(key, value()).await.unwrap())));
    [
        timed(runtime, "ebbcache", async |n| {
            assert!(reader.get(&(n % KEYS)).await.unwrap().is_some())
        }),
        timed(runtime, "ebbcache", async |n| {
            assert_eq!(reader.get_many(hundred(n)).await.unwrap().len(), 100)
        }),
    ]
}

/// `round_trip` gives the time from its write's start until the other side hears of it.
async fn print_delays(name: &str, samples: usize, mut round_trip: impl AsyncFnMut() -> Duration) {
    let mut delays = Vec::new();
    for _ in 0..samples {
        delays.push(round_trip().await.as_secs_f64() * 1e6);
    }
    println!(
        "{name:<34}  p50 {:.0}  p99 {:.0}",
        percentile(delays.clone(), 0.5),
        percentile(delays, 0.99)
    );
}

async fn invalidation(name: &str, url: &str, samples: usize) {
    let (writer, reader) = (node(url, TTL).await, node(url, TTL).await);
    let mut changes = reader.local().watch(&0);
    let round_trip = async || {
        reader.set(0, value()).await.unwrap();
        changes.recv().await;
        // At a random point of any polling period.
        tokio::time::sleep(Duration::from_micros(fastrand::u64(..10_000_000 / samples as u64)))
            .await;
        let start = Instant::now();
        let heard = async { changes.recv().await.map(|_| start.elapsed()).unwrap() };
        tokio::join!(heard, writer.set(0, value())).0
    };
    print_delays(name, samples, round_trip).await;
}

fn on_redis(runtime: &Runtime) {
    let server = redis_servers::server(&[]);
    let (url, tcp) =
        (redis_servers::url(&server), redis::io::tcp::TcpSettings::default().set_nodelay(true));
    let client = redis::Client::open(
        redis::IntoConnectionInfo::into_connection_info(&*url).unwrap().set_tcp_settings(tcp),
    )
    .unwrap();
    let (mut raw, reader) = runtime.block_on(async {
        (client.get_multiplexed_async_connection().await.unwrap(), node(&url, Duration::ZERO).await)
    });
    (0..KEYS).for_each(|key| redis_servers::run(&server, &format!("SET {key} {} EX 600", value())));
    let [one, many] = reads(runtime, &reader);
    let get = async |n| assert!(raw.get::<_, Option<String>>(n % KEYS).await.unwrap().is_some());
    compare("Redis: store hit", ROUNDS, vec![one, timed(runtime, "GET", get)]);
    let mget = async |n| {
        assert_eq!(raw.mget::<_, Vec<String>>(Vec::from_iter(hundred(n))).await.unwrap().len(), 100)
    };
    compare("Redis: 100 keys", ROUNDS, vec![many, timed(runtime, "MGET", mget)]);

    runtime.block_on(async {
        invalidation("Redis: invalidation", &url, 2_000).await;
        let mut subscriber = client.get_async_pubsub().await.unwrap();
        subscriber.subscribe("raw").await.unwrap();
        let mut messages = subscriber.into_on_message();
        let round_trip = async || {
            tokio::time::sleep(Duration::from_millis(2)).await;
            let start = Instant::now();
            tokio::join!(
                async { messages.next().await.map(|_| start.elapsed()).unwrap() },
                raw.publish::<_, _, ()>("raw", 0)
            )
            .0
        };
        print_delays("Redis: raw publish", 2_000, round_trip).await;
        let (_nodes, url) = redis_servers::cluster();
        invalidation("Redis Cluster: invalidation", &url, 2_000).await;
    });
}

fn on_postgres(runtime: &Runtime) {
    let server = postgres::server(&[], &[]);
    let (url, pooler) = (postgres::url(&server), pgbouncer::before(&server));
    let (raw, reader) = runtime
        .block_on(async { (postgres::client(&server).await, node(&url, Duration::ZERO).await) });
    let prepare = |sql| runtime.block_on(raw.prepare(sql)).unwrap();
    let table = "CREATE TABLE raw (key INT8 PRIMARY KEY, value TEXT, expired_at TIMESTAMPTZ);
        INSERT INTO raw SELECT n, repeat('v', 100), now() + '1 hour' FROM generate_series(0, 999) AS n";
    runtime.block_on(raw.batch_execute(table)).unwrap();
    let [one, many] = reads(runtime, &reader);
    runtime.block_on(raw.batch_execute("ANALYZE")).unwrap();
    let select = prepare("SELECT value FROM raw WHERE key = $1 AND expired_at > now()");
    let select = async |n| {
        _ = raw.query_one(&select, &[&((n % KEYS) as i64)]).await.unwrap().get::<_, String>(0)
    };
    compare("PostgreSQL: store hit", ROUNDS, vec![one, timed(runtime, "SELECT", select)]);
    let select = prepare("SELECT key, value FROM raw WHERE key = ANY($1) AND expired_at > now()");
    let select = async |n| {
        assert_eq!(
            raw.query(&select, &[&Vec::from_iter(hundred(n).map(|key| key as i64))])
                .await
                .unwrap()
                .len(),
            100
        )
    };
    compare("PostgreSQL: 100 keys", ROUNDS, vec![many, timed(runtime, "SELECT", select)]);

    drop(reader);
    runtime.block_on(async {
        invalidation("PostgreSQL: invalidation, LISTEN", &url, 2_000).await;
        invalidation("PostgreSQL: invalidation, polling", &postgres::url(&pooler), 200).await;
        sweep(&url, &raw).await;
    });
}

async fn sweep(url: &str, admin: &tokio_postgres::Client) {
    let rows = "INSERT INTO ebbcache_entries (space, key, value, expired_at)
        SELECT 'old', n::TEXT::BYTEA, repeat('v', 100)::BYTEA, now() FROM generate_series(1, 1000000) AS n; ANALYZE";
    admin.batch_execute(rows).await.unwrap();
    let (start, reader, mut reads) = (Instant::now(), node(url, Duration::ZERO).await, Vec::new());
    let any_left = "SELECT min(expired_at) <= now() FROM ebbcache_entries";
    while admin.query_one(any_left, &[]).await.unwrap().get(0) {
        for key in 0..KEYS {
            let asked = Instant::now();
            assert!(reader.get(&key).await.unwrap().is_some());
            reads.push(asked.elapsed().as_secs_f64() * 1e6);
        }
    }
    let [p50, p99] = [0.5, 0.99].map(|share| percentile(reads.clone(), share));
    println!(
        "PostgreSQL: a million rows swept in {:.1?}, with reads at p50 {p50:.0} and p99 {p99:.0}",
        start.elapsed()
    );
}

fn main() {
    // One thread, so that the servers have the other core.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    println!("Microseconds, unless the row says otherwise");
    local_hits(&runtime);
    on_redis(&runtime);
    on_postgres(&runtime);
}
