//! The back end for PostgreSQL and CockroachDB.

mod arrays;
mod backend;
mod changes;
mod checkouts;
mod dialer;
mod fault;
mod floor;
mod follow;
mod index_tables;
mod indexed;
mod long_keys;
mod pages;
mod reads;
mod rescue;
mod schema;
mod sql;
mod state;
mod statements;
mod tls;
mod under_way;
mod upkeep;
mod url;

pub(crate) use dialer::{Dialer, SqlConnection};
pub(crate) use fault::describe;
pub(crate) use schema::{check_schema_name, quote};
pub(super) use state::Postgres;
