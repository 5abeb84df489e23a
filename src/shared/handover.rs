//! Calls a caller's closure only once its load is needed. The closure may borrow, so it cannot go
//! to the load's task.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use tokio::sync::oneshot;

use super::codec::Serde;
use super::fetch::{Fallback, Fetch};
use super::node::Node;
use crate::clock::Tick;
use crate::engine::{Flight, Guarantee, Terms};
use crate::load::{Job, Load, Source, TaskSource, UserLoader};
use crate::{Key, Value};

/// The store, with a caller's closure behind it. If the caller leaves before the store has
/// answered, as it does after a hit that starts a refresh, the closure is called then.
pub(super) struct Handover<'a, K, V, M: FnOnce() -> Load<V>> {
    pub(super) node: &'a Arc<Node<K, V>>,
    pub(super) make: Option<M>,
    pub(super) offer: Option<Box<Offer<V>>>,
}

pub(super) struct Offer<V> {
    flight: Arc<Flight<V>>,
    /// The loader sends on this when it is called.
    asked: futures::future::Fuse<oneshot::Receiver<()>>,
    give: oneshot::Sender<Load<V>>,
}

impl<K, V, M: FnOnce() -> Load<V>> Handover<'_, K, V, M> {
    fn hand_over(&mut self) {
        if let Some(offer) = self.offer.take().filter(|offer| !offer.flight.outcome.initialized()) {
            _ = self.make.take().map(|make| offer.give.send(make()));
        }
    }
}

impl<K: Key + Serde, V: Value, M: FnOnce() -> Load<V>> Source for Handover<'_, K, V, M> {
    fn terms(&self) -> Terms {
        Terms::of_task(Guarantee::Finds)
    }

    fn trusts_entries(&self, now: Tick) -> bool {
        self.node.trusts_entries(now)
    }

    fn drop_untrusted(&self) {
        self.node.drop_untrusted();
    }
}

impl<K: Key + Serde, V: Value + Serde, M: FnOnce() -> Load<V>> TaskSource<K, V>
    for Handover<'_, K, V, M>
{
    fn start(&mut self, job: Arc<Job<K, V>>) {
        let ((ask, asked), (give, given)) = (oneshot::channel(), oneshot::channel::<Load<V>>());
        let flight = job.claims[0].flight.clone();
        self.offer = Some(Box::new(Offer { flight, asked: asked.fuse(), give }));
        let load = async {
            _ = ask.send(());
            given.await?.await
        };
        Fetch::start(self.node, job, Some(Fallback::Loader(UserLoader::once(Some(load.boxed())))));
    }

    fn assist(&mut self, cx: &mut Context<'_>) {
        let asked = self.offer.as_mut().map(|offer| offer.asked.poll_unpin(cx));
        if asked == Some(Poll::Ready(Ok(()))) {
            self.hand_over();
        }
    }
}

impl<K, V, M: FnOnce() -> Load<V>> Drop for Handover<'_, K, V, M> {
    fn drop(&mut self) {
        self.hand_over();
    }
}
