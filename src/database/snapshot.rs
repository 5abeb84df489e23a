//! Which transactions had ended at some moment. A node's last snapshot is its place in the log.
//!
//! A serial number would not do: a slow transaction commits its low numbers after higher ones.

use std::ops::Range;
use std::str::FromStr;

/// A transaction's number, with its epoch. Numbers are given out at the first write.
pub(super) type Xid = u64;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Snapshot {
    /// No transaction from this one on had ended.
    xmax: Xid,
    /// Those before `xmax` that had not ended, in order.
    running: Vec<Xid>,
}

/// From PostgreSQL's `xmin:xmax:running,running`.
impl FromStr for Snapshot {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let numbers = text.split([':', ',']).filter(|part| !part.is_empty()).map(str::parse);
        match numbers.collect::<Result<Vec<Xid>, _>>().map_err(drop)?.as_slice() {
            [_, xmax, running @ ..] => Ok(Self { xmax: *xmax, running: running.to_vec() }),
            _ => Err(()),
        }
    }
}

impl Snapshot {
    /// The transactions that have ended here and had not in `earlier`, in order. The ranges leave
    /// out those that still run, so that no poll goes through the rows of a long one.
    pub(super) fn ended_since(&self, earlier: &Self) -> Vec<Range<Xid>> {
        let has_ended = |xid: &&Xid| **xid < self.xmax && self.running.binary_search(xid).is_err();
        let were_running = earlier.running.iter().filter(has_ended);
        let mut ranges = Vec::from_iter(were_running.map(|xid| *xid..xid + 1));

        let mut start = earlier.xmax;
        for end in self.running.iter().chain([&self.xmax]).filter(|xid| **xid >= earlier.xmax) {
            ranges.push(start..*end);
            start = end + 1;
        }
        ranges.retain(|range| !range.is_empty());
        ranges
    }

    /// Whether all that had ended in `other` has ended here.
    pub(super) fn includes(&self, other: &Self) -> bool {
        other.ended_since(self).is_empty()
    }
}

#[test]
fn the_ranges_hold_just_the_transactions_that_ended_in_between() {
    let mut rng = fastrand::Rng::with_seed(30);
    let mut any = || {
        let xmax = rng.u64(1..12);
        let running = Vec::from_iter((0..xmax).filter(|_| rng.bool()).map(|xid| xid.to_string()));
        format!("0:{xmax}:{}", running.join(",")).parse::<Snapshot>().unwrap()
    };
    let has_ended = |it: &Snapshot, xid: &Xid| *xid < it.xmax && !it.running.contains(xid);
    for _ in 0..2_000 {
        let (earlier, later) = (any(), any());
        let between = (0..12).filter(|xid| has_ended(&later, xid) && !has_ended(&earlier, xid));
        let ranges = later.ended_since(&earlier);
        assert!(ranges.into_iter().flatten().eq(between), "{earlier:?} {later:?}");
    }
}
