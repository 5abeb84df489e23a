//! The in-memory tables, through the public API.

mod backlog;
mod cache2go;
mod capacity;
mod contention;
mod events;
mod expiry;
mod fallbacks;
mod hit_ratio;
mod key_panics;
mod loading;
mod logs;
mod named;
mod races;
mod revocation;
mod runtimes;
mod support;
mod table;
mod traces;
mod user_code;
