//! URLs as providers and other drivers hand them out.

use ebbcache::{Store, Table};

use super::{refused, works};
use crate::fleet::*;
use crate::servers::process::free_port;
use crate::servers::redis::run;
use crate::servers::{postgres, redis};

#[tokio::test(flavor = "multi_thread")]
async fn redis_urls_reach_the_database_that_they_name() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("a@b.sock").display().to_string();
    let server = redis::server(&["--unixsocket", &socket]);
    run::<()>(&server, "ACL SETUSER app on >p@ss/secret ~* &* +@all");
    run::<()>(&server, "CONFIG SET requirepass secret");
    let host = format!("127.0.0.1:{}", server.port);
    let plain = format!("redis://:secret@{host}/2");
    let witness = Fleet::new(vec![Store::connect(&plain).await.unwrap(); 3]);
    for (url, value) in [
        format!(" REDIS://app:p%40ss%2Fsecret@{host}/2\n"),
        format!("Valkey://default:secret@{host}?db=2&family=0"),
        format!("redis://{host}/2?db=2&password=secret&protocol=resp3&ssl=false"),
        format!("redis+unix://{socket}?db=2&user=app&pass=p%40ss%2Fsecret"),
        format!("valkey+unix://:secret@{socket}?db=2"),
    ]
    .iter()
    .zip(1..)
    {
        let node = Fleet::new(vec![works(Store::builder(url)).await]).node(0).await;
        node.set(1, value).await.unwrap();
        assert_eq!(witness.stored(1).await, Some(value), "{url}");
    }
    for (url, parts) in [
        (format!("{plain}?db=3"), &["different databases"][..]),
        (format!("{plain}?pasword=secret"), &["unknown option `pasword`"]),
        (format!("redis://:a/secret@{host}"), &["%2F"]),
        (format!("redis://{host},{host}"), &["redis+cluster://"]),
        (format!("redis://:secret2@{host}"), &["refused the login", "disabled; check the URL"]),
        (format!("redis://{host}"), &["refused the login"]),
        (format!("redis://:secret@127.0.0.1:{}", free_port()), &["Connection refused"]),
    ] {
        refused(Store::builder(&url), parts).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn postgres_parameters_with_a_clear_meaning_work() {
    let server = postgres::server(&["fsync=off"], &[]);
    let with = |query: &str| Store::builder(&format!("{}?{query}", postgres::url(&server)));
    for query in [
        "pgbouncer=true&connection_limit=1&schema=public",
        "sslmode=Prefer&supa=base-pooler.x",
        "gssencmode=disable&ssl=false&statement-cache-capacity=0",
        "target_session_attrs=primary&application_name=shop",
    ] {
        works(with(query)).await;
    }
    let show = postgres::client(&server).await.query_one("SHOW data_directory", &[]).await;
    let (folder, port) = (show.unwrap().get::<_, String>(0), server.port);
    let socket = format!("postgres://postgres@/postgres?host={folder}&port={port}");
    works(Store::builder(&socket)).await;
    refused(with("password=secret&sslmod=require"), &["unknown option `sslmod`"]).await;
    refused(with("gssencmode=require"), &["gssencmode"]).await;
    refused(with("ssl=yes-please"), &["sslmode must be"]).await;
}

#[tokio::test]
async fn a_table_with_no_name_is_told_what_to_call() {
    let error = Table::<u8, u8>::builder().build_shared(&Store::memory()).await.unwrap_err();
    assert!(error.to_string().contains("`.name(..)`"), "{error}");
}
