//! The store, with a caller's closure behind it: a `get_or_load` or an init.
//!
//! The closure may borrow, so it cannot go to the task that asks the store and holds the lease.
//! That task sends its caller a `Handoff` if the store lacks the key.

use std::marker::PhantomData;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use futures::FutureExt;
use tokio::sync::oneshot;

use super::fetch::{Fallback, Fetch};
use super::node::Node;
use crate::engine::{Engine, Guarantee, Runner, Terms};
use crate::load::{
    Dispatcher, Handoff, InitSource, Job, Lead, Load, LoadClaim, Purpose, Source, TaskSource,
    UserLoader,
};
use crate::store::codec::Serde;
use crate::{Key, Value};

/// `C` is an `InitClosure` or a `LoadClosure`.
pub(super) struct Handover<'a, K, V, C> {
    node: &'a Arc<Node<K, V>>,
    closure: C,
}

trait HasTerms {
    fn terms() -> Terms;
}

impl<K: Key + Serde, V: Value, C: HasTerms> Source for Handover<'_, K, V, C> {
    fn terms(&self) -> Terms {
        C::terms()
    }
}

/// An init that fails with `E`. Its reader keeps it and runs it.
pub(super) struct InitClosure<E>(PhantomData<fn() -> E>);

impl<E: 'static> HasTerms for InitClosure<E> {
    fn terms() -> Terms {
        Terms::of_init::<E>(Runner::Caller)
    }
}

impl<'a, K, V, E> Handover<'a, K, V, InitClosure<E>> {
    pub(super) fn for_init(node: &'a Arc<Node<K, V>>) -> Self {
        Self { node, closure: InitClosure(PhantomData) }
    }
}

impl<K: Key + Serde, V: Value + Serde, E: 'static> InitSource<K, V>
    for Handover<'_, K, V, InitClosure<E>>
{
    fn lead(&self, engine: &Engine<K, V>, claim: LoadClaim<K, V>, purpose: Purpose) -> Lead<K, V> {
        let (fallback, handoff) = Fallback::to_caller();
        if let Some(job) = Job::new(engine, [claim], purpose) {
            Fetch::start(self.node, job, Some(fallback));
        }
        Lead::Task(handoff)
    }
}

/// Makes a load that runs in a task. If the caller leaves before the store has answered, as it does
/// after a hit that starts a refresh, the closure is called then.
pub(super) struct LoadClosure<K: Key, V: Value, M: FnOnce() -> Load<V>> {
    make: Option<M>,
    /// Boxed, so that a hit's future stays small.
    offer: Option<Box<Offer<K, V>>>,
    has_offered: bool,
}

/// A job whose task may yet ask for the load.
struct Offer<K: Key, V: Value> {
    /// Weak, so that its claim ends with its task even if the caller is never polled again.
    job: Weak<Job<K, V>>,
    dispatcher: Dispatcher<K, V>,
    handoff: oneshot::Receiver<Handoff<V>>,
}

impl<K: Key, V: Value> Offer<K, V> {
    /// `make` is not called if the task has given up waiting.
    fn answer(&self, handoff: Handoff<V>, make: impl FnOnce() -> Option<Load<V>>) {
        if let Some(job) = self.job.upgrade()
            && handoff.taken.send(()).is_ok()
        {
            let loader = UserLoader::once(make());
            self.dispatcher.dispatch(&job, &[0], &loader, Some(&handoff.relay));
        }
    }
}

impl<K: Key, V: Value, M: FnOnce() -> Load<V>> HasTerms for LoadClosure<K, V, M> {
    fn terms() -> Terms {
        Terms::of_task(Guarantee::Finds)
    }
}

impl<'a, K: Key, V: Value, M: FnOnce() -> Load<V>> Handover<'a, K, V, LoadClosure<K, V, M>> {
    pub(super) fn for_load(node: &'a Arc<Node<K, V>>, make: M) -> Self {
        Self { node, closure: LoadClosure { make: Some(make), offer: None, has_offered: false } }
    }
}

impl<K: Key + Serde, V: Value + Serde, M: FnOnce() -> Load<V>> TaskSource<K, V>
    for Handover<'_, K, V, LoadClosure<K, V, M>>
{
    fn start(&mut self, _: &Engine<K, V>, job: Arc<Job<K, V>>) {
        let closure = &mut self.closure;
        // A caller that was too slow once makes its load first, and so cannot be too slow again.
        if std::mem::replace(&mut closure.has_offered, true) {
            closure.offer = None;
            let loader = UserLoader::once(closure.make.take().map(|make| make()));
            return Fetch::start(self.node, job, Some(Fallback::Loader(loader)));
        }
        let (fallback, handoff) = Fallback::to_caller();
        let dispatcher = self.node.dispatcher.clone();
        closure.offer = Some(Box::new(Offer { job: Arc::downgrade(&job), dispatcher, handoff }));
        Fetch::start(self.node, job, Some(fallback));
    }

    fn can_start_again(&self) -> bool {
        self.closure.make.is_some()
    }

    fn assist(&mut self, cx: &mut Context<'_>) {
        let closure = &mut self.closure;
        if let Some(offer) = &mut closure.offer
            && let Poll::Ready(handoff) = offer.handoff.poll_unpin(cx)
        {
            if let Ok(handoff) = handoff {
                offer.answer(handoff, || closure.make.take().map(|make| make()));
            }
            closure.offer = None;
        }
    }
}

impl<K: Key, V: Value, M: FnOnce() -> Load<V>> Drop for LoadClosure<K, V, M> {
    fn drop(&mut self) {
        let Some(mut offer) = self.offer.take() else { return };
        let Some(job) = offer.job.upgrade() else { return };
        if job.claims[0].flight.outcome.initialized() {
            return;
        }
        let load = self.make.take().map(|make| make());
        job.spawn(async move {
            if let Ok(handoff) = (&mut offer.handoff).await {
                offer.answer(handoff, || load);
            }
        });
    }
}
