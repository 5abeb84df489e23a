//! Waiting for something to become true.

use std::time::Duration;

use tokio::time::{Instant, sleep};

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[track_caller]
pub fn eventually(mut holds: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    let (start, caller) = (Instant::now(), std::panic::Location::caller());
    async move {
        while !holds().await {
            assert!(start.elapsed() < ms(15_000), "never held: {caller}");
            sleep(ms(5)).await;
        }
    }
}
