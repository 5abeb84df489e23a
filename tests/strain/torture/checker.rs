//! Reads a history, and finds what the manual does not allow.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::history::{Call, History, Outcome, Verb};
use super::{LOAD_TIMEOUT, NODES, TIMEOUT};

/// How long another node may serve what a write replaced.
pub const DELAY: Duration = Duration::from_secs(3);
const TIMEOUTS_PER_WRITE: u32 = 8;
/// For a timer that fires on a busy machine.
const SLACK: Duration = Duration::from_millis(500);

/// `calms` are the times with no fault, in order.
pub fn breaches(history: &History, calms: &[Range<Instant>]) -> Vec<String> {
    let mut by_key = HashMap::<u32, Vec<&Call>>::new();
    history.0.iter().for_each(|call| by_key.entry(call.key).or_default().push(call));
    let late = history.0.iter().filter(|call| call.span.end - call.span.start > bound(call));
    let late = late.map(|call| format!("it outlasted its bound: {call:?}"));
    late.chain(by_key.values().flat_map(|calls| old_reads(calls, calms))).collect()
}

fn bound(call: &Call) -> Duration {
    let write = TIMEOUT * TIMEOUTS_PER_WRITE;
    SLACK
        + match call.verb {
            Verb::Get => LOAD_TIMEOUT,
            // It may wait that long for another node's lease, and only then run and be stored.
            Verb::Init => 2 * LOAD_TIMEOUT,
            // Only its steps are bounded, and their number grows with the store.
            Verb::Clear => 15 * write,
            // It deletes, and then tells the other nodes.
            Verb::InvalidateTag => 2 * write,
            Verb::Set | Verb::Delete => write,
        }
}

/// From when every node must respect a write. One that failed is repeated once the store answers.
fn due_everywhere(write: &Call, calms: &[Range<Instant>]) -> Option<Instant> {
    if write.outcome == Outcome::Done {
        return Some(write.span.end + DELAY);
    }
    calms.iter().find_map(|calm| {
        Some(calm.start.max(write.span.end) + DELAY).filter(|due| calm.contains(due))
    })
}

/// The calls are for one key.
fn old_reads(calls: &[&Call], calms: &[Range<Instant>]) -> Vec<String> {
    let (reads, writes): (Vec<&Call>, Vec<_>) = calls.iter().partition(|it| it.verb.is_read());
    // A set that was given up on may land after a later write, and stays until its repeat.
    let strays = writes.iter().filter(|it| it.verb == Verb::Set && it.outcome != Outcome::Done);
    let strays: HashMap<_, _> =
        strays.map(|set| (set.version, due_everywhere(set, calms))).collect();
    let may_stray = |read: &Call| {
        strays.get(&read.version).is_some_and(|due| due.is_none_or(|due| read.span.start < due))
    };
    let newest_due = Vec::from_iter((0..NODES).map(|node| newest_due(node, &writes, calms)));
    let check = |read: &Call| {
        let dues = &newest_due[read.node];
        let (due, write) = dues[..dues.partition_point(|it| it.0 < read.span.start)].last()?;
        (read.version? < write.version? && !may_stray(read)).then(|| {
            let (table, overdue) = (read.table, read.span.start - *due);
            format!("an older value in {table}, {overdue:?} overdue: {read:?} after {write:?}")
        })
    };
    reads.into_iter().filter_map(check).collect()
}

/// Each moment at which a write falls due on `node`, with the newest that is due by then.
fn newest_due<'a>(
    node: usize,
    writes: &[&'a Call],
    calms: &[Range<Instant>],
) -> Vec<(Instant, &'a Call)> {
    let due = |write: &&'a Call| match write.node == node {
        true => Some((write.span.end, *write)),
        false => Some((due_everywhere(write, calms)?, *write)),
    };
    let mut dues = Vec::from_iter(writes.iter().filter_map(due));
    dues.sort_by_key(|(due, _)| *due);
    dues.dedup_by(|(_, later), (_, newest)| later.version <= newest.version);
    dues
}
