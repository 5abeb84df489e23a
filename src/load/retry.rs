//! Finds out whose key made a batch fail, so that nobody else gets that error.
//!
//! A few callers' keys are first tried by themselves, as *samples*. If the source answers none, it
//! is down, and nothing more is tried. Otherwise the rest is split in halves, again and again.

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;

use futures::{StreamExt, stream};

use super::call::CallTurn;
use super::outage::Outage;
use super::query::{CallerId, Part, deliver, query_again};
use crate::{Error, Key, Value};

/// The most queries that one failed batch runs at once.
const QUERIES_AT_ONCE: usize = 8;
/// The golden ratio's fraction. Its multiples spread samples evenly over any number of callers.
const SAMPLE_STRIDE: f64 = 0.618_033_988_75;

/// Parts that are to be tried in one query.
type Group<'a, K, V> = Vec<Part<'a, K, V>>;

/// Answers every key of a batch that has failed with `error`.
pub(super) async fn isolate<K: Key, V: Value>(
    batch: &[Part<'_, K, V>],
    error: Error,
    turn: Option<&CallTurn<K, V>>,
) {
    let mut parts = split_by_caller(batch);
    let Some(outage) = batch[0].call.loader.outage().filter(|_| parts.len() > 1) else {
        return fail(batch, error).await;
    };
    parts.retain(|part| !part.is_delivered());
    let mut suspects = vec![parts];
    let (mut source_answers, mut sampled) = (false, HashSet::new());
    while !suspects.is_empty() {
        if !source_answers
            && let Err(error) = sample(&mut suspects, &mut sampled, outage, turn).await
        {
            return deliver(&suspects.concat(), Err(error)).await;
        }
        let halves = halves(&suspects);
        suspects.clear();
        source_answers = false;
        for (group, result) in try_each(halves, turn).await {
            match result {
                Ok(()) => source_answers = true,
                Err(_) if group.len() > 1 => suspects.push(group),
                Err(_) => {}
            }
        }
    }
}

/// One part for each set of keys that may share an error. A caller's own keys may, unless another
/// waits for one of them, or `error_backoff` would give the error to later callers.
fn split_by_caller<'a, K: Key, V: Value>(batch: &[Part<'a, K, V>]) -> Group<'a, K, V> {
    let engine = batch[0].call.job.engine().upgrade();
    let remembers = engine.is_some_and(|engine| engine.loading.error_backoff != 0);
    let mut parts = Vec::new();
    for &part in batch {
        if remembers || part.claims().any(|claim| claim.flight.waiters.load(SeqCst) > 1) {
            parts.extend(part.single_keys());
        } else {
            parts.push(part);
        }
    }
    parts
}

fn halves<'a, K: Key, V: Value>(groups: &[Group<'a, K, V>]) -> Vec<Group<'a, K, V>> {
    let halves = groups.iter().flat_map(|group| group.chunks(group.len().div_ceil(2).max(1)));
    halves.map(Vec::from).collect()
}

/// Tries parts by themselves until one succeeds or none is left. If the source turns out to be
/// down, it gives an error that is about nobody's key.
///
/// Only a caller's first sample says anything of the source, since all its keys may be bad. So
/// callers that are not yet `sampled` go first.
async fn sample<K: Key, V: Value>(
    suspects: &mut [Group<'_, K, V>],
    sampled: &mut HashSet<CallerId>,
    outage: &Outage,
    turn: Option<&CallTurn<K, V>>,
) -> Result<(), Error> {
    let (among_repeats, mut spread) = (Outage::default(), 0.0);
    loop {
        let wanted = outage.samples_wanted()?;
        let are_repeats = suspects.iter().flatten().all(|part| sampled.contains(&part.caller()));
        let (outage, wanted) = match are_repeats {
            true => (&among_repeats, among_repeats.samples_wanted()?),
            false => (outage, wanted),
        };
        let mut samples = Vec::new();
        for _ in 0..wanted {
            spread = (spread + SAMPLE_STRIDE) % 1.0;
            let is_wanted = |caller| are_repeats || !sampled.contains(&caller);
            if let Some(part) = take_part(suspects, spread, is_wanted) {
                sampled.insert(part.caller());
                samples.push(vec![part]);
            }
        }
        let tried = try_each(samples, turn).await;
        if tried.is_empty() || tried.iter().any(|(_, result)| result.is_ok()) {
            return Ok(());
        }
        for (sample, result) in tried {
            if let Err(error) = result {
                outage.note_failure(error, sample[0].claims().map(|claim| claim.hash).collect());
            }
        }
    }
}

/// Takes the part that lies at `fraction` of the way through those of the wanted callers.
fn take_part<'a, K: Key, V: Value>(
    groups: &mut [Group<'a, K, V>],
    fraction: f64,
    is_wanted: impl Fn(CallerId) -> bool,
) -> Option<Part<'a, K, V>> {
    let mut places = Vec::new();
    for (group, parts) in groups.iter().enumerate() {
        let wanted = parts.iter().enumerate().filter(|(_, part)| is_wanted(part.caller()));
        places.extend(wanted.map(|(index, _)| (group, index)));
    }
    let &(group, index) = places.get((fraction * places.len() as f64) as usize)?;
    Some(groups[group].remove(index))
}

/// Runs as many queries at once as `max_concurrent_loads` has turns for.
async fn try_each<'a, K: Key, V: Value>(
    groups: Vec<Group<'a, K, V>>,
    turn: Option<&CallTurn<K, V>>,
) -> Vec<(Group<'a, K, V>, Result<(), Error>)> {
    let wanted = groups.len().clamp(1, QUERIES_AT_ONCE);
    let more_turns = Vec::from_iter((1..wanted).map_while(|_| turn?.another()));
    let at_once = if turn.is_some() { 1 + more_turns.len() } else { wanted };
    let mut tries = Vec::new();
    for group in groups {
        tries.push(try_group(group));
    }
    stream::iter(tries).buffer_unordered(at_once).collect().await
}

/// A group that fails is left unanswered, unless it is one caller's.
async fn try_group<'a, K: Key, V: Value>(
    group: Group<'a, K, V>,
) -> (Group<'a, K, V>, Result<(), Error>) {
    let loaded = query_again(&group).await;
    let result = loaded.as_ref().map(|_| ()).map_err(Error::clone);
    match loaded {
        Err(error) if group.len() == 1 => fail(&group, error).await,
        Err(_) => {}
        values => deliver(&group, values).await,
    }
    (group, result)
}

/// Gives one caller its own error. Another that has only just joined one of its keys asks again.
async fn fail<K: Key, V: Value>(parts: &[Part<'_, K, V>], error: Error) {
    for part in parts.iter().filter(|part| part.positions.len() > 1) {
        part.claims().for_each(|claim| claim.flight.fails_with_others.store(true, SeqCst));
    }
    deliver(parts, Err(error)).await;
}
