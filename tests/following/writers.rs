//! The trigger is a guest in the user's transactions.

use ebbcache::Database;

use crate::rig::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_writer_needs_no_right_and_its_search_path_is_not_used() {
    let rig = Rig::new(&format!(
        "{USERS}; CREATE ROLE writer LOGIN; GRANT ALL ON users TO writer;
         CREATE SCHEMA traps AUTHORIZATION writer"
    ))
    .await;
    let db = Database::builder(&rig.url).schema("closed").connect().await.unwrap();
    let (users, writer) = (users_on(&db).await, Sql::open(&rig.url_of("writer")).await);
    let trap = "LANGUAGE plpgsql AS $$ BEGIN RAISE 'trapped'; END $$";
    writer
        .run(&format!(
            "CREATE FUNCTION traps.pg_current_xact_id() RETURNS xid8 {trap};
             CREATE FUNCTION traps.concat(int) RETURNS text {trap};
             CREATE TEMP TABLE text (); CREATE TEMP TABLE ebbcache_log ();
             SET search_path = traps, pg_catalog, public"
        ))
        .await;
    assert_eq!(left_on(&db, &writer, &users, "DELETE FROM users WHERE id = 1").await, [2, 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_users_cast_does_not_run_as_the_logs_owner() {
    let rig = Rig::new(
        "CREATE TYPE number AS ENUM ('1'); CREATE TABLE users (id number);
         CREATE FUNCTION wrong(number) RETURNS text LANGUAGE sql AS $$ SELECT '2' $$;
         CREATE CAST (number AS text) WITH FUNCTION wrong",
    )
    .await;
    let users = rig.users().await;
    assert_eq!(rig.left_after(&users, "INSERT INTO users VALUES ('1')").await, [2, 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_go_on_after_any_change_to_a_named_column_or_to_the_log() {
    let rig = Rig::new(USERS).await;
    let users = rig.users().await;
    // This session now has plans for an `int`.
    let writes = "DELETE FROM users WHERE name = 'c'; INSERT INTO users SELECT 3, 'c'";
    assert_eq!(rig.left_after(&users, writes).await, [1, 2]);
    assert_eq!(rig.left_after(&users, "ALTER TABLE users ALTER id TYPE int8").await, NONE);
    assert_eq!(rig.left_after(&users, writes).await, [1, 2]);

    for change in [
        "ALTER TABLE users RENAME id TO number",
        "ALTER TABLE users RENAME number TO id; ALTER TABLE users DROP id",
        "ALTER TABLE ebbcache_log RENAME TO something",
        "ALTER SCHEMA public RENAME TO elsewhere; SET search_path = elsewhere",
    ] {
        rig.sql.run(change).await;
        assert_eq!(rig.sql.column("UPDATE users SET name = name RETURNING name").await.len(), 3);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn writers_at_any_isolation_level_neither_wait_nor_conflict() {
    let tables = format!("{USERS}; CREATE TABLE other (n int); INSERT INTO other VALUES (0)");
    let rig = Rig::with_settings(&tables, &["default_transaction_isolation=serializable"]).await;
    let users = rig.users().await;
    rig.sql.run("SET default_transaction_isolation = 'read committed'").await;
    let (first, second) = (rig.session().await, rig.session().await);
    for (round, level) in ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"].iter().enumerate() {
        let begin = format!("BEGIN ISOLATION LEVEL {level}; SET LOCAL lock_timeout = 1");
        let insert = |id| format!("INSERT INTO users VALUES ({})", 10 * (round + 1) + id);
        // `first` reads what then changes. A serializable poll would make its write conflict.
        first.run(&format!("{begin}; SELECT * FROM other")).await;
        rig.left_by(&second, &users, "UPDATE other SET n = n + 1").await;
        rig.left_after(&users, &rename(1)).await;
        first.run(&insert(1)).await;
        second.run(&format!("{begin}; {}; COMMIT", insert(2))).await;
        rig.sql.run("UPDATE ebbcache_log_state SET renewed_at = now() - interval '30 s'").await;
        rig.left_after(&users, &rename(2)).await;
        first.run(&format!("{}; COMMIT", insert(3))).await;
    }
    assert_eq!(rig.sql.count("users").await, 12);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_trigger_reads_no_large_value_and_uses_up_no_transaction_number() {
    let rig = Rig::new(&format!(
        "{USERS}; ALTER TABLE users ALTER team SET STORAGE EXTERNAL;
         UPDATE users SET team = repeat('x', 1000000)"
    ))
    .await;
    let (users, sql) = (rig.users().await, rig.session().await);
    let toast_reads = "SELECT pg_stat_get_xact_blocks_fetched(reltoastrelid)
        FROM pg_class WHERE relname = 'users'";
    assert_eq!(sql.column(&format!("{}; {toast_reads}", rename(1))).await, ["0"]);

    let insert = "INSERT INTO users SELECT generate_series(10, 200)";
    assert_eq!(rig.left_after(&users, insert).await, ALL);
    assert_eq!(rig.sql.count("ebbcache_log WHERE xmin::text <> xid::text").await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_publication_of_all_tables_does_not_take_up_the_log() {
    let rig = Rig::new(&format!("{USERS}; CREATE PUBLICATION everything FOR ALL TABLES")).await;
    let users = rig.users().await;
    assert_eq!(rig.left_after(&users, &rename(1)).await, [2, 3]);
    assert_eq!(rig.sql.column("SELECT tablename FROM pg_publication_tables").await, ["users"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_meets_a_migration_which_drops_the_log_succeeds() {
    let rig = Rig::new(USERS).await;
    let (_users, writer) = (rig.users().await, rig.session().await);
    let session = writer.column(&format!("{}; SELECT pg_backend_pid()", rename(1))).await.remove(0);
    rig.sql.run("BEGIN; DROP TABLE ebbcache_log").await;
    let commit = async {
        let waits = format!("pg_locks WHERE NOT granted AND pid = {session}");
        eventually(async || rig.sql.count(&waits).await == 1).await;
        rig.sql.run("COMMIT").await;
    };
    let (written, ()) = tokio::join!(writer.0.execute("DELETE FROM users", &[]), commit);
    assert_eq!(written.unwrap(), 3);
}
