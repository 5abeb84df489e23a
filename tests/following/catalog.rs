//! Changes that fire no trigger.

use ebbcache::ErrorKind;

use crate::rig::*;

#[tokio::test(flavor = "multi_thread")]
async fn what_logs_nothing_drops_everything() {
    let rig = Rig::new(USERS).await;
    let users = rig.users().await;
    let trigger = rig.trigger().await;
    let unseen = format!(
        "ALTER TABLE users DISABLE TRIGGER {trigger}; {};
         ALTER TABLE users ENABLE ALWAYS TRIGGER {trigger}",
        rename(1)
    );
    for statements in [
        &unseen,
        "ALTER TABLE users ALTER name TYPE text USING upper(name)",
        "ALTER TABLE users RENAME team TO club",
        "ALTER TABLE users DROP club",
        "ALTER TABLE users ADD age int DEFAULT 5",
        &format!("{}; TRUNCATE ebbcache_log", rename(1)),
        "TRUNCATE users",
    ] {
        assert_eq!(rig.left_after(&users, statements).await, NONE, "{statements}");
        assert_eq!(rig.left_after(&users, "SELECT pg_current_xact_id()").await, ALL);
    }
    // Nobody has to ask.
    rig.sql.run("TRUNCATE users").await;
    eventually(async || held(&users).is_empty()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn partitions_are_followed_and_one_that_comes_or_goes_drops_everything() {
    let rig = Rig::new(PARTITIONED).await;
    let users = rig.users().await;
    for (statements, left) in [
        (&*rename(1), &[2, 3][..]),
        ("UPDATE high SET name = 'straight'", &[1, 2]),
        ("DELETE FROM high; UPDATE users SET id = 3 WHERE id = 2", &[1]),
        ("TRUNCATE low", &[]),
        ("ALTER TABLE users DETACH PARTITION high", &[]),
        ("UPDATE high SET name = 'no longer a user'", &ALL),
        ("ALTER TABLE users ATTACH PARTITION high FOR VALUES FROM (3) TO (10)", &[]),
        ("DROP TABLE low", &[]),
        (
            "CREATE TABLE low PARTITION OF users FOR VALUES FROM (0) TO (3) PARTITION BY LIST (id);
             CREATE TABLE one PARTITION OF low FOR VALUES IN (1)",
            &[],
        ),
        ("SET session_replication_role = replica; INSERT INTO one VALUES (1)", &[2, 3]),
        ("TRUNCATE one", &[]),
    ] {
        assert_eq!(rig.left_after(&users, statements).await, left, "{statements}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_inherits_is_followed_too() {
    let rig = Rig::new(&format!("{USERS}; CREATE TABLE guests () INHERITS (users)")).await;
    let users = rig.users().await;
    assert_eq!(rig.left_after(&users, "INSERT INTO guests VALUES (2)").await, [1, 3]);

    rig.sql.run("CREATE TABLE robots () INHERITS (users)").await;
    let error = rig.db.catch_up().await.unwrap_err().to_string();
    assert!(error.contains("on public.robots is gone"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_trigger_that_cannot_log_ends_the_proof_until_rows_restores_it() {
    let rig = Rig::new(&format!("{USERS}; CREATE TABLE bystanders (id int)")).await;
    let users = rig.users().await;
    let trigger = rig.trigger().await;
    let bystanders = by_id(&rig.db.rows("bystanders", &["id"]).await.unwrap());
    let swap = "CREATE TABLE new AS TABLE users; ALTER TABLE users RENAME TO old;
        ALTER TABLE new RENAME TO users";
    for (statements, cause, spares_others) in [
        (&*format!("DROP TRIGGER {trigger} ON users"), "on public.users is gone", true),
        ("ALTER TABLE users DISABLE TRIGGER ALL", "is disabled", true),
        (swap, "on public.users is gone", true),
        ("DROP TABLE ebbcache_log", "cannot read the log", false),
        ("DROP SEQUENCE ebbcache_log_until", "cannot read the log", false),
    ] {
        fill(&users);
        fill(&bystanders);
        rig.sql.run(statements).await;
        // It is still no trouble to a writer.
        rig.sql.run(&rename(1)).await;
        let error = rig.db.catch_up().await.unwrap_err();
        assert!(error.to_string().contains(cause), "{statements}: {error}");
        assert_eq!(rig.db.health().unwrap_err().kind(), ErrorKind::Config);
        assert_eq!(held(&users), NONE, "{statements}");
        assert_unproved(&users).await;
        assert_eq!(held(&bystanders) == ALL, spares_others, "{statements}");

        rig.db.rows("users", &["id"]).await.unwrap();
        assert_eq!(rig.left_after(&users, &rename(2)).await, [1, 3], "{statements}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_renamed_table_or_column_ends_the_proof_until_it_is_back() {
    let rig = Rig::new(USERS).await;
    let users = rig.users().await;
    for (there, back, cause) in [
        ("TABLE users RENAME id TO n", "TABLE users RENAME n TO id", "no stored column `id`"),
        ("TABLE users RENAME TO people", "TABLE people RENAME TO users", "the table is gone"),
    ] {
        fill(&users);
        rig.sql.run(&format!("ALTER {there}")).await;
        eventually(async || rig.db.health().is_err_and(|it| it.to_string().contains(cause))).await;
        assert_unproved(&users).await;
        rig.sql.run(&format!("ALTER {back}")).await;
        assert_eq!(rig.left_after(&users, &rename(2)).await, [1, 3]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_trigger_that_a_bulk_loader_enabled_again_is_turned_on_for_replication() {
    let rig = Rig::new(USERS).await;
    let users = rig.users().await;
    rig.sql
        .run("ALTER TABLE users DISABLE TRIGGER ALL; ALTER TABLE users ENABLE TRIGGER ALL")
        .await;
    eventually(async || rig.sql.count("pg_trigger WHERE tgenabled = 'A'").await == 1).await;
    let replicated = format!("SET session_replication_role = replica; {}", rename(1));
    assert_eq!(rig.left_after(&users, &replicated).await, [2, 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_renamed_label_of_an_enum_drops_everything() {
    let types = "CREATE TYPE mood AS ENUM ('sad'); ALTER TABLE users ADD moods mood[]";
    let rig = Rig::new(&format!("{USERS}; {types}")).await;
    let users = rig.users().await;
    assert_eq!(rig.left_after(&users, "ALTER TYPE mood RENAME VALUE 'sad' TO 'low'").await, NONE);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_followed_table_can_become_a_partition_of_its_successor() {
    let replace = "ALTER TABLE users RENAME TO old;
        CREATE TABLE users (LIKE old) PARTITION BY RANGE (id)";
    let attach = "ALTER TABLE users ATTACH PARTITION old DEFAULT";
    for [before, after] in [[attach, ""], ["", attach]] {
        let rig = Rig::new(USERS).await;
        let users = rig.users().await;
        rig.sql.run(&format!("{replace}; {before}")).await;
        rig.db.rows("users", &["id"]).await.unwrap();
        rig.sql.run(after).await;
        assert_eq!(rig.left_after(&users, &rename(2)).await, [1, 3]);
    }
}
