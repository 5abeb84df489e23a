//! What goes to `tracing`.

use ebbcache::{Expiry, Table};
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

#[tokio::test]
async fn a_table_that_is_switched_off_is_silent() {
    let log = Log::start(tracing::Level::WARN);
    let weighted = || Table::builder().max_weight(10, |_, _| 5);
    for builder in [Table::builder(), weighted()] {
        let table = builder.max_entries(0).build();
        table.set(1, 1).await;
        assert!(table.is_empty());
    }
    assert_eq!(log.text(), "");
}

#[test]
fn build_names_each_setting_that_the_table_cannot_use_once() {
    let builder = Table::<u32, usize>::builder;
    let cases = [
        ("stale_if_slow", builder().stale_if_slow(secs(1))),
        ("not_found_ttl", builder().not_found_ttl(secs(1))),
        ("jitter", builder().expiry(Expiry::idle(HOUR)).jitter(0.1)),
        ("batch_window", builder().batch_window(ms(1))),
        ("max_batch", builder().max_batch(5)),
        ("local_ttl", builder().local_ttl(secs(60))),
        ("report_expirations", builder().report_expirations(HOUR)),
    ];
    for (setting, builder) in cases {
        let log = Log::start(tracing::Level::WARN);
        builder.build().sync().set(1, 1);
        let log = log.text();
        assert!(log.lines().count() == 1 && log.contains(&format!("`{setting}`")), "{log}");
    }
    let log = Log::start(tracing::Level::WARN);
    let usable = builder().stale_if_slow(secs(1)).stale_if_error(HOUR).not_found_ttl(HOUR);
    usable.jitter(0.1).expiry(HOUR).loader(Source::default()).build();
    assert_eq!(log.text(), "");
}
