//! Tables that follow PostgreSQL. `docs/contributing/stored-format.md` describes the log.
//!
//! A trigger adds each changed row to a log, with its transaction's number. `NOTIFY` or a counter
//! row would make the user's commits take turns. A node's place in the log is a snapshot, which
//! says which transactions had ended.
//!
//! 1. A poll takes a new snapshot. If that is the one at which it last read the catalog, the tables
//!    are proved, and the poll is over.
//! 2. It reads the rows of the transactions that ended in between, and then the log's state. Every
//!    250 ms, and for `catch_up`, it also reads the table's `Shape` from the catalog.
//! 3. It drops what those rows outdate. It drops everything if the server, the run or the shape is
//!    another, or if the log was trimmed past its place.
//! 4. A poll that read the catalog proves the tables for 2.5 s from its start.
//!
//! A trigger that trimmed the log could make a serializable write fail. So only nodes trim, and the
//! triggers log only until a time that the nodes renew. That time is in a sequence, which a trigger
//! reads with no regard to its snapshot. A transaction that began before the run may have written
//! unlogged, so its end drops everything.
//!
//! The trigger reads its columns inside an exception block, and inserts outside it. A block that
//! writes would use up a transaction number for each row, and past 64 of those every snapshot on
//! the server slows down.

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
