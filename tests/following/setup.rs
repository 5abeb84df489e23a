//! Making the trigger, and removing it.

use ebbcache::{Database, ErrorKind, Outdated};
use futures::future::join_all;

use crate::rig::*;
use crate::servers::{pgbouncer, postgres};

/// Everything that the user did not get with the server.
const OBJECTS: &str = "SELECT name FROM (SELECT oid, relname FROM pg_class
    UNION ALL SELECT oid, proname FROM pg_proc UNION ALL SELECT oid, tgname FROM pg_trigger
    UNION ALL SELECT oid, nspname FROM pg_namespace) AS objects (oid, name)
    WHERE oid >= 16384 ORDER BY name";

#[tokio::test(flavor = "multi_thread")]
async fn many_nodes_set_up_at_once_and_a_later_one_disturbs_none() {
    let rig = Rig::with_settings(USERS, &["default_transaction_isolation=serializable"]).await;
    let pooler = pgbouncer::before(&rig.server);
    let urls = [rig.url.clone(), postgres::url(&pooler)];
    let node = async |number: usize| {
        let db = Database::builder(&urls[number % 2]).schema("new").connect().await.unwrap();
        (users_on(&db).await, db)
    };
    let nodes = join_all((0..16).map(node)).await;
    assert_eq!(rig.sql.count("pg_trigger").await, 1);
    for (users, db) in &nodes {
        assert_eq!(left_on(db, &rig.sql, users, &rename(1)).await, [2, 3]);
    }

    let (users, db) = &nodes[0];
    let again = db.setup_sql("users", &["id", "id"]).await.unwrap();
    assert_eq!(left_on(db, &rig.sql, users, &again).await, ALL);
    node(0).await;
    db.catch_up().await.unwrap();
    assert_eq!(held(users), ALL);
}

#[tokio::test(flavor = "multi_thread")]
async fn setting_up_gives_way_to_the_users_queries() {
    let rig = Rig::new(USERS).await;
    let slow = rig.session().await;
    slow.run(&format!("BEGIN; {}", rename(1))).await;
    rig.sql.run("SET lock_timeout = '1s'").await;
    let keep_writing = async {
        loop {
            rig.sql.run(&rename(2)).await;
            tokio::time::sleep(ms(5)).await;
        }
    };
    let error = tokio::select! {
        rows = rig.db.rows("users", &["id"]) => rows.unwrap_err(),
        () = keep_writing => unreachable!(),
    };
    assert!(error.kind() == ErrorKind::Store && error.to_string().contains("locked"), "{error}");
    assert_eq!(
        rig.sql.column(OBJECTS).await.iter().filter(|it| it.contains("ebbcache")).count(),
        0
    );

    let commit_soon = async {
        let pausing = "pg_stat_activity WHERE wait_event = 'PgSleep'";
        eventually(async || rig.sql.count(pausing).await == 1).await;
        slow.run("COMMIT").await;
    };
    tokio::join!(rig.users(), commit_soon);

    // With the trigger there, no lock is needed.
    slow.run("BEGIN; LOCK users").await;
    users_on(&Database::connect(&rig.url).await.unwrap()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_role_without_the_right_is_given_the_sql_that_lets_it_follow() {
    let rig = Rig::new(&format!("{USERS}; CREATE ROLE app LOGIN")).await;
    let db = Database::builder(&rig.url_of("app")).schema("cache").connect().await.unwrap();
    let error = db.rows("users", &["id"]).await.unwrap_err();
    let script = db.setup_sql("users", &["id"]).await.unwrap();
    assert!(error.kind() == ErrorKind::Config && error.to_string().ends_with(&script), "{error}");
    db.health().unwrap();

    let migration = format!("BEGIN; {script} SHOW lock_timeout; SHOW search_path; COMMIT");
    assert_eq!(rig.sql.column(&migration).await, ["0", "\"$user\", public"]);
    let users = users_on(&db).await;
    assert_eq!(left_on(&db, &rig.sql, &users, &rename(1)).await, [2, 3]);
    // It may renew and trim too.
    eventually(async || {
        rig.sql
            .run("UPDATE cache.ebbcache_log_state SET renewed_at = now() - '21 s'::interval")
            .await;
        db.catch_up().await.is_ok() && rig.sql.count("cache.ebbcache_log").await == 0
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn what_is_made_is_closed_to_other_roles_and_one_script_removes_it() {
    let open = ["TABLES", "SEQUENCES", "FUNCTIONS", "SCHEMAS"]
        .map(|kind| format!("ALTER DEFAULT PRIVILEGES GRANT ALL ON {kind} TO anyone, PUBLIC"));
    let rig = Rig::new(&format!("{USERS}; CREATE ROLE anyone; {}", open.join(";"))).await;
    let before = rig.sql.column(OBJECTS).await;
    let db = Database::builder(&rig.url).schema("cache").connect().await.unwrap();
    assert_eq!(rig.sql.column(OBJECTS).await, before, "connecting makes nothing");
    let (users, _more) = (users_on(&db).await, db.rows("users", &["team"]).await.unwrap());

    let ours = "'cache'::regnamespace";
    let rights = format!(
        "SELECT has_table_privilege('anyone', oid, 'SELECT, INSERT, UPDATE, DELETE, TRIGGER')
         FROM pg_class WHERE relnamespace = {ours} AND relkind <> 'i' UNION ALL
         SELECT has_function_privilege('anyone', oid, 'EXECUTE') FROM pg_proc
         WHERE pronamespace = {ours} UNION ALL
         SELECT has_schema_privilege('anyone', 'cache', 'USAGE, CREATE')"
    );
    assert_eq!(rig.sql.column(&rights).await, ["f"; 7]);

    for _ in 0..2 {
        rig.sql.run(&db.removal_sql()).await;
    }
    assert_eq!(db.catch_up().await.unwrap_err().kind(), ErrorKind::Config);
    assert_unproved(&users).await;
    assert_eq!(rig.sql.column(OBJECTS).await, before);
}

#[tokio::test(flavor = "multi_thread")]
async fn owners_keep_adding_partitions_and_cannot_make_a_trigger_that_could_not_log() {
    let rig = Rig::new(&format!(
        "CREATE ROLE app LOGIN; GRANT ALL ON SCHEMA public TO app;
         SET ROLE app; {PARTITIONED}; CREATE TABLE teams (id int); RESET ROLE"
    ))
    .await;
    let (users, app) = (rig.users().await, Sql::open(&rig.url_of("app")).await);
    let add = "CREATE TABLE rest PARTITION OF users DEFAULT";
    assert_eq!(rig.left_by(&app, &users, add).await, NONE);

    let db = Database::connect(&rig.url_of("app")).await.unwrap();
    assert_eq!(db.rows("teams", &["id"]).await.unwrap_err().kind(), ErrorKind::Config);
    assert_eq!(rig.sql.count("pg_trigger WHERE tgrelid = 'teams'::regclass").await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn names_stay_text() {
    let odd = r#"a"b'c\d $ebbcache$ %s; --"#;
    let quoted = format!("\"{}\"", odd.replace('"', "\"\""));
    let table = format!("{quoted}.{quoted}");
    let tables = format!("CREATE SCHEMA {quoted}; CREATE TABLE {table} ({quoted} int, old int)");
    let rig = Rig::with_settings(&tables, &["standard_conforming_strings=off"]).await;
    let db = Database::builder(&rig.url).schema(odd).connect().await.unwrap();
    let rows = db.rows(&table, &[odd, "old"]).await.unwrap();
    let users = Users::builder().follow(&rows, move |row| Ok(Outdated::Key(row.parse(odd)?)));
    let (users, insert) = (users.build(), format!("INSERT INTO {table} VALUES (2)"));
    assert_eq!(left_on(&db, &rig.sql, &users, &insert).await, [1, 3]);
    rig.sql.run(&db.removal_sql()).await;
    assert_eq!(rig.sql.count(&table).await, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_name_is_found_as_the_users_own_queries_find_it() {
    let rig =
        Rig::new(&format!("{USERS}; CREATE SCHEMA shop; CREATE TABLE shop.users (id int)")).await;
    for (options, name, found) in [
        ("", " Users ", "public"),
        ("", "SHOP . \"users\"", "shop"),
        ("?schema=shop", "users", "shop"),
    ] {
        let db = Database::connect(&format!("{}{options}", rig.url)).await.unwrap();
        let rows = format!("{:?}", db.rows(name, &["id"]).await.unwrap());
        assert!(rows.contains(found), "{rows}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_cannot_be_followed_is_refused_with_its_cause() {
    let rig = Rig::new(&format!(
        "{USERS}; CREATE VIEW names AS SELECT id FROM users;
         CREATE FOREIGN DATA WRAPPER far; CREATE SERVER far FOREIGN DATA WRAPPER far;
         CREATE TABLE spread (id int) PARTITION BY LIST (id);
         CREATE FOREIGN TABLE abroad PARTITION OF spread DEFAULT SERVER far"
    ))
    .await;
    let before = rig.sql.column(OBJECTS).await;
    for (table, columns, cause) in [
        ("nobody", &["id"][..], "`nobody`"),
        ("", &["id"], "cannot follow ``"),
        ("users; DROP TABLE users", &["id"], "cannot follow `users; DROP"),
        ("a.b.c.d", &["id"], "cannot follow `a.b"),
        ("users\0", &["id"], "NUL"),
        ("users", &["id\0"], "NUL"),
        ("users", &["ID"], "no stored column `ID`"),
        ("users", &["ctid"], "no stored column `ctid`"),
        ("users", &["id"; 101], "up to 100 columns"),
        ("names", &["id"], "public.names is no table"),
        ("spread", &["id"], "public.abroad is no table"),
    ] {
        let error = rig.db.rows(table, columns).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains(cause), "{error}");
    }
    assert_eq!(rig.sql.column(OBJECTS).await, before);

    // This server stands in for CockroachDB, which is known by its answer to `version()`.
    rig.sql
        .run(
            "CREATE FUNCTION version() RETURNS text LANGUAGE sql AS $$ SELECT 'CockroachDB CCL' $$;
             ALTER DATABASE postgres SET search_path = public, pg_catalog",
        )
        .await;
    let error = Database::connect(&rig.url).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Config && error.to_string().contains("CockroachDB"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_owner_who_is_no_superuser_follows_partitions_in_replication_too() {
    let owned =
        format!("GRANT ALL ON SCHEMA public TO app; SET ROLE app; {PARTITIONED}; RESET ROLE");
    let rig = Rig::new(&format!("CREATE ROLE app LOGIN; {owned}")).await;
    let db = Database::connect(&rig.url_of("app")).await.unwrap();
    let users = users_on(&db).await;
    for role in ["origin", "replica"] {
        let write = format!("SET session_replication_role = {role}; {}", rename(1));
        assert_eq!(left_on(&db, &rig.sql, &users, &write).await, [2, 3]);
    }
    assert_eq!(rig.sql.count("ebbcache_log").await, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_cannot_set_up_neither_locks_the_table_nor_waits_on_the_server() {
    let rig = Rig::new(&format!("{USERS}; CREATE ROLE app LOGIN; GRANT ALL ON users TO app")).await;
    // As a vacuum does. A node that asked for that lock would wait, and cancel an autovacuum.
    rig.sql.run("BEGIN; LOCK users IN SHARE UPDATE EXCLUSIVE MODE").await;
    let guest = Database::connect(&rig.url_of("app")).await.unwrap();
    assert_eq!(guest.rows("users", &["id"]).await.unwrap_err().kind(), ErrorKind::Config);

    let node = async |_| users_on(&Database::connect(&rig.url).await.unwrap()).await;
    let watch = async {
        eventually(async || rig.sql.count("pg_locks WHERE NOT granted").await > 0).await;
        tokio::time::sleep(ms(500)).await;
        assert_eq!(rig.sql.count("pg_locks WHERE NOT granted").await, 1);
        rig.sql.run("COMMIT").await;
    };
    tokio::join!(join_all((0..8).map(node)), watch);
}
