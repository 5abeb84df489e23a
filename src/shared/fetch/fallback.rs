//! What answers the keys that the store lacks.

use std::convert::Infallible;

use tokio::sync::oneshot;

use crate::load::{Handoff, Relay, TaskEnd, UserLoader};
use crate::sync::Mutex;

pub(crate) enum Fallback<K, V> {
    Loader(UserLoader<K, V>),
    /// The closure of an init or a `get_or_load`, which only its caller can call.
    Caller(CallerLink<V>),
}

pub(crate) struct CallerLink<V> {
    /// It is used once.
    unsent: Mutex<Option<(oneshot::Sender<Handoff<V>>, TaskEnd)>>,
    /// Dropping it tells the caller that the task has ended.
    _alive: oneshot::Sender<Infallible>,
}

impl<K, V> Fallback<K, V> {
    /// Gives the caller's end too, which fails if the closure is not needed.
    pub(crate) fn to_caller() -> (Self, oneshot::Receiver<Handoff<V>>) {
        let (sender, handoff) = oneshot::channel();
        let (_alive, task_end) = oneshot::channel();
        (Self::Caller(CallerLink { unsent: Mutex::new(Some((sender, task_end))), _alive }), handoff)
    }
}

impl<V> CallerLink<V> {
    /// Asks the caller to run its closure. What this gives hears when the caller begins to.
    pub(super) fn hand_off(&self, relay: &Relay<V>) -> Option<oneshot::Receiver<()>> {
        let (sender, task_end) = self.unsent.lock().take()?;
        let (taken, on_taken) = oneshot::channel();
        _ = sender.send(Handoff { relay: relay.clone(), taken, task_end });
        Some(on_taken)
    }

    /// Tells the caller that its closure is not needed.
    pub(super) fn dismiss(&self) {
        self.unsent.lock().take();
    }
}
