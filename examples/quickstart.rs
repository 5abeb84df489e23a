//! A table with expiry, a subscriber and a loader. It needs only ebbcache, tokio and futures.

use std::time::Duration;

use ebbcache::{Event, Table};
use futures::StreamExt;

#[tokio::main]
async fn main() -> Result<(), ebbcache::Error> {
    let greetings = Table::builder()
        .expiry(Duration::from_millis(200))
        .max_entries(10_000)
        .loader_fn(|name: String| async move { Ok(Some(format!("Hello, {name}"))) })
        .build();
    let mut events = greetings.subscribe().take(4);

    greetings.set("moon".into(), "Good night, moon".into()).await;
    println!("cached: {:?}", greetings.get("moon").await?);
    println!("loaded: {:?}", greetings.get("sea").await?);

    // Nothing touches the table from here on, and both entries still expire on time.
    while let Some(event) = events.next().await {
        match event {
            Event::Added { key, .. } => println!("added {key}"),
            Event::Expired { key, entry, .. } => {
                println!("expired {key} after {:.0?}", entry.created.elapsed());
            }
            _ => {}
        }
    }
    assert!(greetings.is_empty());
    Ok(())
}
