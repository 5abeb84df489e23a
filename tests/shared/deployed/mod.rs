//! Servers as they are deployed: their URLs, logins, certificates and shapes.

mod certificates;
mod greedy_tags;
mod logins;
mod pki;
mod schemas;
mod sentinels;
mod shards;
mod urls;

use ebbcache::{Store, StoreBuilder};
use tokio::time::Instant;

use crate::fleet::*;

/// A value written through it reaches another table, and a clear removes it.
async fn works(builder: StoreBuilder) -> Store {
    let shown = format!("{builder:?}");
    let store = builder.timeout(ms(5_000)).connect().await.expect(&shown);
    let fleet = Fleet::new(vec![store.clone(); 3]);
    let (writer, reader) = fleet.pair().await;
    writer.set_many((0..20).map(|key| (key, 1))).await.unwrap();
    assert_eq!(reader.get_many(0..20).await.unwrap().len(), 20);
    writer.clear().await.unwrap();
    eventually(async || reader.get_many(0..20).await.unwrap().is_empty()).await;
    store
}

/// It fails within the limit for connecting, says each of `parts` once, and shows no `secret`.
async fn refused(builder: StoreBuilder, parts: &[&str]) {
    let (start, shown) = (Instant::now(), format!("{builder:?}"));
    let error = builder.connect().await.expect_err(parts[0]);
    assert!(start.elapsed() < ms(6_000), "{error}");
    let text = format!("{:#}", anyhow::Error::from(error.clone()));
    assert!(parts.iter().all(|part| text.matches(part).count() == 1), "{parts:?}: {text}");
    assert!(!format!("{shown} {text} {error:?}").contains("secret"), "{text}");
}
