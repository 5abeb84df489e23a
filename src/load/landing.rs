//! Where the answer of a load that runs in its caller goes.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::{LoadClaim, Relay, Relayed};
use crate::clock::Tick;
use crate::engine::{Engine, Flight};
use crate::{Error, Expiry, Key, Value};

/// Gets the caller's value as other nodes will read it. Its sender is dropped with the task.
pub(crate) type TaskEnd<V> = oneshot::Receiver<V>;

/// Dropping it unanswered lets a waiter take over.
pub(super) enum Landing<K: Key, V: Value> {
    Claim(LoadClaim<K, V>),
    /// A task has the claim, and takes the answer to a store first.
    Relay(Relay<V>, Arc<Flight<V>>, TaskEnd<V>),
}

impl<K: Key, V: Value> Landing<K, V> {
    pub(super) fn flight(&self) -> &Arc<Flight<V>> {
        match self {
            Self::Claim(claim) => &claim.flight,
            Self::Relay(_, flight, _) => flight,
        }
    }

    /// When the load began, for one that is about to run.
    pub(super) fn started(&self, engine: &Engine<K, V>) -> Tick {
        match self {
            Self::Claim(claim) => claim.flight.led_since(),
            // Asking the store was no part of the load.
            Self::Relay(..) => engine.clock.now(),
        }
    }

    pub(super) fn send(
        self,
        engine: &Engine<K, V>,
        answer: Result<V, Error>,
        expiry: Expiry,
    ) -> Sent<V> {
        match (self, answer) {
            (Self::Claim(claim), Ok(value)) => claim.land_in(engine, Ok(Some(value)), None, expiry),
            (Self::Claim(claim), Err(error)) => claim.fail(error),
            (Self::Relay(relay, _, task_end), answer) => {
                _ = relay.unbounded_send(Relayed { position: 0, answer: answer.map(Some), expiry });
                return Sent(Some(task_end));
            }
        }
        Sent(None)
    }
}

/// An answer that lands whether or not its caller waits for that.
pub(super) struct Sent<V>(Option<TaskEnd<V>>);

impl<V> Sent<V> {
    /// Gives the value that the caller is to return, if that may differ from the one that it sent.
    pub(super) async fn landed(self) -> Option<V> {
        self.0?.await.ok()
    }
}
