//! The source of truth, and which of its rows each table holds.
//!
//! No two tables share a key. A table's keys begin with its busy ones, which are written all
//! through the run. Its quiet ones follow. Each of those is written during one short stretch and
//! then left, so that no later write covers up a wrong value.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use tokio::sync::Mutex;
use tokio::time::sleep;

use super::tables::SHAPES;
use crate::fleet::ms;

/// The most that a table has.
pub const BUSY_KEYS: u32 = 1_500;
pub const KEYS_PER_TAG: u32 = 4;
/// How long one tag's quiet keys are written.
const STRETCH: Duration = Duration::from_millis(250);
/// A run ends only with its round of faults, so it takes longer than it was asked to.
const OVERRUN: Duration = Duration::from_secs(180);
/// With the second for which an unwatched copy lives, it is well within the checker's `DELAY`.
const SLOWEST_LOAD_MS: u64 = 400;

#[derive(Default)]
pub struct Row {
    pub version: AtomicU64,
    /// Held from a commit to the end of its write, so that sets have the source's order.
    pub writer: Mutex<Sets>,
}

/// What the writers of a table with no loader must remember about a key.
#[derive(Default)]
pub struct Sets {
    /// A set has succeeded, and no invalidation has since. A failed set would leave its value.
    pub may_be_stored: bool,
    /// A set has failed or been cancelled. A later one might land before it.
    pub are_barred: bool,
}

pub struct Source {
    rows: Vec<Row>,
    stretches: u32,
    start: Instant,
}

impl Source {
    pub fn new(length: Duration) -> Self {
        let stretches = (length + OVERRUN).div_duration_f64(STRETCH) as u32;
        let rows = SHAPES.len() * (BUSY_KEYS + stretches * KEYS_PER_TAG) as usize;
        let rows = (0..rows).map(|_| Row::default()).collect();
        Self { rows, stretches, start: Instant::now() }
    }

    fn keys_per_table(&self) -> u32 {
        BUSY_KEYS + self.stretches * KEYS_PER_TAG
    }

    pub fn busy_keys(&self, table: usize) -> Range<u32> {
        let first = table as u32 * self.keys_per_table();
        first..first + SHAPES[table].busy_keys
    }

    /// Those whose stretch has begun. The last tag's are being written now.
    pub fn quiet_keys(&self, table: usize) -> Range<u32> {
        let begun = self.start.elapsed().div_duration_f64(STRETCH) as u32 + 1;
        let first = self.busy_keys(table).start + BUSY_KEYS;
        first..first + begun.min(self.stretches) * KEYS_PER_TAG
    }

    /// The keys from here on are no table's.
    pub fn end(&self) -> u32 {
        self.rows.len() as u32
    }

    pub fn rows(&self, keys: Range<u32>) -> &[Row] {
        &self.rows[keys.start as usize..keys.end as usize]
    }

    pub fn version(&self, key: u32) -> u64 {
        self.rows[key as usize].version.load(SeqCst)
    }

    /// It reads the row at once, and answers later. A quiet key's load may outlast its stretch.
    pub fn load(&self, key: u32, is_slow: bool) -> impl Future<Output = u64> + use<> {
        let (version, is_quiet) = (self.version(key), key % self.keys_per_table() >= BUSY_KEYS);
        let key = u64::from(key);
        let span = if is_slow || is_quiet { key * 137 % SLOWEST_LOAD_MS } else { key % 20 };
        async move {
            sleep(ms(span)).await;
            version
        }
    }
}
