//! The way from a hit to an answer, for every read that has a source.

use std::borrow::Borrow;
use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::mem::take;
use std::sync::atomic::Ordering::SeqCst;

use foldhash::fast::RandomState;

use super::seeker::Seeker;
use super::waiter::Waiter;
use super::{Answer, Job, LoadClaim, Purpose, Source, TaskSource};
use crate::engine::{Engine, Failure, Flight, Guarantee, Outcome, Slot};
use crate::hash::Query;
use crate::pace::{cooperate, cooperate_briefly};
use crate::stats::Counter;
use crate::{Error, ErrorKind, Key, Value};

/// Keys that `read_many` handles between yields.
const KEYS_PER_YIELD: usize = 1_024;

pub(crate) struct Reader<'a, K, V, S> {
    pub(super) engine: &'a Engine<K, V>,
    pub(super) source: S,
}

impl<'a, K: Key, V: Value, S: Source> Reader<'a, K, V, S> {
    pub(crate) fn new(engine: &'a Engine<K, V>, source: S) -> Self {
        Self { engine, source }
    }

    /// Gives the live entry, and whether to try to refresh it.
    #[inline(always)]
    pub(super) fn hit<R>(
        &self,
        key: impl Query<K>,
        view: impl Fn(&Slot<V>) -> R,
    ) -> Option<(R, bool)> {
        let Self { engine, source } = self;
        engine.access(key, |slot, now| {
            let is_due =
                engine.wants_refresh(slot, now) && source.terms().guarantee > Guarantee::Looks;
            (view(slot), is_due)
        })
    }

    pub(super) fn seeker(&self) -> Seeker {
        Seeker::new(self.source.terms(), self.engine.tag_mark())
    }

    /// A caller that has a loader, or that an overloaded store refused, takes a stale value.
    pub(super) fn answer<R>(
        &self,
        flight: &Flight<V>,
        outcome: &Outcome<V>,
        view: impl Fn(&Slot<V>) -> R,
    ) -> Answer<R> {
        if flight.is_from_store.load(SeqCst) {
            self.engine.counters.add(Counter::StoreServed, 1);
        }
        match outcome {
            Ok(found) => Ok(found.as_ref().map(view)),
            Err(Failure { stale: Some(slot), error, .. })
                if self.source.terms().guarantee > Guarantee::Looks
                    || error.kind() == ErrorKind::Overloaded =>
            {
                self.engine.counters.add(Counter::StaleServed, 1);
                Ok(Some(view(slot)))
            }
            Err(Failure { error, .. }) => Err(error.clone()),
        }
    }
}

impl<'a, K: Key, V: Value, S: TaskSource<K, V>> Reader<'a, K, V, S> {
    /// `view` copies what the caller wants of the entry.
    #[expect(clippy::manual_async_fn, reason = "an `async fn` would hold its arguments twice")]
    #[inline]
    pub(crate) fn read<Q, R>(
        mut self,
        key: &Q,
        view: impl Fn(&Slot<V>) -> R,
    ) -> impl Future<Output = Answer<R>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        async move {
            cooperate_briefly().await;
            let Some((found, wants_refresh)) = self.hit(key, &view) else {
                // Boxed, so that a hit's future stays small.
                return Box::pin(self.miss(move || key.to_owned().into(), view)).await;
            };
            if wants_refresh {
                self.refresh([key.to_owned().into()], false);
            }
            Ok(Some(found))
        }
    }

    fn miss<R>(
        &mut self,
        key: impl Fn() -> K,
        view: impl Fn(&Slot<V>) -> R,
    ) -> impl Future<Output = Answer<R>> {
        let mut seeker = self.seeker();
        async move {
            loop {
                let mut waiter = self.join_or_start_one(key(), &seeker);
                waiter.wait(|cx| self.source.assist(cx)).await;
                if let Some(outcome) = self.outcome_of(&waiter, &mut seeker) {
                    if !waiter.has_joined
                        && waiter.flight.wants_refresh.load(SeqCst)
                        && self.source.can_start_again()
                    {
                        self.refresh([key()], true);
                    }
                    return self.answer(&waiter.flight, outcome, view);
                }
            }
        }
    }

    fn join_or_start_one(&mut self, key: K, seeker: &Seeker) -> Waiter<'a, K, V> {
        let (waiter, claim) = Waiter::join_or_claim(self.engine, key, seeker);
        self.start(claim, Purpose::Miss);
        waiter
    }

    /// `None` if the caller is to ask the table again.
    fn outcome_of<'w>(
        &self,
        waiter: &'w Waiter<'a, K, V>,
        seeker: &mut Seeker,
    ) -> Option<&'w Outcome<V>> {
        match waiter.flight.outcome.get()? {
            Err(failure) if failure.is_given_up => None,
            outcome if !waiter.has_joined && !self.source.can_start_again() => Some(outcome),
            _ => waiter.outcome_for(seeker),
        }
    }

    /// Loads the key now, whatever the table knows of it. No stale value stands in.
    pub(crate) async fn reload(mut self, key: K) -> Answer<V> {
        let telling = self.engine.will_tell_of(&key);
        let (mut waiter, claim) = Waiter::claim_anew(self.engine, key, self.source.terms());
        self.start(claim, Purpose::Miss);
        drop(telling);
        waiter.wait(|_| {}).await;
        let outcome = waiter.flight.outcome.wait().await.as_ref();
        Ok(outcome.map_err(|failure| failure.error.clone())?.as_ref().map(Slot::value))
    }

    /// A `read` of many keys, whose claims share jobs.
    pub(crate) async fn read_many(mut self, keys: Vec<K>) -> Result<HashMap<K, V>, Error> {
        cooperate().await;
        let (seeker, mut found) = (self.seeker(), HashMap::with_capacity(keys.len()));
        let (mut missed, mut old, mut waiters) = (Vec::new(), Vec::new(), Vec::new());
        let mut seen = HashSet::with_capacity_and_hasher(keys.len(), RandomState::default());
        for (key, count) in keys.iter().zip(1..) {
            match seen.insert(key).then(|| self.hit(key, Slot::value)) {
                Some(Some((value, wants_refresh))) => {
                    found.insert(key.clone(), value);
                    old.extend(wants_refresh.then(|| key.clone()));
                }
                Some(None) => missed.push((key, seeker)),
                None => {}
            }
            if count == keys.len() || count % KEYS_PER_YIELD == 0 && !self.source.is_batched() {
                self.join_or_start(&mut missed, &mut waiters);
                self.refresh(old.drain(..), false);
            }
            yield_after(count).await;
        }
        // Every load is awaited, so that the rest are cached by the time that one key fails.
        let mut failure = None;
        while !waiters.is_empty() {
            for ((key, mut seeker, mut waiter), count) in take(&mut waiters).into_iter().zip(1..) {
                waiter.wait(|_| {}).await;
                let outcome = waiter.outcome_for(&mut seeker);
                match outcome.map(|outcome| self.answer(&waiter.flight, outcome, Slot::value)) {
                    Some(Ok(value)) => found.extend(value.map(|value| (key.clone(), value))),
                    Some(Err(error)) => _ = failure.get_or_insert(error),
                    None => missed.push((key, seeker)),
                }
                yield_after(count).await;
            }
            self.join_or_start(&mut missed, &mut waiters);
        }
        failure.map_or(Ok(found), Err)
    }

    /// Claims start in the poll that stakes them, since the caller may never poll again.
    fn join_or_start<'k>(
        &mut self,
        missed: &mut Vec<(&'k K, Seeker)>,
        waiters: &mut Vec<(&'k K, Seeker, Waiter<'a, K, V>)>,
    ) {
        let claims = missed.drain(..).filter_map(|(key, seeker)| {
            let (waiter, claim) = Waiter::join_or_claim(self.engine, key.clone(), &seeker);
            waiters.push((key, seeker, waiter));
            claim
        });
        self.start(claims, Purpose::Miss);
    }

    /// Starts background loads of those `keys` that need one: see `LoadClaim::for_refresh`.
    #[cold]
    pub(crate) fn refresh(&mut self, keys: impl IntoIterator<Item = K>, are_old: bool) {
        let (engine, terms) = (self.engine, self.source.terms());
        let claims =
            keys.into_iter().filter_map(|key| LoadClaim::for_refresh(engine, key, terms, are_old));
        self.start(claims, Purpose::Refresh);
    }

    fn start(&mut self, claims: impl IntoIterator<Item = LoadClaim<K, V>>, purpose: Purpose) {
        if let Some(job) = Job::new(self.engine, claims, purpose) {
            self.source.start(self.engine, job);
        }
    }
}

/// For the answer of a source that guarantees `Finds`.
pub(crate) fn found<V>(answer: Answer<V>) -> Result<V, Error> {
    answer?.ok_or_else(|| Error::new(ErrorKind::Loader, "the load gave no value"))
}

async fn yield_after(keys: usize) {
    if keys.is_multiple_of(KEYS_PER_YIELD) {
        tokio::task::yield_now().await;
    }
}
