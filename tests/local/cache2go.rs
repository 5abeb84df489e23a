//! What users of Go's cache2go rely on.

use ebbcache::{Cache, Expiry, Table};
use tokio::time::{Instant, sleep};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_life_span_is_an_idle_limit_that_keep_alive_restarts() {
    let table = Cache::global().table("cache2go").unwrap();
    table.set_with("kept", 1, Expiry::NEVER).await;
    table.set_with("spanned", 2, Expiry::idle(ms(100))).await;
    let (mut about_to_expire, start) = (table.watch(&"spanned"), Instant::now());
    sleep(ms(75)).await;
    table.touch("spanned").await;
    let entry = table.peek("spanned").unwrap();
    assert_eq!(
        (entry.created, entry.accessed, entry.hits, entry.idle),
        (start, start + ms(75), 1, Some(ms(100)))
    );
    about_to_expire.recv().await;
    assert_eq!((start.elapsed(), table.len(), table.contains("kept")), (ms(175), 1, true));
}

#[tokio::test]
async fn most_accessed_ranks_by_hits() {
    let table = Table::new();
    for n in 0..100 {
        table.set(n, ()).await;
        for _ in 0..n {
            table.get(&n).await;
        }
    }
    for wanted in [0, 1, 99, 100, usize::MAX] {
        let keys: Vec<_> = table.most_accessed(wanted).into_iter().map(|(key, _)| key).collect();
        assert_eq!(keys, Vec::from_iter((0..100).rev().take(wanted)));
    }
}

#[tokio::test]
async fn each_of_several_callbacks_hears_everything_until_it_is_dropped() {
    let table = Table::new();
    let (mut first, mut second) = (table.subscribe(), table.subscribe());
    assert!(table.set_if_absent(1, 1, Expiry::NEVER).await);
    assert!(!table.set_if_absent(1, 2, Expiry::NEVER).await);
    assert_eq!(drain(&mut first), ["added 1=1"]);
    drop(first);
    assert_eq!((table.delete(&1).await, table.delete(&1).await), (Some(1), None));
    assert_eq!(drain(&mut second), ["added 1=1", "deleted 1=1"]);
}

#[tokio::test(start_paused = true)]
async fn a_data_loader_takes_arguments_and_sets_the_span() {
    let table = Table::builder()
        .expiry_by(|_, span: &u64| Expiry::idle(ms(*span)))
        .loader_fn(|key: String| async move { Ok(key.parse().ok()) })
        .build();
    assert_eq!(table.get("nil").await.unwrap(), None);
    assert_eq!(table.get("500").await.unwrap(), Some(500));
    let argument = 7;
    table.get_via("other", || async move { Ok(Some(argument)) }).await.unwrap();
    assert_eq!((table.len(), table.peek("other").unwrap().idle), (2, Some(ms(7))));
}
