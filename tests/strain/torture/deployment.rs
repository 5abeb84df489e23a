//! The servers of a store, and the proxies that nodes reach them through.

use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use crate::servers::pair::{PERSISTENT, Pair, psql, redis_says, wait_until_in_step};
use crate::servers::process::{Process, wait_for};
use crate::servers::proxy::Proxy;
use crate::servers::redis::{self, run};
use crate::servers::site::Kind;
use crate::servers::{pgbouncer, sentinel};

pub const USUAL_LATENCY: Duration = Duration::from_millis(1);
const SHARDS: usize = 3;

pub struct Deployment {
    /// One for each node of a pair. Otherwise one for each server, and then each Sentinel.
    pub proxies: Vec<Proxy>,
    servers: Servers,
    /// A PgBouncer, and the address at which it finds the primary.
    pooler: Option<(Process, Proxy)>,
}

enum Servers {
    Pair(Box<Pair>),
    /// The primaries, and then their replicas.
    Cluster(Vec<Process>),
    /// The primary comes first, in `servers` and among the proxies.
    Watched {
        servers: Vec<Process>,
        sentinels: Vec<Process>,
    },
}

impl Deployment {
    pub fn pair(kind: Kind, nodes: usize) -> Self {
        let pair = Box::new(Pair::new(kind));
        let proxies = (0..nodes).map(|_| Proxy::new(pair.primary.port, USUAL_LATENCY)).collect();
        Self { proxies, servers: Servers::Pair(pair), pooler: None }
    }

    pub fn pooled(nodes: usize) -> Self {
        let pair = Box::new(Pair::new(Kind::Postgres));
        let address = Proxy::new(pair.primary.port, Duration::ZERO);
        let pooler = pgbouncer::before_port(address.port);
        let proxies = (0..nodes).map(|_| Proxy::new(pooler.port, USUAL_LATENCY)).collect();
        Self { proxies, servers: Servers::Pair(pair), pooler: Some((pooler, address)) }
    }

    pub fn cluster() -> Self {
        let proxies = Vec::from_iter((0..2 * SHARDS).map(|_| Proxy::new(0, USUAL_LATENCY)));
        let ports = Vec::from_iter(proxies.iter().map(|proxy| proxy.port.to_string()));
        let arguments = |port| [&PERSISTENT[..], &["--cluster-announce-port", port]].concat();
        let servers = redis::cluster_of(&Vec::from_iter(ports.iter().map(|port| arguments(port))));
        proxies.iter().zip(&servers).for_each(|(proxy, server)| proxy.point_at(server.port));
        let (primaries, replicas) = servers.split_at(SHARDS);
        for (primary, replica) in primaries.iter().zip(replicas) {
            let id: String = run(primary, "CLUSTER MYID");
            run::<()>(replica, &format!("CLUSTER REPLICATE {id}"));
        }
        wait_until_whole(&servers);
        Self { proxies, servers: Servers::Cluster(servers), pooler: None }
    }

    pub fn watched() -> Self {
        let mut proxies = Vec::from_iter((0..2).map(|_| Proxy::new(0, USUAL_LATENCY)));
        let start = |proxy: &Proxy| {
            let port = proxy.port.to_string();
            let server =
                redis::server(&[&PERSISTENT[..], &["--replica-announce-port", &port]].concat());
            proxy.point_at(server.port);
            server
        };
        let servers = Vec::from_iter(proxies.iter().map(start));
        run::<()>(&servers[1], &format!("REPLICAOF 127.0.0.1 {}", proxies[0].port));
        // Longer than any fault: a failover that nobody prepared may lose writes.
        let sentinels = sentinel::three(&servers[0], proxies[0].port, 30_000);
        proxies.extend(sentinels.iter().map(|it| Proxy::new(it.port, USUAL_LATENCY)));
        Self { proxies, servers: Servers::Watched { servers, sentinels }, pooler: None }
    }

    pub fn url(&self, node: usize) -> String {
        let [port, next] = [node, (node + 1) % self.proxies.len()].map(|it| self.proxies[it].port);
        match &self.servers {
            Servers::Pair(pair) => pair.kind.url(port),
            Servers::Cluster(_) => format!("redis+cluster://127.0.0.1:{port},127.0.0.1:{next}"),
            Servers::Watched { .. } => sentinel::url(self.proxies[2..].iter().map(|it| it.port)),
        }
    }

    /// Kills a primary, and starts it again after `downtime`.
    pub fn restart(&mut self, choice: usize, downtime: Duration) {
        match &mut self.servers {
            Servers::Pair(pair) => {
                pair.primary.stop();
                sleep(downtime);
                pair.restart_primary();
            }
            Servers::Cluster(servers) => {
                restart_redis(&mut servers[choice % SHARDS], downtime);
                wait_until_whole(servers);
            }
            Servers::Watched { servers, .. } => restart_redis(&mut servers[0], downtime),
        }
    }

    /// A pair's old primary is left up for `lingering`.
    pub fn fail_over(&mut self, choice: usize, lingering: Duration) {
        match &mut self.servers {
            Servers::Pair(pair) => {
                pair.switch_over();
                let behind_pooler = self.pooler.as_ref().map(|(_, it)| std::slice::from_ref(it));
                for address in behind_pooler.unwrap_or(&self.proxies) {
                    address.point_at(pair.primary.port);
                }
                sleep(lingering);
                pair.replace_standby();
            }
            Servers::Cluster(servers) => {
                let (old, new) = (choice % SHARDS, choice % SHARDS + SHARDS);
                wait_until_whole(servers);
                let mut asked: Option<Instant> = None;
                wait_for("a failover", || {
                    let is_done = redis_says(&servers[old], "role:slave");
                    // Redis gives up on a failover after 5 s, and says so only in its log.
                    if !is_done && asked.is_none_or(|at| at.elapsed() > Duration::from_secs(7)) {
                        run::<()>(&servers[new], "CLUSTER FAILOVER");
                        asked = Some(Instant::now());
                    }
                    is_done
                });
                servers.swap(old, new);
                wait_until_whole(servers);
                sleep(lingering);
            }
            Servers::Watched { servers, sentinels } => {
                let (old, new, port) = (&servers[0], &servers[1], self.proxies[1].port);
                wait_until_in_step(new);
                run::<()>(old, "CLIENT PAUSE 60000 WRITE");
                let end = offset(old);
                wait_for("the last writes", || offset(new) >= end);
                sentinel::fail_over(sentinels, port);
                run::<()>(old, &format!("REPLICAOF 127.0.0.1 {port}"));
                run::<()>(old, "CLIENT UNPAUSE");
                servers.swap(0, 1);
                self.proxies.swap(0, 1);
                sleep(lingering);
            }
        }
    }

    /// The leases that have not lapsed.
    pub fn leases(&self) -> usize {
        match &self.servers {
            Servers::Pair(pair) if pair.kind == Kind::Postgres => {
                let held = "SELECT count(*) FROM ebbcache_entries WHERE leased_until > now()";
                psql(&pair.primary, held).parse().unwrap()
            }
            Servers::Pair(pair) => redis_leases(&pair.primary),
            Servers::Cluster(servers) => servers[..SHARDS].iter().map(redis_leases).sum(),
            Servers::Watched { servers, .. } => redis_leases(&servers[0]),
        }
    }

    /// The nodes' connections. Replicas use the proxies too, and so do Sentinels, which it stops
    /// once no node is connected to them.
    pub fn connections(&mut self) -> usize {
        let open = |proxies: &[Proxy]| proxies.iter().map(Proxy::open).sum::<usize>();
        let replicas = match &mut self.servers {
            Servers::Pair(_) => 0,
            Servers::Cluster(_) => SHARDS,
            Servers::Watched { sentinels, .. } => {
                sentinels.retain(|_| open(&self.proxies[2..]) > 0);
                1
            }
        };
        open(&self.proxies).saturating_sub(replicas)
    }
}

fn restart_redis(server: &mut Process, downtime: Duration) {
    server.stop();
    sleep(downtime);
    server.restart();
    wait_for("its data", || redis_says(server, "\nloading:0"));
}

/// How far a server has come in the stream of writes.
fn offset(server: &Process) -> u64 {
    run::<::redis::InfoDict>(server, "INFO").get("master_repl_offset").unwrap()
}

fn wait_until_whole(servers: &[Process]) {
    servers[SHARDS..].iter().for_each(wait_until_in_step);
    let is_whole = |server| {
        run::<String>(server, "CLUSTER INFO").contains("cluster_state:ok")
            && run::<String>(server, "CLUSTER NODES").matches("slave").count() == SHARDS
    };
    wait_for("the cluster", || servers.iter().all(is_whole));
}

fn redis_leases(server: &Process) -> usize {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis();
    let mut lease_ends = ::redis::pipe();
    for key in run::<Vec<Vec<u8>>>(server, "KEYS ebbcache:*rows/*") {
        // The last field of a record's header.
        lease_ends.getrange(key, 42, 49);
    }
    let ends: Vec<Vec<u8>> = lease_ends.query(&mut redis::connection(server)).unwrap();
    let ends = ends.into_iter().filter_map(|end| end.try_into().ok()).map(u64::from_be_bytes);
    ends.filter(|end| u128::from(*end) > now).count()
}
