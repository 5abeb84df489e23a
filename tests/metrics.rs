//! What `report_metrics` reports. It is a program of its own, since it visits every named table.

use std::time::Duration;

use ebbcache::{SharedTable, Store, Table, report_metrics};
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::sleep;

#[tokio::test(start_paused = true)]
async fn each_series_follows_its_statistic_however_often_it_is_reported() {
    let prometheus = PrometheusBuilder::new().install_recorder().unwrap();
    let table = Table::builder()
        .name("tides")
        .max_weight(20, |_, _: &u8| 10)
        .loader_fn(|key: u8| async move {
            sleep(Duration::from_millis(7)).await;
            if key == 0 { Err("no row".into()) } else { Ok(Some(key)) }
        })
        .build();
    table.get(&0).await.unwrap_err();
    for key in 1..=5 {
        table.get(&key).await.unwrap();
        report_metrics();
    }
    table.local().get(&9).await;
    report_metrics();

    let shows = |table: &str, series: &str, value: u32| {
        let expected = format!("ebbcache_{series}{{table=\"{table}\"}} {value}");
        let page = prometheus.render();
        assert!(page.lines().any(|line| line == expected), "{expected} in {page}");
    };
    for (series, value) in [
        ("hits_total", 0),
        ("misses_total", 7),
        ("loads_total", 6),
        ("load_errors_total", 1),
        ("load_time_microseconds_total", 42_000),
        ("evictions_total", 3),
        ("entries", 2),
        ("weight", 20),
        ("budget", 20),
    ] {
        shows("tides", series, value);
    }

    let store = Store::memory();
    let (numbers, words) = (shared(&store).await, shared::<String>(&store).await);
    numbers.set_many([(1, 1), (2, 2)]).await.unwrap();
    words.set(3, "three".into()).await.unwrap();
    let reader = shared::<u8>(&store).await;
    assert_eq!(reader.get_many(1..=6).await.unwrap().len(), 2);
    // This server never answers.
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", silent.local_addr().unwrap());
    let waiting = shared(&Store::builder(&url).connect_lazy().unwrap()).await;
    let mut sets = Box::pin(waiting.set_many([(1, 1), (2, 2), (3, 3)]));
    assert!(futures::poll!(&mut sets).is_pending());
    report_metrics();
    shows("ports", "budget", 0);
    shows("ports", "store_hits_total", 2);
    shows("ports", "store_misses_total", 4);
    shows("ports", "decode_errors_total", 1);
    shows("ports", "store_queue_depth", 3);
    drop(sets);
    report_metrics();
    shows("ports", "store_queue_depth", 0);

    let linked = || Table::<u8, u8>::builder().link(&store, "tokens").build();
    let nodes = [linked(), linked(), linked()];
    nodes[0].delete(&1).await;
    report_metrics();
    shows("tokens", "invalidations_sent_total", 1);
    shows("tokens", "invalidations_heard_total", 2);
}

async fn shared<V: ebbcache::Value + Serialize + DeserializeOwned>(
    store: &Store,
) -> SharedTable<u8, V> {
    Table::builder().name("ports").build_shared(store).await.unwrap()
}
