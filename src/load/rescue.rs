//! Loads a key again by itself, when its batch may be waiting for it.
//!
//! A batch loader may read its own table from a task that it spawns. That task has no chain, so it
//! joins the batch like any other caller, and the two wait for each other. Nothing tells this from
//! a slow source but trying: if the key alone comes back while the batch does not, more may follow.
//! So a source that is only slow gets one more query for each second that a batch takes.

use std::convert::Infallible;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, sleep_until};

use super::call::CallTurn;
use super::query::{Part, deliver, query_again};
use crate::{Key, Value};

/// Once a batch is overdue, it looks for new callers this often in each span of patience.
const LOOKS: u32 = 16;

/// Runs `load`, which loads `batch`.
pub(super) async fn with_rescue<K: Key, V: Value, T>(
    batch: &[Part<'_, K, V>],
    turn: Option<&CallTurn<K, V>>,
    load: impl Future<Output = T>,
) -> T {
    // Those who joined earlier cannot be the loader's own tasks.
    for part in batch {
        part.claims().for_each(|claim| claim.flight.is_joined.store(false, SeqCst));
    }
    let engine = batch[0].call.job.engine().upgrade();
    let patience = engine.map_or(Duration::MAX, |engine| engine.stalls.patience);
    tokio::select! {
        biased;
        loaded = load => loaded,
        never = rescue(batch, turn, patience) => match never {},
    }
}

async fn rescue<K: Key, V: Value>(
    batch: &[Part<'_, K, V>],
    turn: Option<&CallTurn<K, V>>,
    patience: Duration,
) -> Infallible {
    let began = Instant::now();
    sleep(patience).await;
    let mut left = Vec::from_iter(batch.iter().flat_map(|part| part.single_keys()));
    let (mut joined, mut running, mut rescued) = (Vec::new(), FuturesUnordered::new(), 0);
    let mut next_look = Instant::now();
    loop {
        if next_look <= Instant::now() {
            joined.extend(left.extract_if(.., |key| is_joined(*key)));
            next_look = Instant::now() + patience / LOOKS;
        }
        let at_once = rescued + began.elapsed().div_duration_f64(patience) as usize;
        while running.len() < at_once
            && let Some(&key) = joined.last()
        {
            // It keeps to `max_concurrent_loads`, unless its batch need not.
            let own_turn = turn.and_then(CallTurn::another);
            if turn.is_some() && own_turn.is_none() {
                break;
            }
            joined.pop();
            if !key.is_delivered() {
                running.push(load_alone(key, own_turn));
            }
        }
        tokio::select! {
            biased;
            Some(is_loaded) = running.next() => rescued += usize::from(is_loaded),
            () = sleep_until(next_look) => {}
        }
    }
}

fn is_joined<K: Key, V: Value>(key: Part<'_, K, V>) -> bool {
    key.claims().any(|claim| claim.flight.is_joined.load(SeqCst)) && !key.is_delivered()
}

/// Says whether the source answered.
async fn load_alone<K: Key, V: Value>(key: Part<'_, K, V>, turn: Option<CallTurn<K, V>>) -> bool {
    let loaded = query_again(&[key]).await;
    drop(turn);
    let is_loaded = loaded.is_ok();
    if !is_loaded {
        // A busy source may refuse this query and still answer the batch.
        sleep(key.call.job.time_left() / 2).await;
    }
    deliver(&[key], loaded).await;
    is_loaded
}
