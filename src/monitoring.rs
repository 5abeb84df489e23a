//! Named tables' statistics, through the `metrics` facade.

use std::collections::BTreeMap;
use std::sync::Weak;

use metrics::{Unit, counter, describe_counter, describe_gauge, gauge};
use parking_lot::Mutex;

use crate::engine::Measured;
use crate::{Key, Stats, Table, TableInfo, Value};

type Metric = (&'static str, &'static str, Unit, fn(&Stats) -> u64);

const COUNTERS: [Metric; 15] = [
    ("ebbcache_hits_total", "Reads that found a live entry", Unit::Count, |s| s.hits),
    ("ebbcache_misses_total", "Reads that found no live entry", Unit::Count, |s| s.misses),
    ("ebbcache_loads_total", "Keys handed to a loader", Unit::Count, |s| s.loads),
    ("ebbcache_load_errors_total", "Keys whose load failed", Unit::Count, |s| s.load_errors),
    ("ebbcache_load_time_microseconds_total", "Time in loaders", Unit::Microseconds, |s| {
        s.load_time.as_micros() as u64
    }),
    ("ebbcache_stale_served_total", "Reads given a stale value", Unit::Count, |s| s.stale_served),
    ("ebbcache_expirations_total", "Entries that expired", Unit::Count, |s| s.expired),
    ("ebbcache_evictions_total", "Entries evicted for the budget", Unit::Count, |s| s.evicted),
    ("ebbcache_store_errors_total", "Failed calls to the store", Unit::Count, |s| s.store_errors),
    ("ebbcache_store_hits_total", "Keys found in the store", Unit::Count, |s| s.store_hits),
    ("ebbcache_store_served_total", "Reads that the store answered", Unit::Count, |s| {
        s.store_served
    }),
    ("ebbcache_store_misses_total", "Keys not in the store", Unit::Count, |s| s.store_misses),
    ("ebbcache_decode_errors_total", "Unreadable stored values", Unit::Count, |s| s.decode_errors),
    ("ebbcache_invalidations_sent_total", "Invalidations for other nodes", Unit::Count, |s| {
        s.invalidations_sent
    }),
    ("ebbcache_invalidations_heard_total", "Invalidations from other nodes", Unit::Count, |s| {
        s.invalidations_heard
    }),
];

const GAUGES: [(&str, &str); 4] = [
    ("ebbcache_entries", "Entries in memory"),
    ("ebbcache_weight", "Their total weight"),
    ("ebbcache_budget", "The most that they may weigh, or 0 with no bound"),
    ("ebbcache_store_queue_depth", "Keys whose callers wait for the store"),
];

struct Tracked {
    name: String,
    engine: Weak<dyn Measured>,
    exported: Option<Stats>,
}

static TABLES: Mutex<Vec<Tracked>> = Mutex::new(Vec::new());

pub(crate) fn track<K: Key, V: Value>(table: &Table<K, V>) {
    if table.name().is_empty() {
        return;
    }
    let mut tables = TABLES.lock();
    if tables.len() == tables.capacity() {
        // One that was exported stays until its gauges have been set to zero.
        tables.retain(|table| table.exported.is_some() || table.engine.strong_count() > 0);
    }
    let (name, engine) = (table.name().into(), table.engine.weak.clone());
    tables.push(Tracked { name, engine, exported: None });
}

/// Exports every table that has a name to the installed `metrics` recorder, with the label
/// `table`. Call it before each scrape, or on a timer: reads and writes export nothing themselves.
///
/// Tables of one name add up. What a table counts between the last call and its drop is lost.
///
/// ```
/// # tokio_test::block_on(async {
/// let prometheus = metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder().unwrap();
/// let table = ebbcache::Table::builder().name("tides").build();
/// table.set(1, 4).await;
/// table.get(&1).await;
/// ebbcache::report_metrics();
/// assert!(prometheus.render().contains(r#"ebbcache_hits_total{table="tides"} 1"#));
/// drop(table);
/// ebbcache::report_metrics();
/// assert!(prometheus.render().contains(r#"ebbcache_entries{table="tides"} 0"#));
/// # });
/// ```
pub fn report_metrics() {
    let mut sizes = BTreeMap::<String, [u64; GAUGES.len()]>::new();
    // These may be the last handles, and a value's `Drop` must not run under the lock.
    let mut held = Vec::new();
    TABLES.lock().retain_mut(|table| {
        let size = sizes.entry(table.name.clone()).or_default();
        let Some(engine) = table.engine.upgrade() else { return false };
        let TableInfo { stats, len, weight, budget, .. } = engine.info(&table.name);
        let own = [len as u64, weight, budget.unwrap_or(0), engine.counters().queue_depth()];
        held.push(engine);
        *size = std::array::from_fn(|gauge| size[gauge].saturating_add(own[gauge]));
        let before = table.exported.replace(stats).unwrap_or_default();
        for (name, _, _, read) in COUNTERS {
            counter!(name, "table" => table.name.clone())
                .increment(read(&stats).saturating_sub(read(&before)));
        }
        true
    });
    for (name, help, unit, _) in COUNTERS {
        describe_counter!(name, unit, help);
    }
    for (nth, (name, help)) in GAUGES.into_iter().enumerate() {
        describe_gauge!(name, help);
        for (table, size) in &sizes {
            gauge!(name, "table" => table.clone()).set(size[nth] as f64);
        }
    }
}
