//! A primary and a replica, with three Sentinels.

use ebbcache::Store;
use tokio::time::Instant;

use super::{refused, works};
use crate::conformance;
use crate::faults::{PATIENT_MS, connect};
use crate::fleet::*;
use crate::servers::process::Process;
use crate::servers::redis::{self, run};
use crate::servers::sentinel;

fn watched() -> ([Process; 2], Vec<Process>, String) {
    let servers = [(); 2].map(|()| redis::server(&["--repl-diskless-sync-delay", "0"]));
    run::<()>(&servers[1], &format!("REPLICAOF 127.0.0.1 {}", servers[0].port));
    let sentinels = sentinel::three(&servers[0], servers[0].port, 1_000);
    let url = sentinel::url(sentinels.iter().map(|it| it.port));
    (servers, sentinels, url)
}

#[tokio::test(flavor = "multi_thread")]
async fn nodes_leave_a_replaced_primary_that_still_takes_writes() {
    let ([old, new], sentinels, url) = watched();
    let (writer, reader) = connect([&url; 3], 1_000).await.pair().await;
    writer.set(1, 1).await.unwrap();
    assert_eq!(copy(&reader, 1).await, Some(1));
    sentinel::fail_over(&sentinels, new.port);
    let start = Instant::now();
    let is_on_new = || run::<bool>(&new, "EXISTS ebbcache:rows/2");
    eventually(async || writer.set(2, 1).await.is_ok() && is_on_new()).await;
    eventually(async || writer.set(1, 2).await.is_ok()).await;
    eventually(async || reader.get(&1).await.ok() == Some(Some(2))).await;
    assert!(start.elapsed() < ms(3_000), "{:?}", start.elapsed());
    assert!(run::<String>(&old, "INFO").contains("role:master"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_watched_primary_conforms() {
    let primary = redis::server(&["--repl-diskless-sync-delay", "0"]);
    let replica = redis::server(&[]);
    run::<()>(&replica, &format!("REPLICAOF 127.0.0.1 {}", primary.port));
    // A busy machine must not pass for a dead primary.
    let sentinels = sentinel::three(&primary, primary.port, 30_000);
    let url = sentinel::url(sentinels.iter().map(|it| it.port));
    conformance::run(connect([&url; 3], PATIENT_MS).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_primary_dies_while_one_sentinel_hangs_and_then_all_of_them_die() {
    let ([mut old, new], sentinels, url) = watched();
    sentinels[0].signal("STOP");
    let fleet = connect([&url; 3], 1_000).await;
    let (writer, reader) = fleet.pair().await;
    writer.set(1, 1).await.unwrap();
    assert_eq!(copy(&reader, 1).await, Some(1));
    old.stop();
    eventually(async || writer.set(1, 2).await.is_ok()).await;
    eventually(async || reader.get(&1).await.ok() == Some(Some(2))).await;

    drop(sentinels);
    run::<()>(&new, "CLIENT KILL TYPE normal");
    eventually(async || writer.set(1, 3).await.is_ok()).await;
    eventually(async || reader.get(&1).await.ok() == Some(Some(3))).await;
    refused(Store::builder(&url), &["cannot ask a Sentinel", "refused"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sentinels_have_no_password_the_primarys_or_their_own() {
    let ([primary, _replica], sentinels, url) = watched();
    run::<()>(&primary, "ACL SETUSER app on >secret ~* &* +@all");
    let url = url.replace("://", "://app:secret@") + "/3";
    works(Store::builder(&url)).await;
    let misspelt = Store::builder(&url.replace("/cache", "/cash"));
    refused(misspelt, &["no Sentinel knows the service: `cash`"]).await;

    for sentinel in &sentinels {
        run::<()>(sentinel, "ACL SETUSER app on >secret +sentinel|get-master-addr-by-name");
        run::<()>(sentinel, "ACL SETUSER default resetpass >other-secret");
    }
    works(Store::builder(&url)).await;
    works(Store::builder(&format!("{url}?sentinel_password=other-secret"))).await;
    let wrong = Store::builder(&format!("{url}?sentinel_password=wrong-secret"));
    refused(wrong, &["cannot ask a Sentinel", "refused the login"]).await;
}
