//! What every call did, and when.

use std::fmt;
use std::ops::Range;
use std::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Get,
    Set,
    Delete,
    InvalidateTag,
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
    pub key: u32,
    /// What a get found, or what the source held when a write began.
    pub version: Option<u64>,
    pub span: Range<Instant>,
    pub outcome: Outcome,
}

pub struct History(pub Vec<Call>);

impl History {
    /// Done, failed and cancelled calls, for each verb.
    fn counts(&self) -> [[usize; 3]; 4] {
        let mut counts = [[0; 3]; 4];
        self.0.iter().for_each(|call| counts[call.verb as usize][call.outcome as usize] += 1);
        counts
    }

    pub fn has_every_outcome(&self) -> bool {
        !self.counts().as_flattened().contains(&0)
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [gets, sets, deletes, tags] = self.counts();
        write!(
            f,
            "done, failed, cancelled: gets {gets:?}, sets {sets:?}, deletes {deletes:?}, tags {tags:?}"
        )
    }
}
