//! What an earlier release has set up is followed as it is.

use ebbcache::{Database, ErrorKind};

use crate::rig::*;

/// What `setup_sql("users", &["id"])` gave to the role `app`.
const FORMAT_6: &str = include_str!("../fixtures/format-6.sql");

#[tokio::test(flavor = "multi_thread")]
async fn format_6_is_followed_by_a_role_that_may_change_none_of_it() {
    let rig = Rig::new(&format!("{USERS}; CREATE ROLE app LOGIN; {FORMAT_6}")).await;
    let db = Database::builder(&rig.url_of("app")).schema("cache").connect().await.unwrap();
    let users = users_on(&db).await;
    assert_eq!(left_on(&db, &rig.sql, &users, &rename(1)).await, [2, 3]);
    rig.sql.run(&db.removal_sql()).await;
    assert_eq!(rig.sql.count("pg_namespace WHERE nspname = 'cache'").await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_later_version_is_neither_followed_nor_written_to() {
    let rig = Rig::new(USERS).await;
    let users = rig.users().await;
    rig.sql.run("CREATE OR REPLACE VIEW ebbcache_log_version AS SELECT 2 AS version").await;
    let errors = [rig.db.catch_up().await.err(), rig.db.rows("users", &["name"]).await.err()];
    for error in errors.map(Option::unwrap) {
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains("version"));
    }
    assert_eq!((held(&users), rig.sql.count("pg_trigger").await), (vec![], 1));
}
