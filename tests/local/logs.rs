//! What goes to `tracing`.

use ebbcache::Table;
use tokio::time::sleep;
use tracing::Instrument;

use crate::log::Log;
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn logs_name_the_table_and_never_a_key_or_a_value() {
    let log = Log::start(tracing::Level::TRACE);
    let table = Table::builder()
        .name("tides")
        .max_weight(6, |_, value: &&str| value.len() as u64)
        .loader_fn(|key: &str| async move {
            tracing::info!("querying");
            Err(format!("no row {key}").into())
        })
        .build();
    table.set_with("secret", "secret", secs(1)).await;
    table.set("secret 2", "secret and heavy").await;
    table.get(&"secret 3").instrument(tracing::info_span!("request")).await.unwrap_err();
    sleep(secs(2)).await;
    table.clear().await;

    let log = log.text();
    assert!(
        !log.contains("secret") && log.lines().all(|line| line.contains("table=\"tides\"")),
        "{log}"
    );
    assert!(log.contains("request:load{table=\"tides\" keys=1}"), "{log}");
    assert!(log.lines().any(|line| line.contains("WARN") && line.contains("heavier")), "{log}");
}
