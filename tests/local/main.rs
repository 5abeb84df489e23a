//! The in-memory tables, through the public API.

mod backlog;
mod batch_failures;
mod batches;
mod bursts;
mod bytes;
mod cache2go;
mod call_sites;
mod capacity;
mod claims;
mod compute;
mod contention;
mod events;
mod expiry;
mod fallbacks;
mod hit_ratio;
mod hits;
mod inits;
mod key_panics;
mod loading;
#[path = "../support/log.rs"]
mod log;
mod logs;
#[cfg(feature = "macros")]
mod memoized;
mod named;
mod own_task;
mod pins;
mod races;
mod reentry;
mod retain_keys;
mod revocation;
mod runtimes;
mod slow_sources;
mod support;
mod sync_calls;
mod table;
mod tags;
mod traces;
mod user_code;
