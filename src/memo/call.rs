//! One call of a memoized function: a lookup, and on a miss an init that keeps its own error.

use std::future::ready;
use std::hash::Hash;
use std::marker::PhantomData;
use std::pin::Pin;

use futures::FutureExt;

use super::arguments::KeyArguments;
use super::returned::{Hit, Returned};
use super::tables::{LocalTable, MemoTable, MissedTable};
use crate::engine::{Engine, Runner, Terms};
use crate::hash::Query;
use crate::load::{Init, InitSource, Lead, LoadClaim, OwnError, Purpose, Reader, Source};
use crate::pace::cooperate_briefly;
use crate::{Key, Value};

/// Lets other tasks run now and then, as a `get` does.
#[inline(always)]
pub fn cooperate() -> impl Future<Output = ()> {
    cooperate_briefly()
}

#[derive(Clone, Copy, Hash)]
struct AsKey<A>(A);

impl<K, A: KeyArguments<K>> Query<K> for AsKey<A> {
    #[inline(always)]
    fn is(self, key: &K) -> bool {
        self.0.are(key)
    }
}

type HitOrMiss<K, V> = Result<Hit<V>, Miss<K, V>>;

/// The cached value, unless there is none or it is due for a refresh.
#[inline(always)]
pub fn look_up<T: MemoTable>(
    table: &T,
    arguments: impl KeyArguments<T::Key>,
) -> HitOrMiss<T::Key, T::Value> {
    let engine = &*table.in_memory().engine;
    let found = engine
        .access(AsKey(arguments), |slot, now| (slot.value(), engine.wants_refresh(slot, now)));
    match found {
        Some((value, false)) => Ok(Hit(value)),
        old => Err(Miss::new(table, arguments, old.map(|(old, _)| old))),
    }
}

/// A `look_up` for a function that is not async.
#[inline(always)]
pub fn look_up_sync<T: LocalTable>(
    table: &T,
    arguments: impl KeyArguments<T::Key>,
) -> HitOrMiss<T::Key, T::Value> {
    look_up(table, arguments)
}

/// A call that may have to run the function's body.
pub struct Miss<K, V> {
    table: MissedTable<K, V>,
    key: K,
    old: Option<V>,
}

impl<K: Key, V: Value> Miss<K, V> {
    #[inline(never)]
    fn new(
        table: &impl MemoTable<Key = K, Value = V>,
        arguments: impl KeyArguments<K>,
        old: Option<V>,
    ) -> Self {
        Self { table: table.missed(), key: arguments.to_key(), old }
    }

    /// It is boxed, so that a hit's future stays small and the function may call itself.
    pub fn run<R: Returned<V>, F: Future<Output = R>>(
        self,
        body: impl FnOnce() -> F,
    ) -> Pin<Box<impl Future<Output = R>>> {
        Box::pin(async move {
            let Self { table, key, old } = self;
            let init = || async { body().await.into_result() };
            let reader = Reader::new(&table.engine, &table);
            R::from_result(reader.renew_with_own_error(key, old, init).await)
        })
    }

    /// A `run` for a function that is not async.
    pub fn run_sync<R: Returned<V>>(self, body: impl FnOnce() -> R) -> R {
        let reader = Reader::new(&self.table.engine, Init::<OwnError, true>(PhantomData));
        let init = || ready(body().into_result());
        let renewal = reader.renew_with_own_error(self.key, self.old, init).now_or_never();
        R::from_result(renewal.expect("a sync read blocks where an async one is pending"))
    }
}

impl<K, V> Source for &MissedTable<K, V> {
    fn terms(&self) -> Terms {
        Terms::of_init::<OwnError>(Runner::Caller)
    }
}

impl<K: Key, V: Value> InitSource<K, V> for &MissedTable<K, V> {
    fn lead(&self, engine: &Engine<K, V>, claim: LoadClaim<K, V>, purpose: Purpose) -> Lead<K, V> {
        match self.store.clone() {
            Some(store) => store.lead(engine, claim, purpose),
            None => Lead::Caller(claim),
        }
    }
}
