//! Calls of a loader: each queues by itself, and those that start together make one batch.

use std::sync::Arc;

use futures::channel::mpsc::UnboundedSender;
use smallvec::SmallVec;

use super::queue::Turn;
use super::{Answer, Job, UserLoader};
use crate::tasks::Watchdog;
use crate::{Expiry, Key, Value};

/// Takes answers to the task that is to store them elsewhere before they land.
pub(crate) type Relay<V> = UnboundedSender<Relayed<V>>;

#[cfg_attr(not(feature = "shared"), expect(dead_code))]
pub(crate) struct Relayed<V> {
    /// Its claim's place in the job.
    pub(crate) position: usize,
    pub(crate) answer: Answer<V>,
    pub(crate) expiry: Expiry,
}

/// A turn in a queue of calls. They are boxed, since the nodes of its maps are often half empty.
pub(super) type CallTurn<K, V> = Turn<Box<Call<K, V>>>;

/// What one job asks of a loader at once.
pub(crate) struct Call<K: Key, V: Value> {
    pub(super) job: Arc<Job<K, V>>,
    pub(super) positions: SmallVec<[usize; 1]>,
    pub(super) loader: UserLoader<K, V>,
    pub(super) relay: Option<Relay<V>>,
    pub(super) watchdog: Arc<Watchdog>,
    /// `max_concurrent_loads` made it wait.
    pub(super) is_held_back: bool,
}
