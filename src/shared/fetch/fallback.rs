//! What answers the keys that the store lacks.

use tokio::sync::oneshot;

use crate::load::{Handoff, Relay, TaskEnd, UserLoader};
use crate::sync::Mutex;

pub(crate) enum Fallback<K, V> {
    Loader(UserLoader<K, V>),
    /// The closure of an init or a `get_or_load`, which only its caller can call.
    Caller(CallerLink<V>),
}

/// The way to the caller, and what goes with its handoff.
type Unsent<V> = (oneshot::Sender<Handoff<V>>, TaskEnd<V>);

pub(crate) struct CallerLink<V> {
    /// It is used once.
    unsent: Mutex<Option<Unsent<V>>>,
    /// Dropping it tells the caller that the task has ended.
    task_end: Mutex<Option<oneshot::Sender<V>>>,
}

impl<K, V> Fallback<K, V> {
    /// Gives the caller's end too, which fails if the closure is not needed.
    pub(crate) fn to_caller() -> (Self, oneshot::Receiver<Handoff<V>>) {
        let (sender, handoff) = oneshot::channel();
        let (task_end, on_task_end) = oneshot::channel();
        let unsent = Mutex::new(Some((sender, on_task_end)));
        (Self::Caller(CallerLink { unsent, task_end: Mutex::new(Some(task_end)) }), handoff)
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

    /// Gives the caller its value as other nodes will read it.
    pub(super) fn give_back(&self, value: V) {
        let task_end = self.task_end.lock().take();
        _ = task_end.map(|task_end| task_end.send(value));
    }

    /// Tells the caller that its closure is not needed.
    pub(super) fn dismiss(&self) {
        self.unsent.lock().take();
    }
}
