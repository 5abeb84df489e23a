//! A fixed-window rate limiter: three requests a second for each client.

use std::time::Duration;

use ebbcache::Table;
use tokio::time::{Instant, sleep};

const LIMIT: u32 = 3;
const WINDOW: Duration = Duration::from_secs(1);

/// Fails with how long the client must wait.
async fn admit(windows: &Table<String, u32>, client: &str) -> Result<(), Duration> {
    // `upsert` is atomic and keeps a live entry's deadline, so the window does not slide.
    let count = |seen: Option<&u32>| seen.map_or(1, |seen| seen.saturating_add(1));
    let window = windows.upsert(client.into(), WINDOW, count).await;
    match window.expires_at {
        Some(end) if window.value > LIMIT => Err(end - Instant::now()),
        _ => Ok(()),
    }
}

#[tokio::main]
async fn main() {
    let windows = Table::builder().max_entries(1_000_000).build();
    for request in 1..=8 {
        match admit(&windows, "192.0.2.7").await {
            Ok(()) => println!("request {request}: served"),
            Err(wait) => println!("request {request}: refused, retry in {wait:.0?}"),
        }
        sleep(Duration::from_millis(180)).await;
    }
}
