//! Deadlines on the system's clock, which every thread reads where Tokio's cannot be paused.

use std::time::Duration;

use ebbcache::{Expiry, Table};
use tokio::time::{Instant, sleep, timeout};

#[tokio::test]
async fn no_read_outlasts_a_deadline_and_none_misses_before_it() {
    // Far enough that the first reads go by the coarse clock alone.
    let (table, deadline) = (Table::new(), Instant::now() + Duration::from_millis(1_200));
    let mut events = table.watch(&0);
    table.set_with(0, 0, Expiry::at(deadline)).await;
    let margin = Duration::from_millis(1);
    loop {
        let before = Instant::now();
        match table.get(&0).await {
            Some(_) => assert!(before < deadline + margin),
            None => break assert!(Instant::now() + margin > deadline),
        }
    }
    let names = [events.recv().await, events.recv().await].map(|event| event.unwrap().name());
    assert_eq!(names, ["added", "expired"]);
}

#[tokio::test]
async fn access_times_and_the_expirer_follow_the_clock() {
    let table = Table::new();
    table.set(0, 0).await;
    sleep(Duration::from_millis(200)).await;
    let before = Instant::now();
    table.get(&0).await;
    // Wider than is promised, since a busy virtual machine's coarse clock can fall behind.
    let expected = before - Duration::from_millis(100)..=Instant::now();
    assert!(expected.contains(&table.peek(&0).unwrap().accessed));

    table.expire(&0, Duration::from_millis(200)).await;
    let event = timeout(Duration::from_secs(10), table.watch(&0).recv()).await;
    assert_eq!(event.unwrap().unwrap().name(), "expired");
}
