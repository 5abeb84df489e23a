//! Tables that follow PostgreSQL. A trigger logs the rows that change, and each node polls the log.
//!
//! `docs/fleet-design.md` has the reasons for this design, and `docs/stored-format.md` the log's.

mod answers;
mod builder;
mod changes;
mod common;
mod dependent;
mod follow;
mod handle;
mod log;
mod names;
mod poller;
mod row;
mod scripts;
mod setup;
mod shape;
mod snapshot;
mod upkeep;
mod watch;

pub use builder::DatabaseBuilder;
pub use handle::{Database, Rows};
pub use row::{Outdated, Row};
