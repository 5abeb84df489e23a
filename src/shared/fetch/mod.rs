//! Answers local misses: from the store, or else from a loader or a caller's closure, under a
//! lease.

mod ask;
mod fallback;
mod fill;
mod run;
mod task;

pub(super) use fallback::Fallback;
pub(super) use task::Fetch;
