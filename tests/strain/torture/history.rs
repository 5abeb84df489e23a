//! What every call did, and when.

use std::fmt;
use std::ops::Range;
use std::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    /// `get`, `get_many` or `get_or_load`.
    Get,
    Set,
    Delete,
    InvalidateTag,
    Init,
    /// It is recorded only for the keys whose rows its caller changed.
    Clear,
}

impl Verb {
    pub fn is_read(self) -> bool {
        matches!(self, Self::Get | Self::Init)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Done,
    Failed,
    Cancelled,
}

/// A call for many keys is one of these for each.
#[derive(Clone, Debug)]
pub struct Call {
    pub verb: Verb,
    pub node: usize,
    pub table: &'static str,
    pub key: u32,
    /// What a read found, or what the source held when a write began.
    pub version: Option<u64>,
    pub span: Range<Instant>,
    pub outcome: Outcome,
}

pub struct History(pub Vec<Call>);

impl History {
    /// Done, failed and cancelled calls, for each verb.
    fn counts(&self) -> [[usize; 3]; 6] {
        let mut counts = [[0; 3]; 6];
        self.0.iter().for_each(|call| counts[call.verb as usize][call.outcome as usize] += 1);
        counts
    }

    pub fn has_every_outcome(&self) -> bool {
        let [common @ .., inits, clears] = self.counts();
        // An init never fails, and clears are too few to meet every fate in a short run.
        let [done, _, cancelled] = inits;
        !common.as_flattened().contains(&0) && done > 0 && cancelled > 0 && clears[0] > 0
    }

    /// The node, version and fate of the key's last few writes, the newest first.
    pub fn last_writes(&self, key: u32) -> Vec<(Verb, usize, Option<u64>, Outcome)> {
        let mut writes = Vec::from_iter(self.0.iter().filter(|it| it.key == key));
        writes.retain(|call| !call.verb.is_read());
        writes.sort_by_key(|call| call.span.start);
        writes.iter().rev().take(3).map(|it| (it.verb, it.node, it.version, it.outcome)).collect()
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [gets, sets, deletes, tags, inits, clears] = self.counts();
        write!(
            f,
            "done, failed, cancelled: gets {gets:?}, sets {sets:?}, deletes {deletes:?}, \
             tags {tags:?}, inits {inits:?}, clears {clears:?}"
        )
    }
}
