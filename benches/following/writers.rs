//! `pgbench -N` with the trigger and a node that polls, and with neither.

use tokio::runtime::Runtime;

use crate::rounds::{Entrant, compare};
use crate::servers::process::output;
use crate::site::{Site, commits_a_second, node};

const ROUNDS: usize = 5;
/// A session takes some milliseconds to compile the trigger, which a short round would overstate.
const SECONDS: u32 = 20;

/// A megabyte for each of 1,000 accounts.
const LARGE_ROWS: &str = "DELETE FROM pgbench_accounts WHERE aid > 1000;
    ALTER TABLE pgbench_accounts ADD large text, ALTER large SET STORAGE EXTERNAL;
    UPDATE pgbench_accounts SET large = repeat('x', 1000000)";

pub fn compare_rates(runtime: &Runtime) {
    let site = Site::new(10, &[]);
    for clients in [16, 64] {
        rates(runtime, &site, &format!("{clients} clients"), &format!("-N -c {clients}"));
    }

    let site = Site::new(1, &[]);
    site.sql(LARGE_ROWS);
    site.sql("VACUUM ANALYZE");
    let built_in = site.pgbench("--show-script simple-update").output().unwrap().stderr;
    let script = String::from_utf8(built_in).unwrap().replace("100000 * :scale", "1000");
    let file = tempfile::NamedTempFile::new().unwrap();
    assert!(script.contains("random(1, 1000)"), "{script}");
    std::fs::write(&file, script).unwrap();
    rates(runtime, &site, "1 MB rows", &format!("-c 16 -f {}", file.path().display()));
}

fn rates(runtime: &Runtime, site: &Site, title: &str, arguments: &str) {
    let run = || {
        site.sql("TRUNCATE pgbench_history; CHECKPOINT");
        commits_a_second(&output(&mut site.pgbench(&format!("-n -j 2 -T {SECONDS} {arguments}"))))
    };
    let followed = || {
        let (db, table) = runtime.block_on(node(&site.url));
        let rate = run();
        runtime.block_on(db.catch_up()).unwrap();
        let commits: u64 = site.sql("SELECT count(*) FROM pgbench_history").parse().unwrap();
        assert_eq!(table.stats().invalidations_heard, commits, "changes were lost");
        let removal = db.removal_sql();
        drop((db, table));
        site.sql(&removal);
        rate
    };
    let entrants: [Entrant; 2] = [("followed", Box::new(followed)), ("plain", Box::new(run))];
    compare(&format!("commits a second, {title}"), ROUNDS, entrants.into());
}
