//! What goes to `tracing`.

use std::io::{Read, Seek};

use ebbcache::Table;
use tokio::time::sleep;
use tracing::Instrument;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn logs_name_the_table_and_never_a_key_or_a_value() {
    let mut file = tempfile::tempfile().unwrap();
    let subscriber =
        tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).with_ansi(false);
    // With only one subscriber, tracing lets whichever thread comes first disable a call site.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let _guard = tracing::subscriber::set_default(
        subscriber.with_writer(file.try_clone().unwrap()).finish(),
    );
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

    let mut log = String::new();
    file.rewind().and_then(|()| file.read_to_string(&mut log)).unwrap();
    assert!(
        !log.contains("secret") && log.lines().all(|line| line.contains("table=\"tides\"")),
        "{log}"
    );
    assert!(log.contains("request:load{table=\"tides\" keys=1}"), "{log}");
    assert!(log.lines().any(|line| line.contains("WARN") && line.contains("heavier")), "{log}");
}
