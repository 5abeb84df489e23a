//! The back end for Redis, Valkey and Redis Cluster. An entry and its lease share one string key.

mod backend;
mod changes;
mod checkouts;
mod clear;
mod clocks;
mod cluster;
mod connection;
mod connector;
mod edits;
mod endpoints;
mod follow;
mod hub;
mod indexed;
mod log;
mod names;
mod node_connection;
mod prune;
mod pruner;
mod purge;
mod reads;
mod record;
mod scan;
mod script;
mod sentinel;
mod sets;
mod state;
mod survey;
mod url;
mod verbs;

pub(super) use state::Redis;
