//! Keeps a local table right while its entries can be invalidated from outside the process.
//!
//! Whoever hears of those invalidations hands them to the table's `Follower`, and keeps proving
//! that it has missed none. Nothing here knows of stores, leases or serde.

mod follower;
#[cfg(test)]
mod tests;

pub(crate) use follower::{Follower, Proof, UNPROVED_LIFE, drop_key};
