//! What `report_metrics` reports. It is a program of its own, since it visits every named table.

use std::time::Duration;

use ebbcache::{Table, report_metrics};
use metrics_exporter_prometheus::PrometheusBuilder;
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

    let page = prometheus.render();
    for (series, value) in [
        ("hits_total", 0),
        ("misses_total", 7),
        ("loads_total", 6),
        ("load_errors_total", 1),
        ("load_time_microseconds_total", 42_000),
        ("evictions_total", 3),
        ("entries", 2),
        ("weight", 20),
    ] {
        let expected = format!("ebbcache_{series}{{table=\"tides\"}} {value}");
        assert!(page.lines().any(|line| line == expected), "{expected} in {page}");
    }
}
