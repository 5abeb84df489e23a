//! The log stays bounded, and a node never relies on a part that is missing.

use ebbcache::Database;

use crate::rig::*;
use crate::servers::proxy::Proxy;
use crate::servers::site::Kind;

/// Has a node renew the run, and so begin a trim.
async fn renew(rig: &Rig) {
    rig.sql.run("UPDATE ebbcache_log_state SET renewed_at = now() - interval '21 s'").await;
    let fresh = "ebbcache_log_state WHERE renewed_at > now() - interval '20 s'";
    eventually(async || rig.sql.count(fresh).await == 1).await;
}

/// As if no node had run for a month.
const A_MONTH_PASSES: &str =
    "UPDATE ebbcache_log_state SET renewed_at = now() - interval '30 days';
    SELECT setval('ebbcache_log_until', last_value - 30 * 86400) FROM ebbcache_log_until";

#[tokio::test(flavor = "multi_thread")]
async fn old_changes_are_trimmed_behind_an_open_transaction_and_its_own_are_kept() {
    let rig = Rig::new(USERS).await;
    let (users, slow) = (rig.users().await, rig.session().await);
    slow.run(&format!("BEGIN; {}", rename(1))).await;
    assert_eq!(rig.left_after(&users, &rename(2)).await, [1, 3]);
    renew(&rig).await;
    rig.sql.run("INSERT INTO ebbcache_log VALUES (1, '4000000000', '{restored}')").await;
    assert_eq!(rig.left_by(&slow, &users, "COMMIT").await, [2, 3]);
    renew(&rig).await;
    eventually(async || rig.sql.column("SELECT texts FROM ebbcache_log").await == ["{1}"]).await;
    renew(&rig).await;
    eventually(async || rig.sql.count("ebbcache_log").await == 0).await;
    assert_eq!(held(&users), [2, 3], "trimming drops nothing");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_was_overtaken_by_a_trim_drops_everything() {
    let rig = Rig::new(USERS).await;
    let proxy = Proxy::new(rig.server.port, ms(0));
    let db = Database::connect(&Kind::Postgres.url(proxy.port)).await.unwrap();
    let users = users_on(&db).await;
    proxy.set_stalled(true);
    rig.sql.run(&rename(1)).await;
    let trim = "UPDATE ebbcache_log_state SET trimmed = pg_current_snapshot()";
    rig.sql.run(&format!("{trim}; DELETE FROM ebbcache_log")).await;
    proxy.set_stalled(false);
    db.catch_up().await.unwrap();
    assert!(!users.contains(&1));
}

#[tokio::test(flavor = "multi_thread")]
async fn with_no_node_nothing_is_logged_and_the_next_node_doubts_what_was_open() {
    let Rig { db, sql, url, server: _server } = Rig::new(USERS).await;
    drop((users_on(&db).await, db));
    let ours = "pg_stat_activity WHERE application_name = 'ebbcache'";
    eventually(async || sql.count(ours).await == 0).await;
    sql.run(A_MONTH_PASSES).await;
    sql.run("UPDATE users SET name = 'unheard'").await;
    assert_eq!(sql.count("ebbcache_log").await, 0);

    let slow = Sql::open(&url).await;
    slow.run(&format!("BEGIN; {}", rename(1))).await;
    let db = Database::connect(&url).await.unwrap();
    let users = users_on(&db).await;
    assert_eq!(left_on(&db, &sql, &users, &rename(2)).await, [1, 3]);
    assert_eq!(left_on(&db, &slow, &users, "COMMIT").await, NONE);

    // A node that joins a run doubts nothing.
    slow.run(&format!("BEGIN; {}", rename(1))).await;
    let db = Database::connect(&url).await.unwrap();
    let users = users_on(&db).await;
    assert_eq!(left_on(&db, &slow, &users, "COMMIT").await, [2, 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pause_in_the_logging_drops_everything() {
    let rig = Rig::new(USERS).await;
    let users = rig.users().await;
    let unheard = rename(1);
    for pause in [A_MONTH_PASSES, "ALTER SEQUENCE ebbcache_log_until RESTART"] {
        assert_eq!(rig.left_after(&users, &format!("{pause}; {unheard}")).await, NONE, "{pause}");
        assert_eq!(rig.left_after(&users, &rename(2)).await, [1, 3]);
    }
    assert_eq!(rig.left_after(&users, "UPDATE ebbcache_log_state SET server = 'x'").await, NONE);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_poll_reads_neither_old_changes_nor_those_of_an_open_transaction() {
    let rig = Rig::with_settings(USERS, &["autovacuum=off"]).await;
    let (users, slow) = (rig.users().await, rig.session().await);
    slow.run("BEGIN; INSERT INTO users SELECT generate_series(100000, 120000)").await;
    rig.left_after(&users, "INSERT INTO users SELECT generate_series(10, 1009)").await;
    rig.sql.run("ANALYZE").await;
    for _ in 0..50 {
        rig.left_after(&users, &rename(1)).await;
    }

    // A session reports its counts when it ends.
    let Rig { db, sql, server: _server, .. } = rig;
    drop((db, users));
    let counts = "SELECT seq_tup_read + idx_tup_read FROM pg_stat_user_tables
        JOIN pg_stat_user_indexes USING (relid) WHERE relid = 'ebbcache_log'::regclass";
    let read = async || sql.column(counts).await[0].parse::<u64>().unwrap();
    eventually(async || read().await >= 1_050).await;
    assert!(read().await < 1_500, "{}", read().await);
}
