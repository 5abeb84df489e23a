//! The calls that wait for a round trip, and the invalidations that wait for their repeat. It is
//! plain data: it sends nothing, and wakes nobody.
//!
//! 1. A round trip takes the calls of one `BatchQueue`. Those take turns, and so do tables within
//!    each.
//! 2. A key has at most one change lined up or in flight. Later ones wait in `KeyOrder`. Reads
//!    wait for no change.
//! 3. Every call that enters leaves through `Queue::end`, which answers it.

mod batch_queue;
mod calls;
mod key_order;
mod op;
mod pending;
mod repeats;
mod schedule;

pub(super) use batch_queue::RoundTrip;
pub(super) use calls::{Caller, Queue, TIMEOUTS_PER_WAIT};
pub(super) use op::{Delivery, Receipt};
pub(super) use pending::{Repeat, TargetKind, UnderWay};
