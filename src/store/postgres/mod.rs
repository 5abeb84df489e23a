//! The back end for PostgreSQL and CockroachDB.

mod arrays;
mod backend;
mod changes;
mod checkouts;
mod dialer;
mod fault;
mod follow;
mod index_tables;
mod indexed;
mod pages;
mod reads;
mod schema;
mod sql;
mod state;
mod statements;
mod tls;
mod upkeep;
mod url;
mod verifier;

pub(super) use state::Postgres;
