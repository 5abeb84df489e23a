//! Shared tables. One conformance suite runs on every store, and the servers are real.

#[cfg(all(feature = "redis", feature = "postgres"))]
mod cluster_bus;
mod conformance;
#[cfg(all(feature = "redis", feature = "postgres"))]
mod deployed;
#[cfg(all(feature = "redis", feature = "postgres"))]
mod faults;
mod fleet;
#[cfg(all(feature = "redis", feature = "postgres"))]
mod full_redis;
mod handles;
#[cfg(all(feature = "redis", feature = "postgres"))]
mod indexes;
mod late_answers;
mod link_keys;
#[cfg(all(feature = "redis", feature = "postgres"))]
mod link_wire;
#[path = "../support/log.rs"]
mod log;
mod logs;
mod memory;
#[cfg(all(feature = "redis", feature = "postgres"))]
mod migrations;
#[cfg(all(feature = "redis", feature = "postgres"))]
mod neighbours;
#[cfg(all(feature = "redis", feature = "postgres"))]
mod on_postgres;
#[cfg(all(feature = "redis", feature = "postgres"))]
mod on_redis;
#[cfg(all(feature = "redis", feature = "postgres"))]
#[path = "../support"]
mod servers {
    pub mod pgbouncer;
    pub mod postgres;
    pub mod process;
    #[expect(dead_code, reason = "the tests under strain use the rest")]
    pub mod proxy;
    pub mod redis;
    pub mod sentinel;
}
#[cfg(all(feature = "redis", feature = "postgres"))]
mod stored_format;
#[path = "../support/waiting.rs"]
mod waiting;
