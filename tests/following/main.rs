//! Tables that follow PostgreSQL. Each test has a server of its own.

mod catalog;
mod commits;
mod connections;
mod keys;
#[path = "../support/log.rs"]
mod log;
mod rig;
#[allow(dead_code, reason = "other tests use the rest")]
#[path = "../support"]
mod servers {
    pub mod pair;
    pub mod pgbouncer;
    pub mod postgres;
    pub mod process;
    pub mod proxy;
    pub mod redis;
    pub mod site;
}
mod setup;
mod stored_format;
mod trimming;
#[path = "../support/waiting.rs"]
mod waiting;
mod writers;
