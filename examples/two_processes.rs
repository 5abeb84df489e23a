//! Two processes that share one table. Give it a store's URL, such as `redis://localhost`.

use std::process::Command;
use std::time::Duration;

use ebbcache::{BoxError, Store, Table};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::args().nth(1).ok_or("usage: two_processes <store URL>")?;
    let store = Store::builder(&url).prefix("ebbcache-example").connect().await?;
    let builder = Table::<String, u32>::builder().name("tides").expiry(Duration::from_secs(60));
    let tides = builder.build_shared(&store).await?;

    if std::env::args().nth(2).is_some() {
        println!("second process reads {:?}, and writes 5", tides.get("dover").await?);
        return Ok(tides.set("dover".into(), 5).await?);
    }

    println!("first process writes 4");
    tides.set("dover".into(), 4).await?;
    let mut changes = tides.local().watch("dover");
    let mut second = Command::new(std::env::current_exe()?);
    second.args([&url, "second"]);
    if !tokio::process::Command::from(second).status().await?.success() {
        return Err("the second process failed".into());
    }
    changes.recv().await;
    println!("first process has dropped its copy, and reads {:?}", tides.get("dover").await?);
    Ok(())
}
