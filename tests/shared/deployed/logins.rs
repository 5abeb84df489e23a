//! Passwords that change, and the least rights.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use ebbcache::{Credentials, Store, StoreBuilder};
use futures::future::try_join_all;
use parking_lot::Mutex;

use super::{refused, works};
use crate::conformance;
use crate::faults::{PATIENT_MS, connect, trusts_its_feed};
use crate::fleet::*;
use crate::servers::redis::{self, run};
use crate::servers::{pgbouncer, postgres};

/// `change` gives the server a new password, and `hang_up` ends the user's connections.
async fn rotate(url: &str, change: impl AsyncFn(&str), hang_up: impl AsyncFn()) {
    let password = Arc::new(Mutex::new("first secret@/"));
    let vault = password.clone();
    let builder = Store::builder(url)
        .credentials(move || std::future::ready(Ok(Credentials::new("app", *vault.lock()))));
    change("first secret@/").await;
    let fleet = Fleet::new(vec![works(builder.clone()).await, works(builder.clone()).await]);
    let (a, b) = fleet.pair().await;
    let calls = async |value| try_join_all((0..200).map(|key| a.set(key, value))).await.is_ok();
    assert!(calls(0).await);

    let (flowed, ()) = tokio::join!(calls(1), change("second secret"));
    assert!(flowed, "connections that are open stay");
    refused(builder, &["refused the login", "`credentials`"]).await;
    hang_up().await;
    let is_refused = |error: ebbcache::Error| error.to_string().contains("refused the login");
    eventually(async || !calls(2).await && fleet.stores[0].health().is_err_and(is_refused)).await;

    *password.lock() = "second secret";
    eventually(async || calls(3).await).await;
    trusts_its_feed(&b).await;
    assert_eq!(copy(&b, 1).await, Some(3));
    a.set(1, 4).await.unwrap();
    eventually(async || b.get(&1).await.unwrap() == Some(4)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_redis_password_changes_while_calls_flow() {
    let single = redis::server(&[]);
    let single_url = redis::url(&single);
    for (servers, url) in [(vec![single], single_url), redis::cluster()] {
        let change = async |password: &str| {
            let mut set = ::redis::cmd("ACL");
            set.arg(&[
                "SETUSER",
                "app",
                "on",
                "~*",
                "&*",
                "+@all",
                "resetpass",
                &format!(">{password}"),
            ]);
            servers.iter().for_each(|it| set.exec(&mut redis::connection(it)).unwrap());
        };
        let hang_up = async || servers.iter().for_each(|it| run(it, "CLIENT KILL USER app"));
        rotate(&url, change, hang_up).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_postgres_password_changes_while_calls_flow() {
    let rules = "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 md5\n";
    let server = postgres::server(&["fsync=off"], &[("pg_hba.conf", rules)]);
    let admin = postgres::client(&server).await;
    let run = async |sql: &str| admin.batch_execute(sql).await.unwrap();
    run("CREATE ROLE app LOGIN SUPERUSER").await;
    let change = async |password: &str| run(&format!("ALTER ROLE app PASSWORD '{password}'")).await;
    let end = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'";
    rotate(&postgres::url(&server), change, async || run(end).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn credentials_that_fail_panic_or_hang_are_a_failed_connection() {
    fn unwinds<T: UnwindSafe + RefUnwindSafe + Send + Sync>() {}
    unwinds::<StoreBuilder>();
    let (redis, database) = (redis::server(&[]), postgres::server(&[], &[]));
    let pooler = pgbouncer::before(&database);
    for url in [redis::url(&redis), postgres::url(&pooler)] {
        let builder = || Store::builder(&url).timeout(ms(100));
        refused(builder().credentials(|| async { Err("sealed".into()) }), &["sealed"]).await;
        refused(builder().credentials(|| async { panic!("no vault") }), &["panicked"]).await;
        refused(builder().credentials(std::future::pending), &["within 400ms"]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn credentials_with_no_user_keep_the_urls() {
    let (redis, database) = (redis::server(&[]), postgres::server(&[], &[]));
    run::<()>(&redis, "ACL SETUSER app on >secret ~* &* +@all");
    run::<()>(&redis, "ACL SETUSER default off");
    for url in [redis::url(&redis).replace("://", "://app@"), postgres::url(&database)] {
        works(Store::builder(&url).credentials(|| async { Ok(Credentials::new("", "secret")) }))
            .await;
    }
}

/// The commands in docs/redis.md as one, for a user whose password is `password`.
pub fn documented_user() -> String {
    let lines = include_str!("../../../docs/redis.md").lines();
    let rights = lines.filter_map(|line| line.strip_prefix("ACL SETUSER app"));
    String::from_iter(["ACL SETUSER app"].into_iter().chain(rights))
}

#[tokio::test(flavor = "multi_thread")]
async fn one_redis_conforms_for_a_user_who_can_do_no_harm() {
    let server = redis::server(&[]);
    run::<()>(&server, &documented_user());
    let url = redis::url(&server).replace("://", "://app:password@") + "/1";
    let mut user = ::redis::Client::open(url.clone()).unwrap().get_connection().unwrap();
    for harm in ["FLUSHALL", "KEYS *", "CLIENT KILL TYPE pubsub", "SCRIPT FLUSH", "GET other"] {
        let denial = ::redis::Cmd::new().arg(Vec::from_iter(harm.split(' '))).exec(&mut user);
        assert_eq!(denial.unwrap_err().code(), Some("NOPERM"), "{harm}");
    }
    conformance::run(connect([&url; 3], PATIENT_MS).await).await;

    run::<()>(&server, "ACL SETUSER app -set");
    let error = connect([&url; 3], PATIENT_MS).await.node(0).await.set(1, 1).await.unwrap_err();
    assert!(error.to_string().contains("rights to grant"), "{error}");
    run::<()>(&server, "ACL SETUSER app resetchannels");
    refused(Store::builder(&url), &["ebbcache:feed:1", "rights to grant"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_conforms_for_a_user_with_the_documented_rights() {
    let (nodes, url) = redis::cluster();
    let user = format!("{} +cluster|slots +cluster|nodes +asking +ping", documented_user());
    nodes.iter().for_each(|node| run(node, &user));
    conformance::run(connect([&url.replace("://", "://app:password@"); 3], PATIENT_MS).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_user_who_lacks_the_rights_for_tags_can_use_other_tables() {
    let server = redis::server(&[]);
    let rights = "-@all +@connection +@scripting +@pubsub +@string +@keyspace +time";
    let names = "resetchannels ~ebbcache:* &ebbcache:*";
    run::<()>(&server, &format!("ACL SETUSER app on >secret {names} {rights}"));
    let url = redis::url(&server).replace("://", "://app:secret@");
    works(Store::builder(&url)).await;

    let fleet = connect([&url; 3], PATIENT_MS).await;
    assert_eq!(fleet.table(0).await.increment(1, 2, HOUR).await.unwrap().value, 2);
    let error = fleet.tagged(0).await.set(2, 1).await.unwrap_err();
    assert!(error.to_string().contains("rights to grant"), "{error}");
    assert_eq!(fleet.stored(2).await, None);
}
