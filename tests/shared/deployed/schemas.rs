//! Tables in a schema of their own.

use ebbcache::Store;
use futures::future::try_join_all;

use super::{refused, works};
use crate::conformance;
use crate::faults::PATIENT_MS;
use crate::fleet::*;
use crate::servers::{pgbouncer, postgres};

const NAME: &str = "Our \"ebbcache_\" o'clock; --";

#[tokio::test(flavor = "multi_thread")]
async fn an_awkward_schema_conforms_directly_and_behind_pgbouncer() {
    let server = postgres::server(&["fsync=off"], &[]);
    let (admin, pooler) = (postgres::client(&server).await, pgbouncer::before(&server));
    let escaped = percent_encoding::utf8_percent_encode(NAME, percent_encoding::NON_ALPHANUMERIC);
    let builders = [
        Store::builder(&postgres::url(&server)).schema(NAME),
        Store::builder(&format!("{}?pgbouncer=true&schema={escaped}", postgres::url(&pooler))),
        Store::builder(&format!("{}?schema=overridden", postgres::url(&server))).schema(NAME),
    ];
    let stores = try_join_all(builders.map(|it| it.timeout(ms(PATIENT_MS)).connect())).await;
    conformance::run(Fleet::new(stores.unwrap())).await;

    let homes = "SELECT DISTINCT schemaname::TEXT FROM pg_tables WHERE tablename LIKE 'ebbcache%'";
    assert_eq!(admin.query_one(homes, &[]).await.unwrap().get::<_, &str>(0), NAME);
    for name in ["", "a\0", &"a".repeat(64)] {
        refused(Store::builder(&postgres::url(&server)).schema(name), &["1 to 63 bytes"]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_least_role_conforms_in_a_schema_made_by_hand() {
    let server = postgres::server(&["fsync=off"], &[]);
    let admin = postgres::client(&server).await;
    let run = async |sql: &str| admin.batch_execute(sql).await.unwrap();
    let url = postgres::url(&server).replace("//postgres", "//service");
    let builder = || Store::builder(&url).schema("cache");
    run("CREATE ROLE service LOGIN").await;
    refused(builder(), &["may not create", "docs/postgres.md"]).await;

    let blocks = include_str!("../../../docs/postgres.md").split("```");
    let [schema, tables, more, _] =
        Vec::from_iter(blocks.filter_map(|it| it.strip_prefix("sql")))[..]
    else {
        panic!("the manual has four blocks of SQL")
    };
    run(&[schema, tables].concat()).await;
    let stores = try_join_all([(); 3].map(|()| builder().timeout(ms(PATIENT_MS)).connect())).await;
    let fleet = Fleet::new(stores.unwrap());
    assert_eq!(fleet.table(0).await.increment(1, 2, HOUR).await.unwrap().value, 2);
    let tagged = fleet.tagged(0).await;
    let error = tagged.set(2, 1).await.unwrap_err();
    assert!(error.to_string().contains("docs/postgres.md") && fleet.stored(2).await.is_none());

    run(more).await;
    eventually(async || tagged.set(2, 1).await.is_ok()).await;
    conformance::run(fleet).await;
    run("REVOKE UPDATE ON ebbcache_feeds FROM service").await;
    refused(builder(), &["UPDATE on ebbcache_feeds"]).await;
    run("CREATE SCHEMA own AUTHORIZATION service").await;
    works(builder().schema("own")).await;
}
