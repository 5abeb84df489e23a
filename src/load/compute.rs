//! Runs a `compute` in its key's turn. It is a step in the chain of loads, so that a circle of
//! waits is seen as it closes.

use std::pin::pin;
use std::sync::Arc;

use scopeguard::{ScopeGuard, guard};
use tokio::sync::MutexGuard;

use super::chain::{Chain, Circle, Step};
use crate::catch_panic::catch_panic;
use crate::clock::{self, Waited, within};
use crate::engine::{Engine, Holder, KeyLock};
use crate::pace::cooperate;
use crate::{Change, ComputeError, Key, Value};

pub(crate) async fn compute<K: Key, V: Value, E, F>(
    engine: &Engine<K, V>,
    key: &K,
    decide: impl FnOnce(Option<V>) -> F,
) -> Result<Option<V>, ComputeError<E>>
where
    F: Future<Output = Result<Change<V>, E>>,
{
    cooperate().await;
    let lock = engine.key_lock(key);
    let _turn = match lock.turn.try_lock() {
        Ok(turn) => turn,
        Err(_) => wait_for_turn(engine, &lock).await.ok_or(ComputeError::Deadlock)?,
    };
    let step = Step::of_compute(Chain::current());
    let since = engine.clock.now();
    *lock.holder.lock() = Holder { since, step: Some(Arc::downgrade(&step) as _) };

    let unfinished = guard((), |()| _ = catch_panic(&engine.name, || engine.cancel_compute(key)));
    let bookmark = engine.bookmark_tags();
    let change = step.run(pin!(async { decide(engine.begin_compute(key)).await })).await;
    let result = engine.end_compute(key, change.map_err(ComputeError::Failed)?, bookmark.as_ref());
    ScopeGuard::into_inner(unfinished);
    result
}

/// `None` if the turn will never come, or one holder has kept this caller for `load_timeout`.
async fn wait_for_turn<'a, K: Key, V: Value>(
    engine: &Engine<K, V>,
    lock: &'a Arc<KeyLock>,
) -> Option<MutexGuard<'a, ()>> {
    let _wait = match Chain::current().wait_for_lock(lock) {
        Ok(wait) => Some(wait),
        Err(Circle::Direct) => return None,
        // The search has marked the key that the holder needs, so its batch will load that alone.
        Err(Circle::ThroughABatch) => None,
    };
    let (began, timeout) = (engine.clock.now(), clock::span(engine.loading.timeout));
    // A long queue that moves is no deadlock, so each holder gets the whole time.
    let time_left = || {
        let since = began.max(lock.holder.lock().since);
        clock::after(since, timeout).checked_sub(engine.clock.now()).filter(|left| *left > 0)
    };
    let mut turn = pin!(lock.turn.lock());
    loop {
        let left = if timeout == clock::NEVER { timeout } else { time_left()? };
        if let Waited::Done(turn) = within(left, turn.as_mut()).await {
            return Some(turn);
        }
    }
}
