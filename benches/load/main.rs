//! Shared tables under many callers, on servers that it starts behind a proxy that adds latency.

mod callers;
#[path = "../compare/chart.rs"]
mod chart;
mod counters;
mod faults;
mod idle;
mod overload;
mod reports;
#[path = "../compare/rounds.rs"]
mod rounds;
mod tags;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/support"]
mod servers {
    pub mod crowd;
    pub mod offer;
    pub mod pair;
    pub mod pgbouncer;
    pub mod postgres;
    pub mod process;
    pub mod proxy;
    pub mod redis;
    pub mod site;
}

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use ebbcache::{BoxError, Builder, SharedTable, Store, Table};
use tokio::runtime::Runtime;

const LATENCIES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(10)];
const TTL: Duration = Duration::from_secs(600);

type Node = SharedTable<u32, String>;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Too many calls for the link to the store.
    Overload,
    /// Too many calls for this machine.
    Saturation,
    Burst,
    Callers,
    Snapshot,
    Switchover,
    FeedLoss,
    Tags,
    /// What a million tags leave behind.
    TagLitter,
    Counters,
    Reports,
    Idle,
}

#[derive(Parser)]
struct Options {
    /// With none, all of them.
    parts: Vec<Part>,
    /// Where to draw offered against completed calls.
    #[arg(long)]
    chart: Option<PathBuf>,
}

fn value() -> String {
    "v".repeat(100)
}

fn builder(name: &str) -> Builder<u32, String> {
    Table::builder().name(name).expiry(TTL)
}

/// It keeps no copies, so every call goes to the store.
async fn node(store: &Store) -> Node {
    builder("bench").local_ttl(Duration::ZERO).build_shared(store).await.unwrap()
}

fn main() -> Result<(), BoxError> {
    let (Options { parts, chart, .. }, runtime) = (Options::parse(), Runtime::new()?);
    for part in Part::value_variants().iter().filter(|it| parts.is_empty() || parts.contains(it)) {
        match part {
            Part::Overload => runtime.block_on(overload::ladders(Some(20), chart.as_deref()))?,
            Part::Saturation => runtime.block_on(overload::ladders(None, None))?,
            Part::Burst => runtime.block_on(overload::bursts()),
            Part::Callers => callers::beside_plain_clients(&runtime),
            Part::Snapshot => runtime.block_on(faults::held_snapshot()),
            Part::Switchover => runtime.block_on(faults::switchovers()),
            Part::FeedLoss => faults::feed_loss(),
            Part::Tags => tags::invalidations(&runtime),
            Part::TagLitter => runtime.block_on(tags::litter()),
            Part::Counters => counters::one_hot_key(&runtime),
            Part::Reports => reports::run(&runtime),
            Part::Idle => runtime.block_on(idle::costs()),
        }
    }
    Ok(())
}
