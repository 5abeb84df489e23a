//! Drives a table with a trace file, and checks its events against its contents.

mod trace;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use ebbcache::{BoxError, Event, Events, Table};

/// Replays a trace: get each key, and set it on a miss.
#[derive(Parser)]
struct Arguments {
    /// A file with one key a line, gzipped if its name ends in .gz
    trace: PathBuf,
    /// The most entries to hold [default: no limit]
    capacity: Option<u64>,
    /// How long an entry lives, in milliseconds
    #[arg(long, default_value_t = 50)]
    ttl_ms: u64,
}

#[derive(Default)]
struct Counts {
    added: u64,
    expired: u64,
    evicted: u64,
}

async fn count(mut events: Events<u64, ()>) -> Counts {
    let mut counts = Counts::default();
    while let Some(event) = events.recv().await {
        match event {
            Event::Added { .. } => counts.added += 1,
            Event::Expired { .. } => counts.expired += 1,
            Event::Evicted { .. } => counts.evicted += 1,
            _ => {}
        }
    }
    counts
}

async fn replay(arguments: Arguments) -> Result<(), BoxError> {
    let requests = trace::read(&arguments.trace)?;
    let table = Table::builder().expiry(Duration::from_millis(arguments.ttl_ms)).build();
    if let Some(capacity) = arguments.capacity {
        table.resize(capacity).await;
    }
    let subscriber = tokio::spawn(count(table.subscribe_filtered(usize::MAX, |_| true)));

    let start = Instant::now();
    for key in &requests {
        if table.get(key).await.is_none() {
            table.set(*key, ()).await;
        }
    }
    let (elapsed, stats, live) = (start.elapsed(), table.stats(), table.len() as u64);
    // On this one thread, nothing expires between counting the entries and dropping them.
    drop(table);
    let Counts { added, expired, evicted } = subscriber.await?;

    let operations = (requests.len() as u64 + stats.misses) as f64;
    println!("requests   {}", requests.len());
    println!("hit ratio  {:.2}%", stats.hit_ratio().unwrap_or(0.0) * 100.0);
    println!(
        "speed      {:.1} million operations a second",
        operations / elapsed.as_secs_f64() / 1e6
    );
    println!("events     {added} added, {expired} expired, {evicted} evicted");
    if added != expired + evicted + live {
        return Err(format!("the events do not account for {live} live entries").into());
    }
    println!("checked    {added} added = {} removed + {live} live", expired + evicted);
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let result = replay(Arguments::parse()).await;
    result
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
