//! Lost connections, restarts and failovers.

use std::time::Instant;

use ebbcache::{Credentials, Database, ErrorKind};
use tokio::time::sleep;

use crate::rig::*;
use crate::servers::pair::Pair;
use crate::servers::proxy::Proxy;
use crate::servers::site::Kind;
use crate::servers::{pgbouncer, postgres};

async fn through(proxy: &Proxy) -> (Database, Users) {
    let db = Database::connect(&Kind::Postgres.url(proxy.port)).await.unwrap();
    let users = users_on(&db).await;
    (db, users)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cut_connection_costs_no_entry_and_loses_no_change() {
    let rig = Rig::new(USERS).await;
    let proxy = Proxy::new(rig.server.port, ms(20));
    let (db, users) = through(&proxy).await;
    proxy.hold_from("is_unreadable");
    rig.sql.run(&rename(1)).await;
    eventually(async || proxy.is_holding()).await;
    proxy.hang_up_on_held();
    db.catch_up().await.unwrap();
    assert_eq!(held(&users), [2, 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_silent_server_ends_the_proof_within_three_seconds() {
    let rig = Rig::new(USERS).await;
    let proxy = Proxy::new(rig.server.port, ms(0));
    let (db, users) = through(&proxy).await;
    proxy.set_stalled(true);
    let stalled = Instant::now();
    rig.sql.run(&rename(1)).await;
    sleep(ms(3_000).saturating_sub(stalled.elapsed())).await;
    assert_eq!((held(&users), db.health().unwrap_err().kind()), (vec![], ErrorKind::Store));
    assert_eq!(db.catch_up().await.unwrap_err().kind(), ErrorKind::Store);
    assert_unproved(&users).await;

    proxy.set_stalled(false);
    eventually(async || db.health().is_ok()).await;
    assert_eq!(left_on(&db, &rig.sql, &users, &rename(2)).await, [1, 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_node_keeps_its_entries() {
    let rig = Rig::new(USERS).await;
    let db = Database::builder(&rig.url).poll_interval(ms(60_000)).connect().await.unwrap();
    let (slow, users) = (users_on(&db).await, rig.users().await);
    sleep(ms(5_000)).await;
    assert_eq!([held(&slow), held(&users)], [ALL; 2]);
    rig.db.health().and(db.health()).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crash_drops_everything_also_behind_a_pooler() {
    let mut rig = Rig::new(USERS).await;
    let pooler = pgbouncer::before(&rig.server);
    let db = Database::connect(&postgres::url(&pooler)).await.unwrap();
    let users = users_on(&db).await;
    rig.server.restart();
    postgres::wait_until_ready(&rig.server);
    eventually(async || db.catch_up().await.is_ok()).await;
    assert_eq!(held(&users), NONE);
    assert_eq!(left_on(&db, &rig.session().await, &users, &rename(2)).await, [1, 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_is_refused_and_an_old_primary_is_left_for_the_new_one() {
    let mut pair = Pair::new(Kind::Postgres);
    Sql::open(&postgres::url(&pair.primary)).await.run(USERS).await;
    let error = Database::connect(&postgres::url(&pair.standby)).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Config && error.to_string().contains("primary"), "{error}");

    let proxy = Proxy::new(pair.primary.port, ms(0));
    let (db, users) = through(&proxy).await;
    pair.switch_over();
    eventually(async || db.health().is_err_and(|it| it.to_string().contains("read-only"))).await;
    assert_unproved(&users).await;

    proxy.point_at(pair.primary.port);
    eventually(async || db.health().is_ok()).await;
    let sql = Sql::open(&postgres::url(&pair.primary)).await;
    assert_eq!(left_on(&db, &sql, &users, &rename(2)).await, [1, 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn another_server_with_the_same_transaction_numbers_drops_everything() {
    let rigs = [Rig::new(USERS).await, Rig::new(USERS).await];
    let _others = [rigs[0].users().await, rigs[1].users().await];
    let proxy = Proxy::new(rigs[0].server.port, ms(0));
    let (db, users) = through(&proxy).await;
    proxy.point_at(rigs[1].server.port);
    proxy.cut();
    db.catch_up().await.unwrap();
    assert_eq!(held(&users), NONE);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_is_full_costs_a_connected_node_nothing() {
    let rig = Rig::new(&format!(
        "{USERS}; CREATE ROLE app LOGIN; ALTER TABLE users OWNER TO app;
        GRANT ALL ON SCHEMA public TO app"
    ))
    .await;
    let login = || async { Ok(Credentials::new("app", "")) };
    let db = Database::builder(&rig.url.replace("postgres:", " PostgreSQL:")).credentials(login);
    let db = db.connect().await.unwrap();
    let users = users_on(&db).await;
    rig.sql.run("ALTER ROLE app CONNECTION LIMIT 1").await;
    let due = "UPDATE ebbcache_log_state SET renewed_at = now() - interval '30 s'";
    assert_eq!(left_on(&db, &rig.sql, &users, &format!("{due}; {}", rename(1))).await, [2, 3]);
    let error = db.rows("users", &["name"]).await.unwrap_err();
    assert!(error.to_string().contains("too many connections"), "{error}");
    // Its log is still trimmed.
    rig.sql.run(due).await;
    eventually(async || rig.sql.count("ebbcache_log").await == 0).await;
    assert_eq!((db.health().is_ok(), held(&users)), (true, vec![2, 3]));
}

#[test]
fn a_database_whose_runtime_is_gone_says_so_and_its_tables_stop_serving() {
    let runtime = || tokio::runtime::Runtime::new().unwrap();
    let first = runtime();
    let rig = first.block_on(Rig::new(USERS));
    let users = first.block_on(rig.users());
    drop(first);
    assert_eq!(runtime().block_on(rig.db.catch_up()).unwrap_err().kind(), ErrorKind::NoRuntime);
    std::thread::sleep(ms(3_000));
    assert!(held(&users).is_empty() && rig.db.health().is_err());
}
