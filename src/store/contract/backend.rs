//! What a server's back end does: it speaks the protocol, and says what went wrong.

use std::convert::Infallible;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;
use tokio::time::Instant;

use super::batch::{Answers, Batch};
use super::fault::{Fault, Reply};
use super::liveness::Liveness;

/// How often a feed is proved.
pub(crate) const HEARTBEAT: Duration = Duration::from_millis(500);
/// How long a proof lasts, from when it was asked for.
pub(crate) const PROOF_LIFE: Duration = Duration::from_millis(2_500);

#[async_trait]
pub(crate) trait Backend: Send + Sync + 'static {
    type Connection: Send;

    /// Whether an `Increment` can win.
    const CAN_ADD: bool = false;

    fn width(&self) -> Width;

    fn liveness(&self) -> &Liveness;

    /// A connection for one round trip. One that is new has been answered, and `liveness` has
    /// been told if its server is no primary.
    async fn connection(&self, priority: Priority) -> Reply<Self::Connection>;

    /// The server must refuse a change, a clear or a purge that reaches it after the deadline.
    async fn send(&self, on: Self::Connection, outgoing: Outgoing<'_>) -> Reply<Answers>;

    /// Makes later calls use new connections, which go to wherever the address points now.
    fn recycle(&self);

    /// What to check if the very first connection fails like this.
    fn first_remedy(&self, _: &Fault) -> Option<&'static str> {
        None
    }

    /// Runs after the first connection, until it has succeeded once.
    async fn prepare(&self) -> Reply<()> {
        Ok(())
    }

    /// Passes on notices and proofs, until some notice may have been missed.
    async fn follow(&self, session: &mut Session<'_>) -> Reply<Infallible>;

    /// Runs for as long as it has work and the store is open.
    async fn upkeep(&self);

    /// Runs when the store closes, after its last call.
    async fn finish(&self) {}
}

/// What one round trip sends.
pub(crate) struct Outgoing<'a> {
    pub(crate) batch: Batch<'a>,
    /// When the node stops waiting for the answers.
    pub(crate) deadline: Instant,
    /// It is one request, so large that it would hold up others on its connection.
    pub(crate) is_large: bool,
}

/// Takes a notice. The work that it gives back must end before the next notice or proof.
pub(crate) type Deliver<'a> = &'a (dyn Fn(&[u8]) -> Option<BoxFuture<'static, ()>> + Sync);

/// What a back end follows the feed with.
pub(crate) struct Session<'a> {
    pub(crate) connect_limit: Duration,
    pub(crate) deliver: Deliver<'a>,
    /// Takes a moment before which every notice has been delivered, by a primary.
    pub(crate) prove: &'a mut (dyn FnMut(Instant) -> Reply<()> + Send),
}

/// How many round trips of normal priority may run at once.
#[derive(Clone, Copy)]
pub(crate) struct Width {
    pub(crate) round_trips: usize,
    /// How many of them may be changes.
    pub(crate) changes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Priority {
    Normal,
    /// Renewals and releases of leases and checkouts, which must not wait behind other calls.
    Urgent,
}
