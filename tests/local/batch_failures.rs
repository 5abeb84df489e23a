//! Whose error a failed batch is, and what trying again costs the source.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use ebbcache::{BatchLoader, BoxError, Builder, ErrorKind, LoadingTable, Table, async_trait};
use futures::future::join_all;
use tokio::join;
use tokio::task::unconstrained;
use tokio::time::sleep;

use crate::support::*;

/// It decides whether a query of these keys fails.
type Fault = fn(&[u32]) -> Option<String>;

#[derive(Clone)]
struct Database {
    fault: Arc<Mutex<Fault>>,
    queries: Arc<AtomicUsize>,
    running: Arc<AtomicUsize>,
    most_running: Arc<AtomicUsize>,
}

#[async_trait]
impl BatchLoader<u32, u32> for Database {
    async fn load_many(&self, keys: &[u32]) -> Result<HashMap<u32, u32>, BoxError> {
        self.queries.fetch_add(1, SeqCst);
        self.most_running.fetch_max(self.running.fetch_add(1, SeqCst) + 1, SeqCst);
        sleep(ms(10)).await;
        self.running.fetch_sub(1, SeqCst);
        let fault = *self.fault.lock().unwrap();
        match fault(keys) {
            Some(text) => Err(std::io::Error::other(text).into()),
            None => Ok(keys.iter().map(|key| (*key, *key)).collect()),
        }
    }
}

fn build(builder: Builder<u32, u32>, fault: Fault) -> (LoadingTable<u32, u32>, Database) {
    let (queries, running, most_running) = Default::default();
    let database = Database { fault: Arc::new(fault.into()), queries, running, most_running };
    (builder.batch_loader(database.clone()).build(), database)
}

fn malformed(keys: &[u32], is_bad: fn(u32) -> bool) -> Option<String> {
    keys.iter().find(|key| is_bad(**key)).map(|key| format!("key <{key}> is malformed"))
}

/// Each key has a caller of its own. It gives the keys that failed, with their errors' text.
async fn failures(
    table: &LoadingTable<u32, u32>,
    keys: std::ops::Range<u32>,
) -> Vec<(u32, String)> {
    let get = |key| async move {
        let result = table.get(&key).await;
        assert!(result.as_ref().map_or(true, |value| *value == Some(key)));
        result.err().map(|error| (key, error.to_string()))
    };
    join_all(keys.map(get).map(unconstrained)).await.into_iter().flatten().collect()
}

#[tokio::test(start_paused = true)]
async fn a_bad_key_fails_only_its_own_caller_and_is_remembered_only_for_itself() {
    let (table, database) =
        build(Table::builder().error_backoff(HOUR), |keys| malformed(keys, |key| key == 37));
    let expected = [(37, "the loader failed: key <37> is malformed".to_string())];
    assert_eq!(failures(&table, 0..100).await, expected);
    let queries = database.queries.load(SeqCst);
    assert!(queries <= 18, "{queries}");
    assert_eq!(failures(&table, 0..100).await, expected);
    assert_eq!(database.queries.load(SeqCst), queries);
}

#[tokio::test(start_paused = true)]
async fn so_do_many_bad_keys_and_a_panic_within_the_limit_on_loads() {
    let faults: [(Fault, usize); 3] = [
        (|keys| malformed(keys, |key| key % 10 == 3), 20),
        (|keys| malformed(keys, |key| key % 2 == 1), 100),
        (|keys| malformed(keys, |key| key == 5).map(|text| panic!("{text}")), 1),
    ];
    for (fault, bad_keys) in faults {
        let (table, database) = build(Table::builder().max_concurrent_loads(2), fault);
        let failed = failures(&table, 0..200).await;
        assert_eq!(failed.len(), bad_keys);
        assert!(failed.iter().all(|(key, text)| text.contains(&format!("<{key}>"))));
        assert_eq!(database.most_running.load(SeqCst), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_source_that_is_down_gets_a_few_more_queries_and_then_one_a_second() {
    let (table, database) = build(Table::builder(), |_| Some("connection refused".into()));
    assert_eq!(failures(&table, 0..1_000).await.len(), 1_000);
    assert_eq!(database.queries.swap(0, SeqCst), 2 + 4);
    for (pause, queries) in [(ms(0), 2), (secs(1), 2 + 1)] {
        sleep(pause).await;
        let (_, error) = join!(table.get(&0), async { join!(table.get(&1), table.get(&2)).1 });
        assert!(error.unwrap_err().downcast_ref::<std::io::Error>().is_some());
        assert_eq!(database.queries.swap(0, SeqCst), queries);
    }

    *database.fault.lock().unwrap() = |keys| malformed(keys, |key| key == 7);
    assert_eq!(failures(&table, 0..100).await.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_outage_whose_errors_quote_keys_shows_no_caller_anothers() {
    let (table, database) = build(Table::builder(), |keys| malformed(keys, |_| true));
    let failed = failures(&table, 0..1_000).await;
    assert_eq!((failed.len(), database.queries.load(SeqCst)), (1_000, 2 + 8));
    assert!(
        failed.iter().all(|(key, text)| !text.contains('<') || text.contains(&format!("<{key}>")))
    );
}

#[tokio::test(start_paused = true)]
async fn one_callers_many_bad_keys_do_not_pass_for_an_outage() {
    let fault: Fault = |keys| malformed(keys, |key| key >= 100);
    let (table, _) = build(Table::builder().error_backoff(HOUR), fault);
    let (_, many, failed) = join!(table.get(&0), table.get_many(100..200), failures(&table, 1..3));
    assert!(many.is_err() && failed.is_empty(), "{failed:?}");

    // Nor when it came alone, just before.
    let (table, database) = build(Table::builder().error_backoff(HOUR), fault);
    table.get_many(100..200).await.unwrap_err();
    assert_eq!(database.queries.load(SeqCst), 1 + 1 + 8);
    let ahead = table.get(&500);
    let (_, _, failed) = join!(ahead, table.get(&501), failures(&table, 1..3));
    assert_eq!(failed, []);
}

#[tokio::test(start_paused = true)]
async fn a_key_in_the_cause_of_an_error_is_not_shared_either() {
    #[derive(Debug)]
    struct Context(std::io::Error);
    impl std::fmt::Display for Context {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("loading customers")
        }
    }
    impl std::error::Error for Context {}
    struct Wrapping;
    #[async_trait]
    impl BatchLoader<u32, u32> for Wrapping {
        async fn load_many(&self, keys: &[u32]) -> Result<HashMap<u32, u32>, BoxError> {
            sleep(ms(10)).await;
            Err(Context(std::io::Error::other(keys[0].to_string())).into())
        }
    }
    let table = &Table::builder().batch_loader(Wrapping).build();
    let check = |key: u32| async move {
        let error = table.get(&key).await.unwrap_err();
        let quoted = error.downcast_ref().map(|Context(cause)| cause.to_string());
        assert!(quoted.is_none_or(|quoted| quoted == key.to_string()), "{key}");
    };
    join_all((0..100).map(check).map(unconstrained)).await;
}

#[tokio::test(start_paused = true)]
async fn batches_that_fail_together_share_the_one_try_a_second() {
    let (table, database) = build(Table::builder().max_batch(5), |_| Some("refused".into()));
    failures(&table, 0..6).await;
    sleep(secs(1)).await;
    database.queries.store(0, SeqCst);
    failures(&table, 0..51).await;
    assert_eq!(database.queries.load(SeqCst), 1 + 10 + 1);
}

#[tokio::test(start_paused = true)]
async fn the_good_keys_of_a_get_many_fail_nobody_else() {
    let fault: Fault = |keys| malformed(keys, |key| key == 2);
    let (table, database) = build(Table::builder(), fault);
    assert_eq!(table.get_many(0..4).await.unwrap_err().kind(), ErrorKind::Loader);
    assert_eq!(database.queries.load(SeqCst), 1, "a lone caller's query is not repeated");

    let (many, stranger) = join!(table.get_many(0..4), table.get(&1));
    assert!(many.is_err() && stranger.unwrap() == Some(1));

    let (table, _) = build(Table::builder().error_backoff(HOUR), fault);
    table.get_many(0..4).await.unwrap_err();
    assert_eq!(table.get(&1).await.unwrap(), Some(1));
}
