//! ebbcache beside its peers, in one process.

mod batches;
mod bytes;
mod caches;
mod chart;
mod expiry;
mod extremes;
mod hit_ratio;
mod inits;
mod listeners;
mod loading;
mod memoized;
mod misses;
mod rounds;
mod scale;
mod speed;
mod tags;
#[path = "../../examples/replay/trace.rs"]
mod trace;
mod weighted;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use ebbcache::BoxError;

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Speed,
    Expiry,
    Loading,
    /// Loads that run in the caller, claims, and sync calls.
    Inits,
    Memoized,
    /// `max_bytes` beside `max_weight`.
    Bytes,
    /// Misses that merge across callers.
    Batches,
    Tags,
    Variants,
    Listeners,
    Scale,
    /// The longest waits that unusual loads cause.
    Extremes,
}

#[derive(Parser)]
struct Arguments {
    /// What to measure [default: speed, expiry and loading]
    parts: Vec<Part>,
    /// Measures hit ratios on the trace files in this folder instead
    #[arg(long)]
    traces: Option<PathBuf>,
    /// With --traces, gives keys sizes and bounds the caches by weight
    #[arg(long, requires = "traces", conflicts_with = "chart")]
    weighted: bool,
    /// Draws the speeds or the hit ratios in this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
}

fn run(Arguments { parts, traces, weighted, chart }: Arguments) -> Result<(), BoxError> {
    if let Some(folder) = traces {
        return if weighted {
            weighted::run(&folder)
        } else {
            hit_ratio::run(&folder, chart.as_deref())
        };
    }
    let usual = [Part::Speed, Part::Expiry, Part::Loading];
    for part in if parts.is_empty() { &usual[..] } else { &parts } {
        match part {
            Part::Speed => speed::headline(chart.as_deref())?,
            Part::Expiry => expiry::run(),
            Part::Loading => {
                loading::run();
                misses::run();
            }
            Part::Inits => inits::run(),
            Part::Memoized => memoized::run(),
            Part::Bytes => bytes::run(),
            Part::Batches => batches::run(),
            Part::Tags => tags::run(),
            Part::Variants => speed::variants(),
            Part::Listeners => listeners::run(),
            Part::Scale => scale::run(),
            Part::Extremes => extremes::run(),
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    if let Err(error) = run(Arguments::parse()) {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
