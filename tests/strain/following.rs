//! `pgbench` writes while nodes follow, restart, lose their connections and see a promotion.
//!
//! Most rows change at most once in a round, so no later write covers up a change that was missed.

use std::collections::HashMap;
use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use deadpool_postgres::{Manager, Pool};
use ebbcache::{BoxError, Database, LoadingTable, Outdated, Rows, Table};
use futures::future::join_all;
use tokio::task::{JoinSet, block_in_place};
use tokio::time::sleep;
use tokio_postgres::NoTls;

use crate::MACHINE;
use crate::fleet::{eventually, ms};
use crate::servers::pair::{Pair, psql};
use crate::servers::process::{Process, wait_for};
use crate::servers::proxy::Proxy;
use crate::servers::site::Kind;
use crate::servers::{pgbouncer, postgres};

const KEYS: i64 = 5_000;

/// Each write adds one to an account's version, and moves the account to another branch.
const WRITES: &str = r"
    \set kept random(1, 5000)
    \set undone random(1, 5000)
    \set branch random(1, 5000)
    \set fate random(1, 50)
    BEGIN;
    SAVEPOINT first;
    UPDATE accounts SET version = version + 1 WHERE id = :undone;
    ROLLBACK TO first;
    UPDATE accounts SET version = version + 1, branch = :branch WHERE id = :kept;
    \if :fate = 1
    \sleep 300 ms
    \endif
    \if :fate > 45
    ROLLBACK;
    \else
    COMMIT;
    \endif
";

/// Each gives a key and its value, for the keys in `$1`.
const VERSIONS: &str = "SELECT id, version FROM accounts WHERE id = ANY ($1)";
const BRANCH_SUMS: &str = "SELECT wanted, coalesce(sum(id), 0)::int8 FROM unnest($1::int8[]) wanted
    LEFT JOIN accounts ON branch = wanted GROUP BY wanted";

#[derive(Clone, Copy, Debug)]
enum Fault {
    None,
    Cuts,
    Silence,
    NodeRestarts,
    PoolerRestart,
    Promotion,
    Crash,
}

async fn select(pool: &Pool, query: &str, keys: &[i64]) -> Result<HashMap<i64, i64>, BoxError> {
    let rows = pool.get().await?.query(query, &[&keys]).await?;
    Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
}

async fn select_all(pool: &Pool, query: &str) -> HashMap<i64, i64> {
    select(pool, query, &Vec::from_iter(1..=KEYS)).await.unwrap()
}

struct Node {
    db: Database,
    versions: LoadingTable<i64, i64>,
    branch_sums: LoadingTable<i64, i64>,
    _readers: JoinSet<()>,
}

impl Node {
    async fn start(url: &str, pool: &Pool) -> Self {
        let db = Database::connect(url).await.unwrap();
        let rows = db.rows("accounts", &["id", "branch"]).await.unwrap();
        let versions = table(&rows, "id", pool.clone(), VERSIONS);
        let branch_sums = table(&rows, "branch", pool.clone(), BRANCH_SUMS);
        let readers = [&versions, &branch_sums].map(|table| read(table.clone()));
        Self { db, versions, branch_sums, _readers: JoinSet::from_iter(readers) }
    }
}

struct Select(Pool, &'static str);

#[ebbcache::async_trait]
impl ebbcache::BatchLoader<i64, i64> for Select {
    async fn load_many(&self, keys: &[i64]) -> Result<HashMap<i64, i64>, BoxError> {
        let found = select(&self.0, self.1, keys).await;
        // So that commits overtake loads.
        sleep(ms(fastrand::u64(..80))).await;
        found
    }
}

fn table(
    rows: &Rows,
    key: &'static str,
    pool: Pool,
    query: &'static str,
) -> LoadingTable<i64, i64> {
    let builder = Table::builder().follow(rows, move |row| Ok(Outdated::Key(row.parse(key)?)));
    builder.batch_loader(Select(pool, query)).build()
}

async fn read(table: LoadingTable<i64, i64>) {
    loop {
        // It fails while the database is away.
        _ = table.get_many((0..500).map(|_| fastrand::i64(1..=KEYS))).await;
        sleep(ms(40)).await;
    }
}

struct Pgbench(Child);

impl Pgbench {
    fn start(server: &Process) -> Self {
        let mut command = Command::new(postgres::program("pgbench"));
        command.args([
            "-n",
            "-c",
            "8",
            "-R",
            "300",
            "-T",
            "120",
            "-f",
            "-",
            &postgres::url(server),
        ]);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        child.stdin.take().unwrap().write_all(WRITES.as_bytes()).unwrap();
        Self(child)
    }
}

impl Drop for Pgbench {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

struct World {
    nodes: Vec<Node>,
    urls: [String; 2],
    pool: Pool,
    /// The loaders' way to the primary, which the nodes' faults leave alone.
    for_loads: Proxy,
    for_polls: Proxy,
    pooler: Process,
    pair: Pair,
}

impl World {
    async fn new() -> Self {
        let pair = block_in_place(|| Pair::new(Kind::Postgres));
        let accounts = format!(
            "CREATE TABLE accounts AS SELECT id, id AS branch, 0::int8 AS version
             FROM generate_series(1, {KEYS}::int8) AS id;
             ALTER TABLE accounts ADD PRIMARY KEY (id); CREATE INDEX ON accounts (branch)"
        );
        psql(&pair.primary, &accounts);
        let [for_loads, for_polls] = [0, 4].map(|delay| Proxy::new(pair.primary.port, ms(delay)));
        let pooler = pgbouncer::before_port(for_polls.port);
        let manager = Manager::new(Kind::Postgres.url(for_loads.port).parse().unwrap(), NoTls);
        let pool = Pool::builder(manager).max_size(8).build().unwrap();
        let urls = [for_polls.port, pooler.port].map(|port| Kind::Postgres.url(port));
        let nodes = join_all((0..4).map(|node| Node::start(&urls[node % 2], &pool))).await;
        Self { nodes, urls, pool, for_loads, for_polls, pooler, pair }
    }

    async fn suffer(&mut self, fault: Fault) {
        match fault {
            Fault::None => {}
            Fault::Cuts => {
                for _ in 0..10 {
                    self.for_polls.cut();
                    sleep(ms(fastrand::u64(..300))).await;
                }
            }
            Fault::Silence => {
                self.for_polls.set_stalled(true);
                sleep(ms(500)).await;
                self.check_nothing_outlives_three_seconds().await;
                self.for_polls.set_stalled(false);
            }
            Fault::NodeRestarts => {
                for (node, url) in self.urls.iter().enumerate() {
                    self.nodes[node] = Node::start(url, &self.pool).await;
                }
            }
            Fault::PoolerRestart => block_in_place(|| self.pooler.restart()),
            // The nodes' connections to the old primary stay open.
            Fault::Promotion => {
                block_in_place(|| self.pair.switch_over());
                self.for_polls.point_at(self.pair.primary.port);
                self.for_loads.point_at(self.pair.primary.port);
                self.for_loads.cut();
                let _writes = Pgbench::start(&self.pair.primary);
                sleep(ms(500)).await;
                self.check_nothing_outlives_three_seconds().await;
                // A pooler keeps its sessions there until the old primary goes.
                block_in_place(|| self.pair.standby.stop());
            }
            Fault::Crash => block_in_place(|| self.pair.restart_primary()),
        }
    }

    async fn check_nothing_outlives_three_seconds(&self) {
        let committed = select_all(&self.pool, VERSIONS).await;
        sleep(ms(3_000)).await;
        for node in &self.nodes {
            let is_old = |(id, version): &(&i64, &i64)| {
                node.versions.peek(*id).is_some_and(|served| served.value < **version)
            };
            assert_eq!(committed.iter().find(is_old), None);
        }
    }

    async fn until_healthy(&self) {
        for node in &self.nodes {
            eventually(async || node.db.catch_up().await.is_ok()).await;
        }
    }

    /// Gives the number of entries that it compared.
    async fn check_at_rest(&self, after: Fault) -> usize {
        let writers = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'";
        block_in_place(|| wait_for("rest", || psql(&self.pair.primary, writers) == "0"));
        self.until_healthy().await;
        let mut compared = 0;
        for (place, query) in [VERSIONS, BRANCH_SUMS].into_iter().enumerate() {
            for (key, stored) in select_all(&self.pool, query).await {
                for (number, node) in self.nodes.iter().enumerate() {
                    let Some(cached) = [&node.versions, &node.branch_sums][place].peek(&key) else {
                        continue;
                    };
                    assert_eq!(
                        cached.value, stored,
                        "after {after:?}, node {number}, {key} of {query}"
                    );
                    compared += 1;
                }
            }
        }
        compared
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn at_rest_every_cached_row_equals_the_database() {
    use Fault::*;
    let _machine = MACHINE.write().await;
    let (mut world, start) = (World::new().await, Instant::now());
    for fault in [None, Cuts, Silence, NodeRestarts, PoolerRestart, Promotion, Cuts, Crash] {
        let writes = Pgbench::start(&world.pair.primary);
        sleep(ms(1_000)).await;
        world.suffer(fault).await;
        // The first may have lost its server.
        let more_writes = Pgbench::start(&world.pair.primary);
        world.until_healthy().await;
        sleep(ms(1_500)).await;
        drop((writes, more_writes));
        let compared = world.check_at_rest(fault).await;
        println!("{:>5.1?} {fault:?}: {compared} entries are right", start.elapsed());
        assert!(compared > KEYS as usize, "{fault:?} left only {compared} to compare");
    }
    let commits: i64 = select_all(&world.pool, VERSIONS).await.values().sum();
    println!("{commits} commits");
    assert!(commits > 2_000);
}
