//! A private PostgreSQL. It refuses to run as root, so root runs it as the user `postgres`.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use super::process::{Process, output, wait_for};

/// A command that runs in `folder`, as a user who owns all that is in it.
pub fn unprivileged(program: &str, folder: &Path) -> Command {
    let mut command = Command::new(program);
    if output(Command::new("id").arg("-u")) == "0" {
        output(Command::new("chown").args(["-R", "postgres"]).arg(folder));
        let id = |flag| output(Command::new("id").args([flag, "postgres"])).parse().unwrap();
        command.uid(id("-u")).gid(id("-g"));
    }
    command.current_dir(folder);
    command
}

/// `EBBCACHE_POSTGRES_BIN` names the folder of another version's programs.
pub fn program(name: &str) -> String {
    let installed = |_| output(Command::new("pg_config").arg("--bindir"));
    format!("{}/{name}", std::env::var("EBBCACHE_POSTGRES_BIN").unwrap_or_else(installed))
}

/// `files` go in its data folder, and `settings` are `name=value`.
pub fn server(settings: &[&str], files: &[(&str, &str)]) -> Process {
    let server = Process::start("QUIT", |folder, port| {
        let initdb = [
            "-D",
            "data",
            "-A",
            "trust",
            "-U",
            "postgres",
            "-E",
            "UTF8",
            "--no-locale",
            "--no-sync",
        ];
        output(unprivileged(&program("initdb"), folder).args(initdb));
        for (name, contents) in files {
            std::fs::write(folder.join("data").join(name), contents).unwrap();
            output(Command::new("chmod").arg("600").arg(folder.join("data").join(name)));
        }
        serve(folder, port, settings)
    });
    wait_until_ready(&server);
    server
}

/// Runs the server on the `data` in `folder`.
pub fn serve(folder: &Path, port: u16, settings: &[&str]) -> Command {
    let mut command = unprivileged(&program("postgres"), folder);
    command.args(["-D", "data", "-h", "127.0.0.1", "-k", ".", "-p", &port.to_string()]);
    // A build beside the tests can keep the disk busy for longer than a timeout. Benchmarks run
    // alone, and pay for their commits.
    if cfg!(test) {
        command.args(["-c", "fsync=off"]);
    }
    command.args(settings.iter().flat_map(|setting| ["-c", setting]));
    command
}

pub fn wait_until_ready(server: &Process) {
    let mut ask = Command::new(program("pg_isready"));
    ask.args(["-q", "-d", &url(server)]);
    wait_for("PostgreSQL", || ask.status().unwrap().success());
}

pub fn url(server: &Process) -> String {
    format!("postgres://postgres@127.0.0.1:{}/postgres", server.port)
}

pub async fn client(server: &Process) -> tokio_postgres::Client {
    let (client, connection) =
        tokio_postgres::connect(&url(server), tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}
