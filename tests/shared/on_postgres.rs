//! PostgreSQL, reached directly and through PgBouncer.

use ebbcache::{ErrorKind, Store};
use futures::future::{join_all, try_join_all};
use tokio::join;
use tokio_postgres::Client;

use crate::conformance;
use crate::faults::{self, PATIENT_MS, connect};
use crate::fleet::*;
use crate::servers::pgbouncer;
use crate::servers::postgres::{self, client, url};
use crate::servers::process::Process;

fn server(settings: &[&str]) -> Process {
    postgres::server(&[settings, &["fsync=off"]].concat(), &[])
}

async fn count(admin: &Client, rows: &str) -> i64 {
    admin.query_one(&format!("SELECT count(*) FROM {rows}"), &[]).await.unwrap().get(0)
}

const LISTENERS: &str = "pg_stat_activity WHERE query = 'LISTEN ebbcache'";

/// `EBBCACHE_SQL_URL` points it at another server, such as a CockroachDB.
#[tokio::test(flavor = "multi_thread")]
async fn a_direct_connection_conforms() {
    let own = std::env::var("EBBCACHE_SQL_URL").map_err(|_| server(&[]));
    let (url, prefix) =
        (own.as_ref().map_or_else(url, String::clone), format!("test-{}", fastrand::u64(..)));
    let stores =
        (0..3).map(|_| Store::builder(&url).prefix(&prefix).timeout(ms(PATIENT_MS)).connect());
    conformance::run(Fleet::new(try_join_all(stores).await.unwrap())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn pgbouncer_conforms_by_polling() {
    let server = server(&[]);
    let pooler = pgbouncer::before(&server);
    conformance::run(connect([&url(&pooler); 3], PATIENT_MS).await).await;
}

/// A failover leaves such sessions on the old primary, which hears of no later write.
#[tokio::test(flavor = "multi_thread")]
async fn a_poolers_read_only_session_answers_no_read() {
    let server = server(&[]);
    let (pooler, admin) = (pgbouncer::before(&server), client(&server).await);
    let fleet = connect([&url(&pooler); 3], PATIENT_MS).await;
    let node = fleet.builder().local_ttl(ms(0)).build_shared(&fleet.stores[0]).await.unwrap();
    node.set(1, 1).await.unwrap();
    assert_eq!(node.get(&1).await.unwrap(), Some(1));

    admin.batch_execute("ALTER SYSTEM SET default_transaction_read_only = on").await.unwrap();
    admin.batch_execute("SELECT pg_reload_conf()").await.unwrap();
    eventually(async || fleet.stores[0].health().is_err()).await;
    assert!(node.get(&1).await.unwrap_err().to_string().contains("not a primary"));
}

#[tokio::test(flavor = "multi_thread")]
async fn listening_and_polling_nodes_conform_together_under_serializable() {
    let server = server(&["default_transaction_isolation=serializable"]);
    let (pooler, admin) = (pgbouncer::before(&server), client(&server).await);
    let fleet = connect([&url(&pooler), &url(&server), &url(&pooler)], PATIENT_MS).await;
    eventually(async || count(&admin, LISTENERS).await == 1).await;
    conformance::run(fleet).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn it_rides_out_faults() {
    let mut server = server(&[]);
    faults::ride_out(&url(&server), &mut server).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deadlock_is_retried() {
    let server = server(&["deadlock_timeout=2s"]);
    let (fleet, rival, admin) = (
        connect([&url(&server); 3], PATIENT_MS).await,
        client(&server).await,
        client(&server).await,
    );
    let a = fleet.node(0).await;
    a.set(1, 1).await.unwrap();
    // The write locks its row and then the counter, and the rival does the reverse. The rival never
    // looks for a deadlock, so the server rolls back the write.
    rival.batch_execute("SET deadlock_timeout = '1h'").await.unwrap();
    rival.batch_execute("BEGIN; UPDATE ebbcache_feeds SET latest = latest").await.unwrap();
    let (written, ()) = join!(a.set(1, 2), async {
        eventually(async || {
            count(&admin, "pg_stat_activity WHERE wait_event_type = 'Lock'").await == 1
        })
        .await;
        rival.batch_execute("UPDATE ebbcache_entries SET stamp = 5; COMMIT").await.unwrap();
    });
    assert_eq!((written.ok(), fleet.stored(1).await), (Some(()), Some(2)));
    assert!(server.log().contains("deadlock detected"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_lands_after_its_caller_gave_up_removes_the_copy_read_meanwhile() {
    let server = server(&[]);
    let (fleet, rival, admin) = (
        connect([&url(&server); 3], PATIENT_MS).await,
        client(&server).await,
        client(&server).await,
    );
    let a = fleet.node(0).await;
    a.set(1, 1).await.unwrap();
    rival.batch_execute("BEGIN; SELECT * FROM ebbcache_entries FOR UPDATE").await.unwrap();
    tokio::select! {
        _ = a.set(1, 2) => panic!("the write is stalled"),
        () = eventually(async || count(&admin, "pg_stat_activity WHERE wait_event_type = 'Lock'").await == 1) => {}
    }
    assert_eq!(
        tokio::time::timeout(ms(2_000), copy(&a, 1)).await,
        Ok(Some(1)),
        "the stuck connection is not reused"
    );
    rival.batch_execute("COMMIT").await.unwrap();
    eventually(async || a.get(&1).await.unwrap() == Some(2)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn many_nodes_create_the_schema_at_once_and_none_opens_a_newer_one() {
    let server = server(&[]);
    let (admin, url) = (client(&server).await, url(&server).replace("postgres:", "PostgreSQL:"));
    for _ in 0..3 {
        admin.batch_execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public").await.unwrap();
        try_join_all(
            (0..12).map(|_| Store::builder(&url).pool_size(1).timeout(ms(PATIENT_MS)).connect()),
        )
        .await
        .unwrap();
    }
    admin.batch_execute("INSERT INTO ebbcache_schema VALUES (2)").await.unwrap();
    let error = Store::connect(&url).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Config && error.to_string().contains("schema 2"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_role_that_may_not_create_tables_uses_the_manuals_sql_and_can_lose_its_feed() {
    let rules = "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 md5\n";
    let server = postgres::server(&["fsync=off"], &[("pg_hba.conf", rules)]);
    let (admin, own) = (client(&server).await, url(&server));
    let run = async |sql: &str| admin.batch_execute(sql).await.unwrap();
    let refused = async |url: &str, cause: &str| {
        let text = format!(
            "{:?}",
            Store::builder(url).timeout(ms(PATIENT_MS)).connect().await.unwrap_err()
        );
        assert!(text.contains(cause) && !text.contains("secret"), "{text}");
    };
    run("CREATE ROLE service LOGIN PASSWORD 'secret'; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
        .await;
    let limited = own.replace("//postgres", "//service:secret");
    refused(&limited.replace("secret", "secret2"), "password authentication failed").await;
    refused(&limited, "may not create").await;
    run(include_str!("../../docs/postgres.md")
        .split("```")
        .find_map(|block| block.strip_prefix("sql").filter(|sql| sql.contains("CREATE TABLE")))
        .unwrap())
    .await;
    run("REVOKE DELETE ON ebbcache_entries FROM service").await;
    refused(&limited, "DELETE on ebbcache_entries").await;
    run("GRANT DELETE ON ebbcache_entries TO service").await;

    let cut = async || run("REVOKE SELECT ON ebbcache_notices FROM service").await;
    let restore = async || run("GRANT SELECT ON ebbcache_notices TO service").await;
    faults::only_the_feed_is_cut(&connect([&own, &limited, &own], PATIENT_MS).await, cut, restore)
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_listener_loses_nothing_and_a_gap_in_the_log_drops_every_copy() {
    let server = server(&[]);
    let (fleet, admin) = (connect([&url(&server); 3], PATIENT_MS).await, client(&server).await);
    let (a, b) = fleet.pair().await;
    for key in 1..=2 {
        a.set(key, 1).await.unwrap();
        copy(&b, key).await;
    }
    // A listener that has just sent a notification shows that statement for a moment.
    eventually(async || count(&admin, LISTENERS).await == 3).await;
    let ended =
        admin.query(&format!("SELECT pg_terminate_backend(pid) FROM {LISTENERS}"), &[]).await;
    assert_eq!(ended.unwrap().len(), 3);
    a.set(1, 2).await.unwrap();
    eventually(async || b.get(&1).await.unwrap() == Some(2)).await;
    assert!(b.local().contains(&2));
    admin.batch_execute("UPDATE ebbcache_feeds SET latest = latest + 1").await.unwrap();
    eventually(async || b.local().is_empty()).await;
    faults::trusts_its_feed(&b).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn foreign_bytes_are_repaired_and_a_full_database_refuses_sets() {
    let server = server(&[]);
    let (fleet, admin) = (connect([&url(&server); 3], PATIENT_MS).await, client(&server).await);
    let foreign = "INSERT INTO ebbcache_entries (space, key, value, expired_at) VALUES ('ebbcache:rows', '1', 'garbage', '3000-01-01')";
    admin.batch_execute(foreign).await.unwrap();
    let node = fleet.loading(0, &Source::new(true)).await;
    assert_eq!(
        (fleet.stored(1).await, node.get(&1).await.unwrap(), fleet.stored(1).await),
        (None, Some(1), Some(1))
    );
    assert_eq!(count(&admin, "ebbcache_notices").await, 0, "a fill tells nobody");

    let full = "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE disk_full; END $$;
        CREATE TRIGGER no_room BEFORE INSERT ON ebbcache_entries EXECUTE PROCEDURE no_room()";
    admin.batch_execute(full).await.unwrap();
    assert!(node.set(1, 2).await.unwrap_err().to_string().contains("disk_full"));
    assert_eq!((node.local().contains(&1), node.get(&2).await.unwrap()), (false, Some(1)));
    let stored = async || count(&admin, "ebbcache_entries WHERE value IS NOT NULL").await;
    eventually(async || stored().await == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_meet_their_deadlines_although_the_servers_clock_jumps() {
    // These functions stand in for the server's own, since they come first on the search path.
    let server = server(&["search_path=public,pg_catalog"]);
    let admin = client(&server).await;
    let clocks = "CREATE TABLE skew AS SELECT INTERVAL '-1 year' AS amount;
        CREATE FUNCTION now() RETURNS TIMESTAMPTZ STABLE LANGUAGE sql
            AS 'SELECT pg_catalog.now() + amount FROM skew';
        CREATE FUNCTION clock_timestamp() RETURNS TIMESTAMPTZ LANGUAGE sql
            AS 'SELECT pg_catalog.clock_timestamp() + amount FROM skew'";
    admin.batch_execute(clocks).await.unwrap();
    let fleet = connect([&url(&server); 3], PATIENT_MS).await;
    let node = fleet.node(0).await;
    for (value, step) in (0..).zip(["1 year", "1 year", "-1 year", "1 year", "1 year"]) {
        admin.batch_execute(&format!("UPDATE skew SET amount = amount + '{step}'")).await.unwrap();
        node.set(1, value).await.unwrap();
        assert_eq!(fleet.stored(1).await, Some(value));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn sweepers_remove_what_has_expired_and_spare_a_row_that_is_being_refreshed() {
    let server = server(&[]);
    drop(Store::builder(&url(&server)).timeout(ms(PATIENT_MS)).connect().await.unwrap());
    let (admin, rival) = (client(&server).await, client(&server).await);
    let expired = "INSERT INTO ebbcache_entries (space, key, expired_at) SELECT 's', n::TEXT::BYTEA, now() + '1 s' FROM generate_series(1, 9000) AS n;
        INSERT INTO ebbcache_notices VALUES ('old', 1, '', now())";
    admin.batch_execute(expired).await.unwrap();
    rival
        .batch_execute(
            "BEGIN; UPDATE ebbcache_entries SET expired_at = '3000-01-01' WHERE key = '7'",
        )
        .await
        .unwrap();
    let _sweepers = connect([&url(&server); 3], PATIENT_MS).await;
    eventually(async || {
        count(&admin, "ebbcache_entries").await == 1 && count(&admin, "ebbcache_notices").await == 0
    })
    .await;
    rival.batch_execute("COMMIT").await.unwrap();
    assert_eq!(count(&admin, "ebbcache_entries WHERE key = '7'").await, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_locked_table_fails_writes_and_leaves_no_sessions_behind() {
    let server = server(&[]);
    let (rival, admin) = (client(&server).await, client(&server).await);
    let a = connect([&url(&server); 3], 300).await.node(0).await;
    rival.batch_execute("BEGIN; LOCK ebbcache_entries").await.unwrap();
    for _ in 0..8 {
        assert!(join_all((0..8).map(|key| a.set(key, 1))).await.iter().all(Result::is_err));
        tokio::time::sleep(ms(200)).await;
    }
    assert!(count(&admin, "pg_stat_activity WHERE wait_event_type = 'Lock'").await <= 8);
    rival.batch_execute("COMMIT").await.unwrap();
    eventually(async || a.set(1, 1).await.is_ok()).await;
}
