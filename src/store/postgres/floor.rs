//! The lower bounds of the searches for rows that have fallen due.
//!
//! A row that was handled leaves a dead entry in its index, which CockroachDB keeps for hours. A
//! search from the start of time would pass them all, each time.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::time::Instant;

/// A search has no bound this often, for a row that was locked when its time came.
const FULL_SEARCH_PAUSE: Duration = Duration::from_secs(60);
/// The most by which two nodes of a database disagree on the time, with room to spare.
const CLOCK_OFFSET: Duration = Duration::from_secs(1);

pub(super) struct Floors {
    /// A row may be committed this long after the time at which it is due.
    lateness: Duration,
    /// For each search, its bound and when it last had none.
    by_name: Mutex<HashMap<String, (SystemTime, Instant)>>,
}

impl Floors {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { lateness: 2 * timeout + CLOCK_OFFSET, by_name: Mutex::default() }
    }

    pub(super) fn get(&self, search: &str) -> SystemTime {
        let mut by_name = self.by_name.lock();
        match by_name.get(search) {
            Some((floor, since)) if since.elapsed() < FULL_SEARCH_PAUSE => *floor,
            _ => {
                by_name.retain(|_, (_, since)| since.elapsed() < FULL_SEARCH_PAUSE);
                SystemTime::UNIX_EPOCH
            }
        }
    }

    /// A search that `began` then, by the server's clock, has handled all that was due.
    pub(super) fn raise(&self, search: &str, from: SystemTime, began: Option<SystemTime>) {
        let Some(floor) = began.and_then(|began| began.checked_sub(self.lateness)) else { return };
        let mut by_name = self.by_name.lock();
        if from == SystemTime::UNIX_EPOCH {
            by_name.insert(search.into(), (floor, Instant::now()));
        } else if let Some((known, _)) = by_name.get_mut(search) {
            *known = floor;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_bound_follows_its_searches_and_is_lifted_once_a_minute() {
    let floors = Floors::new(Duration::from_secs(1));
    let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
    let mut bounds = Vec::new();
    for now in [1_000, 1_025, 1_050, 1_075, 1_100] {
        let from = floors.get("logins");
        bounds.push(from);
        floors.raise("logins", from, Some(at(now)));
        tokio::time::advance(Duration::from_secs(25)).await;
    }
    assert_eq!(bounds, [0, 997, 1_022, 0, 1_072].map(at));
    assert_eq!(floors.get("carts"), at(0));
}
