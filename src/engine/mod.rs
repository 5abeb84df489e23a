//! The sync core of a table. Nothing here waits for a task.
//!
//! Lock order: a shard's entries, then its side data, then an outbox, a stripe of events or an
//! eviction lane. No thread holds two shards. Events are sent, values dropped and tasks woken
//! after unlocking.

#[cfg(test)]
mod audit;
mod bulk;
mod bytes;
mod compute;
mod effects;
mod flight;
mod invalidation;
mod key_locks;
mod key_state;
mod key_sweep;
mod peers;
mod reads;
mod settings;
mod shard;
mod slot;
mod state;
mod succession;
mod sweeps;
mod telling;
#[cfg(test)]
mod tests;
mod trust;
mod waiting_loads;
mod wipe;
mod writer;
mod writes;

pub use compute::{Change, ComputeError};
pub(crate) use flight::{Failure, Flight, Guarantee, Outcome, Runner, Terms};
pub(crate) use key_locks::{Holder, KeyLock};
pub(crate) use key_state::{KeyState, Retiming};
pub(crate) use peers::LinkScope;
#[cfg(feature = "shared")]
pub(crate) use peers::{Link, Peers};
pub(crate) use settings::Settings;
pub(crate) use slot::Slot;
pub(crate) use state::{Engine, Measured, Tether, invalidate_together};
#[cfg(feature = "shared")]
pub(crate) use trust::{FeedNews, FollowUp, Trust, TrustState};
pub(crate) use waiting_loads::WaitingLoads;
pub(crate) use writer::Writer;
