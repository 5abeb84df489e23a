//! What a store on PostgreSQL leaves for the other users of its database.

use ebbcache::Store;
use futures::future::join_all;
use tokio::time::sleep;
use tokio_postgres::{Client, SimpleQueryMessage};

use crate::faults::{PATIENT_MS, connect};
use crate::fleet::*;
use crate::servers::pgbouncer;
use crate::servers::postgres::{self, client, url};

/// It prepares nothing, and so works behind a pooler.
async fn ask(client: &Client, query: &str) -> String {
    let messages = client.simple_query(query).await.unwrap();
    let mut rows = messages.iter().filter_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.get(0),
        _ => None,
    });
    rows.next().unwrap_or_default().into()
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_of_ours_stays_on_a_pooled_session() {
    const LEFT: &str = "SELECT concat_ws(' ',
        (SELECT string_agg(name, ' ') FROM pg_settings
         WHERE source = 'session' AND name NOT IN ('application_name', 'client_encoding')),
        (SELECT string_agg(statement, ' ') FROM pg_prepared_statements),
        (SELECT string_agg(channel, ' ') FROM pg_listening_channels() AS channel))";
    let server = postgres::server(&[], &[]);
    let (pooler, admin) = (pgbouncer::before(&server), client(&server).await);
    for _ in 0..10 {
        // Its first writes race its listener.
        let store = Store::builder(&url(&pooler)).timeout(ms(PATIENT_MS)).connect_lazy().unwrap();
        let node = Fleet::new(vec![store.clone()]).tagged(0).await;
        for key in 0..10 {
            node.set(key, 1).await.unwrap();
        }
        // Open transactions each hold a session, and so cover the whole pool.
        let others = "SELECT count(*) - 1 FROM pg_stat_activity WHERE datname = 'postgres'";
        let sessions: usize = ask(&admin, others).await.parse().unwrap();
        store.close().await.unwrap();
        let application = join_all((0..sessions).map(|_| client(&pooler))).await;
        for client in &application {
            assert_eq!(ask(client, &format!("BEGIN; {LEFT}")).await, "");
        }
        join_all(application.iter().map(|client| ask(client, "COMMIT"))).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn other_roles_get_no_rights_to_our_tables() {
    const OPEN: &str =
        "SELECT count(*) FROM pg_class WHERE relname LIKE 'ebbcache%' AND relkind = 'r'
        AND has_table_privilege('anon', oid, 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE')";
    let server = postgres::server(&[], &[]);
    let admin = client(&server).await;
    let roles = "CREATE ROLE anon; CREATE ROLE \"Other Service\";
        ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO anon, \"Other Service\", PUBLIC";
    admin.batch_execute(roles).await.unwrap();
    let fleet = connect([&url(&server); 3], PATIENT_MS).await;
    assert_eq!(ask(&admin, OPEN).await, "0");

    // A grant that someone has made by hand stays.
    admin.batch_execute("GRANT SELECT ON ebbcache_schema TO anon").await.unwrap();
    fleet.tagged(0).await.set(1, 1).await.unwrap();
    let elsewhere = Store::builder(&url(&server)).schema("cache").timeout(ms(PATIENT_MS));
    Fleet::new(vec![elsewhere.connect().await.unwrap()]).tagged(0).await.set(1, 1).await.unwrap();
    assert_eq!(ask(&admin, OPEN).await, "1");

    admin.batch_execute("GRANT ALL ON ALL TABLES IN SCHEMA public TO anon").await.unwrap();
    let page = include_str!("../../docs/postgres.md");
    let closing = page.split("```sql").find(|block| block.contains("REVOKE")).unwrap();
    admin.batch_execute(closing.split("```").next().unwrap()).await.unwrap();
    assert_eq!(ask(&admin, OPEN).await, "0");
    assert_eq!(fleet.tagged(1).await.get(&1).await.unwrap(), Some(1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stricter_default_isolation_rolls_back_no_write() {
    let server = postgres::server(&["default_transaction_isolation=repeatable read"], &[]);
    let (pooler, admin) = (pgbouncer::before(&server), client(&server).await);
    let fleet = connect([&url(&server), &url(&pooler), &url(&server)], PATIENT_MS).await;
    let nodes = [fleet.node(0).await, fleet.node(1).await, fleet.tagged(2).await];
    nodes[2].set(0, 0).await.unwrap();

    // The log is the one place that shows a rollback at once.
    let before = server.log().len();
    let write = async |node: &Node| {
        for key in 0..100 {
            node.set(key, 1).await.unwrap();
        }
    };
    join_all(nodes.iter().chain(&nodes).map(write)).await;
    assert_eq!(server.log()[before..].matches("could not serialize").count(), 0);
    assert_eq!(ask(&admin, "SHOW transaction_isolation").await, "repeatable read");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_session_of_another_program_that_blocks_us_is_left_alone() {
    let server = postgres::server(&[], &[]);
    let (node, rival) =
        (connect([&url(&server); 3], 1_000).await.node(0).await, client(&server).await);
    node.set(1, 1).await.unwrap();
    rival.batch_execute("BEGIN; UPDATE ebbcache_feeds SET latest = latest").await.unwrap();
    for _ in 0..3 {
        node.set(1, 2).await.unwrap_err();
    }
    rival.batch_execute("COMMIT").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_poll_for_reports_does_not_search_the_past() {
    let server = postgres::server(&[], &[]);
    let (fleet, admin) = (connect([&url(&server); 3], 1_000).await, client(&server).await);
    let builder = || fleet.builder::<u32, u64>().report_expirations(HOUR);
    let node = builder().build_shared(&fleet.stores[0]).await.unwrap();
    let mut listener = node.expirations().unwrap();
    node.set(0, 1).await.unwrap();
    assert!(tokio::time::timeout(ms(1_000), listener.recv()).await.is_err());

    // No node would write a report that is due so long ago.
    let backdated = r"INSERT INTO ebbcache_expiries VALUES ('ebbcache:rows', '1', 1, NULL,
        '\xeb0101', now() - INTERVAL '1 minute', now() + INTERVAL '1 hour')";
    admin.batch_execute(backdated).await.unwrap();
    node.set_with(2, 1, ms(1)).await.unwrap();
    assert_eq!(listener.recv().await, Some((2, 1)));
    sleep(ms(100)).await;
    let newcomer = builder().build_shared(&fleet.stores[1]).await.unwrap();
    assert_eq!(newcomer.expirations().unwrap().recv().await, Some((1, 1)));
}
