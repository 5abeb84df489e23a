//! Whether a batch loader's source is down, or only some keys are bad.

use std::collections::{HashSet, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::hash::KeyHash;
use crate::{Error, ErrorKind};

/// The source is down once this many samples in a row have failed with the same words.
const SAME_FAILURES: usize = 4;
/// Errors that differ suggest bad keys, so it takes this many.
const ANY_FAILURES: usize = 8;
/// For this long after the last of them, a failed batch is not tried again at all.
const REST: Duration = Duration::from_secs(1);

/// The samples that have failed since the source last answered any query, oldest first.
#[derive(Default)]
pub(crate) struct Outage {
    failures: Mutex<VecDeque<FailedSample>>,
    has_failures: AtomicBool,
}

struct FailedSample {
    error: Error,
    words: String,
    keys: HashSet<KeyHash>,
    /// When it failed, or the last try since then began.
    at: Instant,
}

impl Outage {
    pub(super) fn note_success(&self) {
        if self.has_failures.load(Relaxed) && self.has_failures.swap(false, Relaxed) {
            // An error's `Drop` is user code, so it runs after the lock.
            let _forgotten = std::mem::take(&mut *self.failures.lock());
        }
    }

    pub(super) fn note_failure(&self, error: Error, keys: HashSet<KeyHash>) {
        let (_oldest, words);
        words = error.all_words();
        let mut failures = self.failures.lock();
        failures.push_back(FailedSample { error, words, keys, at: Instant::now() });
        _oldest = (failures.len() > ANY_FAILURES).then(|| failures.pop_front());
        self.has_failures.store(true, Relaxed);
    }

    /// How many samples to try next, or else the error for callers of a source that is down.
    pub(super) fn samples_wanted(&self) -> Result<usize, Error> {
        let mut failures = self.failures.lock();
        let failures = failures.make_contiguous();
        if failures.is_empty() {
            return Ok(1);
        }
        let error = match failures.last_chunk().and_then(common_error) {
            Some(error) => error,
            None if failures.len() < ANY_FAILURES => {
                return Ok(SAME_FAILURES - failures.len() % SAME_FAILURES);
            }
            None => Error::new(
                ErrorKind::Loader,
                "the loader failed for this key's batch, and for every key that was tried alone; \
                 those errors are left out, since they may quote other callers' keys",
            ),
        };
        match failures.last_mut() {
            Some(last) if last.at.elapsed() >= REST => {
                last.at = Instant::now();
                Ok(1)
            }
            _ => Err(error),
        }
    }
}

/// An error whose words came for different keys, and so quote none of them.
fn common_error([first, others @ ..]: &[FailedSample; SAME_FAILURES]) -> Option<Error> {
    let is_in_all = |key| others.iter().all(|other| other.keys.contains(key));
    let are_alike = others.iter().all(|other| other.words == first.words);
    (are_alike && !first.keys.iter().any(is_in_all)).then(|| first.error.clone())
}
