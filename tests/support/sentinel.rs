//! Private Sentinels, for a service named `cache`.

use super::process::{Process, wait_for};
use super::redis::{command, connection, run};

/// They watch `primary` at `port`. It returns once each knows the others, and the one replica.
pub fn three(primary: &Process, port: u16, down_after_ms: u32) -> Vec<Process> {
    wait_for("a replica", || run::<String>(primary, "INFO").contains("state=online"));
    let start = |_| {
        Process::start("KILL", |folder, own_port| {
            let settings = format!(
                "bind 127.0.0.1\nport {own_port}\nsentinel monitor cache 127.0.0.1 {port} 2\n\
                 sentinel down-after-milliseconds cache {down_after_ms}\n\
                 sentinel failover-timeout cache 3000\n"
            );
            std::fs::write(folder.join("sentinel.conf"), settings).unwrap();
            let mut command = command(folder);
            command.args(["sentinel.conf", "--sentinel"]);
            command
        })
    };
    let sentinels = Vec::from_iter((0..3).map(start));
    let is_ready = |it| run::<String>(it, "INFO").contains("slaves=1,sentinels=3");
    wait_for("the Sentinels", || sentinels.iter().all(is_ready));
    sentinels
}

pub fn url(ports: impl Iterator<Item = u16>) -> String {
    let hosts = Vec::from_iter(ports.map(|port| format!("127.0.0.1:{port}")));
    format!("redis+sentinel://{}/cache", hosts.join(","))
}

/// It returns once they all name the replica at `port` as the primary.
pub fn fail_over(sentinels: &[Process], port: u16) {
    let order = redis::cmd("SENTINEL").arg("FAILOVER").arg("cache").take();
    wait_for("a replica to promote", || order.exec(&mut connection(&sentinels[0])).is_ok());
    let primary = |it| run::<(String, u16)>(it, "SENTINEL GET-MASTER-ADDR-BY-NAME cache").1;
    wait_for("a failover", || sentinels.iter().all(|sentinel| primary(sentinel) == port));
}
