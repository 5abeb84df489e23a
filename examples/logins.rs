//! Logins that end after 30 idle minutes or 12 hours in all, with an audit line for each.
//!
//! It runs on Tokio's paused clock, so the 12 hours take no time.

use std::time::Duration;

use ebbcache::{Event, Expiry, Table};
use tokio::time::sleep;

const MINUTE: Duration = Duration::from_secs(60);

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() {
    let logins =
        Table::builder().expiry(Expiry::ttl(12 * 60 * MINUTE).and_idle(30 * MINUTE)).build();

    // An audit log must miss nothing, so its queue has no bound.
    let mut ended =
        logins.subscribe_filtered(usize::MAX, |event| matches!(event, Event::Expired { .. }));
    let audit = tokio::spawn(async move {
        while let Some(Event::Expired { entry, .. }) = ended.recv().await {
            let minutes = entry.created.elapsed().as_secs() / 60;
            println!(
                "audit: {} left after {minutes} minutes and {} requests",
                entry.value, entry.hits
            );
        }
    });

    logins.set("token-1", "the idle user").await;
    logins.set("token-2", "the busy user").await;
    while logins.get("token-2").await.is_some() {
        sleep(10 * MINUTE).await;
    }
    drop(logins);
    audit.await.expect("the audit task ends with the table");
}
