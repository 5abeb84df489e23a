//! Answers local misses: from the store, or else from a loader or a caller's closure, under a
//! lease.
//!
//! 1. `SharedTable::get` joins or claims a flight as any load does, with its `Node` as the source.
//!    A copy counts as a hit only while the node has proof that it hears of other nodes' writes.
//! 2. A `Fetch` asks the store for the key. A stored value lands as a copy.
//! 3. If there is none, the same call takes the key's lease, or learns that another node has it and
//!    asks again after a pause. The holder calls the loader, or asks the caller to run its init,
//!    and fills the store if its lease still stands. Then the answer lands.
//! 4. Every write to the store ends the key's lease, and its notice revokes the claims on other
//!    nodes. The claim comes before the store is asked, and the lease before the loader is, so no
//!    write can slip between.

mod ask;
mod fallback;
mod fill;
mod run;
mod task;

pub(super) use fallback::Fallback;
pub(super) use task::Fetch;
