//! What a commit drops, and what it leaves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use ebbcache::{Database, ErrorKind, Outdated, Store, Table};
use futures::future::try_join_all;
use tokio::sync::Semaphore;
use tracing::Level;

use crate::log::Log;
use crate::rig::*;
use crate::servers::{pgbouncer, postgres};

#[tokio::test(flavor = "multi_thread")]
async fn each_kind_of_write_drops_its_rows_directly_and_behind_a_pooler() {
    let rig = Rig::new(USERS).await;
    let pooler = pgbouncer::before(&rig.server);
    for url in [postgres::url(&pooler), rig.url.clone()] {
        let (db, sql) = (Database::connect(&url).await.unwrap(), Sql::open(&url).await);
        let users = users_on(&db).await;
        for (statements, left) in [
            (&*rename(1), &[2, 3][..]),
            ("DELETE FROM users WHERE id = 2", &[1, 3]),
            ("UPDATE users SET id = 2 WHERE id = 3", &[1]),
            ("INSERT INTO users VALUES (3)", &[1, 2]),
            ("INSERT INTO users VALUES (1) ON CONFLICT (id) DO UPDATE SET name = 'x'", &[2, 3]),
            ("BEGIN; DELETE FROM users; ROLLBACK", &ALL),
            (
                "BEGIN; SAVEPOINT a; DELETE FROM users; ROLLBACK TO a;
                 SAVEPOINT b; UPDATE users SET name = 'y' WHERE id = 3; RELEASE b; COMMIT",
                &[1, 2],
            ),
            ("CREATE TABLE other (id int); INSERT INTO other VALUES (1); DROP TABLE other", &ALL),
            ("VACUUM ANALYZE", &ALL),
        ] {
            assert_eq!(left_on(&db, &sql, &users, statements).await, left, "{statements}");
        }
        // The pooler's sessions are as they were.
        assert_eq!(sql.column("SHOW enable_seqscan; SHOW lock_timeout").await, ["on", "0"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_follows_unasked_and_with_no_other_handle_and_then_lets_go() {
    let Rig { db, sql, server: _server, .. } = Rig::new(USERS).await;
    let users = users_on(&db).await;
    drop(db);
    let mut events = users.watch(&2);
    sql.run(&rename(2)).await;
    assert_eq!(events.recv().await.unwrap().name(), "deleted");
    assert_eq!(held(&users), [1, 3]);
    assert_eq!(users.stats().invalidations_heard, 1);

    let ours = "pg_stat_activity WHERE application_name = 'ebbcache'";
    eventually(async || sql.count(ours).await == 1).await;
    drop((users, events));
    eventually(async || sql.count(ours).await == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_transaction_is_heard_at_its_commit_and_hides_no_later_one() {
    let rig = Rig::with_settings(USERS, &["max_prepared_transactions=1"]).await;
    let (users, slow) = (rig.users().await, rig.session().await);
    assert_eq!(rig.left_by(&slow, &users, &format!("BEGIN; {}", rename(1))).await, ALL);
    assert_eq!(rig.left_after(&users, &rename(2)).await, [1, 3]);
    assert_eq!(rig.left_after(&users, &rename(3)).await, [1, 2], "nothing is heard twice");
    assert_eq!(rig.left_by(&slow, &users, "PREPARE TRANSACTION 'slow'").await, ALL);
    assert_eq!(rig.left_after(&users, "COMMIT PREPARED 'slow'").await, [2, 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_revokes_a_running_load_and_a_remembered_miss() {
    let rig = Rig::new(USERS).await;
    let rows = rig.db.rows("users", &["id"]).await.unwrap();
    let (sql, gate) = (Arc::new(rig.session().await), Arc::new(Semaphore::new(0)));
    let (has_read, opens) = (Arc::new(Semaphore::new(0)), gate.clone());
    let reads = has_read.clone();
    let names = Table::builder()
        .follow(&rows, |row| Ok(Outdated::Key(row.parse("id")?)))
        .not_found_ttl(ms(600_000))
        .loader_fn(move |id: i64| {
            let (sql, gate, has_read) = (sql.clone(), gate.clone(), reads.clone());
            async move {
                let name = sql.column(&format!("SELECT name FROM users WHERE id = {id}")).await;
                has_read.add_permits(1);
                drop(gate.acquire().await);
                Ok(name.into_iter().next())
            }
        })
        .build();
    let overtake = async {
        drop(has_read.acquire().await);
        rig.sql.run(&rename(1)).await;
        rig.db.catch_up().await.unwrap();
        opens.add_permits(1);
    };
    _ = tokio::join!(names.get(&1), overtake);
    assert_eq!(names.get(&1).await.unwrap().unwrap(), "a+");

    assert_eq!(names.get(&9).await.unwrap(), None);
    rig.sql.run("INSERT INTO users VALUES (9, 'new')").await;
    rig.db.catch_up().await.unwrap();
    assert_eq!(names.get(&9).await.unwrap().unwrap(), "new");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_that_moves_outdates_both_lists_and_a_table_follows_several() {
    let rig = Rig::new(&format!("{USERS}; CREATE TABLE teams (name text)")).await;
    let users = rig.db.rows("users", &["team"]).await.unwrap();
    let teams = rig.db.rows("teams", &[]).await.unwrap();
    let pages = Table::<i64, ()>::builder()
        .tags_by(|id, _| [["red", "blue", "green"][*id as usize - 1].to_string()])
        .follow(&users, |row| {
            Ok(row.text("team").map_or(Outdated::Nothing, |it| Outdated::Tag(it.into())))
        })
        .follow(&teams, |_| Ok(Outdated::All))
        .build();
    assert_eq!(rig.left_after(&pages, "UPDATE users SET team = 'green' WHERE id = 1").await, [2]);
    assert_eq!(rig.left_after(&pages, "INSERT INTO users VALUES (4)").await, ALL);
    assert_eq!(rig.left_after(&pages, "INSERT INTO teams VALUES ('x')").await, NONE);
}

/// It runs the database's task on this thread, where the log is.
#[tokio::test]
async fn a_closure_that_fails_empties_its_own_table_and_says_so_once() {
    let (rig, log) = (Rig::new(USERS).await, Log::start(Level::WARN));
    let rows = rig.db.rows("users", &["id", "name"]).await.unwrap();
    type Closure = fn(&ebbcache::Row) -> Result<Outdated<i64>, ebbcache::BoxError>;
    let closures: [(Closure, &str); 5] = [
        (|row| Ok(Outdated::Key(row.parse("name")?)), "`name` does not parse as i64"),
        (|row| Err(format!("secret {row:?}").into()), "it gave an error"),
        (|_| panic!("on purpose"), "it panicked"),
        (|row| Ok(row.text("team").map_or(Outdated::Nothing, |_| Outdated::All)), "did not name"),
        (|_| Ok(Outdated::Tag("red".into())), "no `tags_by`"),
    ];
    for (closure, cause) in closures {
        let (broken, sound) = (Table::builder().follow(&rows, closure).build(), by_id(&rows));
        for _ in 0..2 {
            fill(&sound);
            assert_eq!(rig.left_after(&broken, &rename(1)).await, NONE, "{cause}");
            assert_eq!(held(&sound), [2, 3]);
        }
        assert_eq!(log.text().matches(cause).count(), 1, "{}", log.text());
    }
    assert!(!log.text().contains("secret"));
}

#[tokio::test(flavor = "multi_thread")]
async fn it_works_beside_link_and_not_on_a_shared_table() {
    let (rig, store) = (Rig::new(USERS).await, Store::memory());
    let rows = rig.db.rows("users", &["id"]).await.unwrap();
    let builder = || Users::builder().follow(&rows, |row| Ok(Outdated::Key(row.parse("id")?)));
    let [here, there] = [(); 2].map(|()| builder().link(&store, "users").build());
    for id in ALL {
        there.get_or_init(&id, || async {}).await;
    }
    here.delete(&1).await;
    rig.sql.run(&rename(2)).await;
    rig.db.catch_up().await.unwrap();
    assert_eq!((held(&there), there.stats().invalidations_sent), (vec![3], 0));

    let error = builder().name("users").build_shared(&store).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().contains("`follow`"), "{error}");
}

/// Runs its job when it is dropped.
struct Tripwire(Option<Box<dyn FnOnce() + Send + Sync>>);

impl Drop for Tripwire {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|job| job());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_value_that_is_made_again_from_another_tables_old_one_is_dropped_too() {
    let rig = Rig::new(USERS).await;
    let rows = rig.db.rows("users", &["id"]).await.unwrap();
    // The poller comes to them in this order, which is the wrong one.
    let pages = by_id(&rows);
    let between = Table::<i64, Arc<Tripwire>>::builder()
        .follow(&rows, |row| Ok(Outdated::Key(row.parse("id")?)))
        .build();
    let users = by_id(&rows);
    fill(&users);

    let was_remade = Arc::new(AtomicBool::new(false));
    let (source, made, flag) = (users.clone(), pages.clone(), was_remade.clone());
    let remake = move || {
        flag.store(source.contains(&1) && !made.contains(&1), SeqCst);
        made.sync().set(1, ());
    };
    between.set(1, Arc::new(Tripwire(Some(Box::new(remake))))).await;
    assert_eq!(rig.left_after(&pages, &rename(1)).await, [2, 3]);
    assert!(was_remade.load(SeqCst));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bulk_update_empties_its_own_table_and_its_rows_are_not_all_read() {
    let bulk = "CREATE TABLE bulk AS SELECT generate_series(1, 120000) AS id";
    let rig = Rig::new(&format!("{USERS}; {bulk}")).await;
    let rows = rig.db.rows("bulk", &["id"]).await.unwrap();
    let seen = Arc::new(AtomicU64::new(0));
    let count = seen.clone();
    let bulk = Users::builder().follow(&rows, move |row| {
        count.fetch_add(1, SeqCst);
        Ok(Outdated::Key(row.parse("id")?))
    });
    let (bulk, users) = (bulk.build(), rig.users().await);

    let update = |last| format!("UPDATE bulk SET id = id WHERE id BETWEEN 3 AND {last}");
    assert_eq!(rig.left_after(&bulk, &update(20_002)).await, [1, 2]);
    assert_eq!(rig.left_after(&bulk, &update(120_000)).await, NONE);
    assert_eq!((seen.load(SeqCst), held(&users)), (20_000, ALL.into()));
}

#[tokio::test(flavor = "multi_thread")]
async fn thousands_of_callers_catch_up_together_and_may_be_cancelled() {
    let rig = Rig::new(USERS).await;
    let db = Database::builder(&rig.url).poll_interval(ms(1_000)).connect().await.unwrap();
    let users = users_on(&db).await;
    for id in ALL {
        fill(&users);
        rig.sql.run(&rename(id)).await;
        _ = tokio::time::timeout(ms(0), db.catch_up()).await;
        let caller = |_| {
            let (db, users) = (db.clone(), users.clone());
            tokio::spawn(async move { db.catch_up().await.is_ok() && !users.contains(&id) })
        };
        assert!(!try_join_all((0..3_000).map(caller)).await.unwrap().contains(&false));
    }
}
