//! Calls a caller's closure only once its load is needed. The closure may borrow, so it cannot go
//! to the load's task.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::oneshot;

use super::codec::Serde;
use super::fetch::{Fallback, Fetch};
use super::node::Node;
use crate::clock::Tick;
use crate::engine::{Distrust, Flight, Guarantee, Terms};
use crate::load::{Job, Load, Source, TaskSource, UserLoader};
use crate::sync::Mutex;
use crate::{Key, Value};

/// A caller that takes longer to make its load may never be polled again, and loses its turn.
const PATIENCE: Duration = Duration::from_millis(100);

/// The store, with a caller's closure behind it. If the caller leaves before the store has
/// answered, as it does after a hit that starts a refresh, the closure is called then.
pub(super) struct Handover<'a, K, V, M: FnOnce() -> Load<V>> {
    node: &'a Arc<Node<K, V>>,
    make: Option<M>,
    offer: Option<Box<Offer<V>>>,
}

/// The caller's end of a `Promise`.
struct Offer<V> {
    flight: Arc<Flight<V>>,
    asked: futures::future::Fuse<oneshot::Receiver<()>>,
    give: Option<oneshot::Sender<Load<V>>>,
    /// It was made just as the task gave up. The lock only makes it `Sync`.
    too_late: Mutex<Option<Load<V>>>,
}

/// A load that its caller will make when asked.
pub(super) struct Promise<V> {
    ask: oneshot::Sender<()>,
    given: oneshot::Receiver<Load<V>>,
}

impl<V> Promise<V> {
    pub(super) async fn redeem(mut self) -> Option<Load<V>> {
        _ = self.ask.send(());
        if let Ok(given) = tokio::time::timeout(PATIENCE, &mut self.given).await {
            return given.ok();
        }
        self.given.close();
        self.given.try_recv().ok()
    }
}

impl<'a, K, V, M: FnOnce() -> Load<V>> Handover<'a, K, V, M> {
    pub(super) fn new(node: &'a Arc<Node<K, V>>, make: M) -> Self {
        Self { node, make: Some(make), offer: None }
    }

    fn hand_over(&mut self) {
        if let Some(offer) = self.offer.as_mut().filter(|offer| !offer.flight.outcome.initialized())
            && let Some((give, make)) = offer.give.take().zip(self.make.take())
        {
            *offer.too_late.lock() = give.send(make()).err();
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

    fn distrust(&self) -> Option<Distrust> {
        self.node.distrust()
    }
}

impl<K: Key + Serde, V: Value + Serde, M: FnOnce() -> Load<V>> TaskSource<K, V>
    for Handover<'_, K, V, M>
{
    fn start(&mut self, job: Arc<Job<K, V>>) {
        // A caller that has lost its turn once makes its load first, and so cannot lose another.
        if let Some(offer) = self.offer.take() {
            let load = offer.too_late.lock().take().or_else(|| self.make.take().map(|make| make()));
            return Fetch::start(self.node, job, Some(Fallback::Loader(UserLoader::once(load))));
        }
        let ((ask, asked), (give, given)) = (oneshot::channel(), oneshot::channel());
        let (flight, too_late) = (job.claims[0].flight.clone(), Mutex::default());
        self.offer =
            Some(Box::new(Offer { flight, asked: asked.fuse(), give: Some(give), too_late }));
        let promise = Mutex::new(Some(Promise { ask, given }));
        Fetch::start(self.node, job, Some(Fallback::Promised(promise)));
    }

    fn can_start_again(&self) -> bool {
        self.make.is_some()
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
