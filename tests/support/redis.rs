//! Private Redis servers. `EBBCACHE_REDIS_SERVER` names another program, such as `valkey-server`.

use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use super::process::{Process, wait_for};

pub fn command(folder: &Path) -> Command {
    let program = std::env::var("EBBCACHE_REDIS_SERVER").unwrap_or("redis-server".into());
    let mut command = Command::new(program);
    command.current_dir(folder);
    command
}

pub fn server(arguments: &[&str]) -> Process {
    Process::start("KILL", |folder, port| {
        let mut command = command(folder);
        command.args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()]);
        command.args(arguments);
        command
    })
}

pub fn url(server: &Process) -> String {
    format!("redis://127.0.0.1:{}", server.port)
}

pub fn connection(server: &Process) -> redis::Connection {
    redis::Client::open(url(server)).unwrap().get_connection().unwrap()
}

/// Runs a command whose arguments have no spaces.
pub fn run<T: redis::FromRedisValue>(server: &Process, command: &str) -> T {
    redis::Cmd::new()
        .arg(Vec::from_iter(command.split(' ')))
        .query(&mut connection(server))
        .expect(command)
}

/// Three primaries, and their URL.
pub fn cluster() -> (Vec<Process>, String) {
    let nodes = cluster_of(&[vec![], vec![], vec![]]);
    let url = format!("redis+cluster://127.0.0.1:{},127.0.0.1:{}", nodes[0].port, nodes[1].port);
    (nodes, url)
}

/// A server for each list of arguments. The first three share the slots.
pub fn cluster_of(arguments: &[Vec<&str>]) -> Vec<Process> {
    joined(arguments.iter().map(|own| lone_cluster_node(own)).collect())
}

pub fn lone_cluster_node(arguments: &[&str]) -> Process {
    let common = ["--cluster-enabled", "yes", "--cluster-announce-ip", "127.0.0.1"];
    server(&[&common, arguments].concat())
}

/// Makes one cluster of these servers. The first three share the slots.
pub fn joined(nodes: Vec<Process>) -> Vec<Process> {
    let first: String = run(&nodes[0], "CLUSTER NODES");
    let bus = first.split(['@', ',', ' ']).nth(2).unwrap();
    for (node, epoch) in nodes.iter().zip(1..) {
        run::<()>(node, &format!("CLUSTER SET-CONFIG-EPOCH {epoch}"));
    }
    for (node, slots) in nodes.iter().zip([0..5_001, 5_001..11_001, 11_001..16_384]) {
        add_slots(node, slots);
    }
    for node in &nodes {
        run::<()>(node, &format!("CLUSTER MEET 127.0.0.1 {} {bus}", nodes[0].port));
    }
    wait_for("the cluster", || {
        nodes.iter().all(|node| run::<String>(node, "CLUSTER INFO").contains("cluster_state:ok"))
    });
    // A new cluster calls itself whole a moment before every link of its bus carries messages.
    wait_for("the cluster's bus", || {
        nodes.iter().all(|from| nodes.iter().all(|to| carries_messages(from, to)))
    });
    nodes
}

pub fn add_slots(node: &Process, slots: Range<u16>) {
    let mut add = redis::cmd("CLUSTER");
    add.arg("ADDSLOTS").arg(Vec::from_iter(slots)).exec(&mut connection(node)).unwrap();
}

fn carries_messages(from: &Process, to: &Process) -> bool {
    let mut connection = connection(to);
    let mut subscriber = connection.as_pubsub();
    subscriber.subscribe("probe").unwrap();
    subscriber.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
    run::<()>(from, "PUBLISH probe hello");
    subscriber.get_message().is_ok()
}
