//! A server with pgbench's tables.

use std::process::Command;

use ebbcache::{Database, Outdated, Table};

use crate::servers::postgres;
use crate::servers::process::{Process, output};

pub struct Site {
    pub url: String,
    pub server: Process,
}

impl Site {
    /// Each unit of `scale` is 100,000 accounts.
    pub fn new(scale: u32, settings: &[&str]) -> Self {
        let server = postgres::server(settings, &[]);
        let site = Self { url: postgres::url(&server), server };
        output(&mut site.pgbench(&format!("-i -s {scale}")));
        site
    }

    pub fn pgbench(&self, arguments: &str) -> Command {
        let mut command = Command::new(postgres::program("pgbench"));
        command.args(arguments.split(' ')).arg(&self.url);
        command
    }

    pub fn sql(&self, statements: &str) -> String {
        output(Command::new(postgres::program("psql")).args(["-XAtc", statements, &self.url]))
    }
}

/// A node whose table follows the accounts.
pub async fn node(url: &str) -> (Database, Table<u64, u64>) {
    let db = Database::connect(url).await.unwrap();
    let rows = db.rows("pgbench_accounts", &["aid"]).await.unwrap();
    (db, Table::builder().follow(&rows, |row| Ok(Outdated::Key(row.parse("aid")?))).build())
}

/// The rate in pgbench's report. It has no failed transaction.
pub fn commits_a_second(report: &str) -> f64 {
    let mut failures = report.lines().filter(|line| line.starts_with("number of failed"));
    assert!(failures.all(|line| line.contains(": 0 ")), "{report}");
    let rate = report.lines().find_map(|line| line.strip_prefix("tps = ")).unwrap();
    rate.split(' ').next().unwrap().parse().unwrap()
}
