//! `max_bytes` beside the other settings, and `budget`. `tests/memory_bytes.rs` measures the heap.

use ebbcache::{Builder, Cache, Table};
use futures::FutureExt;
use tokio::runtime::Builder as Runtime;

use crate::support::{HOUR, secs};

fn of_bytes(bytes: u64) -> Builder<u32, Vec<u8>> {
    Table::builder().max_bytes(bytes, |_, value: &Vec<u8>| value.capacity())
}

fn fill(table: &Table<u32, Vec<u8>>) {
    (0..2_000).for_each(|key| _ = table.sync().set(key, vec![0; 1_000]));
}

#[test]
fn budget_is_the_bound_that_weight_is_measured_against() {
    let plain = || Table::<u32, Vec<u8>>::builder();
    let budgets = [
        (plain(), None),
        (plain().pin_if(|_, _| true), None),
        (plain().max_entries(u64::MAX), None),
        (plain().max_entries(0), Some(0)),
        (plain().max_entries(5).pin_if(|key, _| *key == 0), Some(5)),
        (plain().max_entries(5).max_weight(70, |_, _| 1), Some(70)),
        (of_bytes(100_000).max_entries(5), Some(100_000)),
    ];
    for (builder, budget) in budgets {
        let (table, cache) = (builder.name("tides").build(), Cache::new());
        fill(&table);
        cache.add(&table).unwrap();
        assert_eq!((table.budget(), cache.tables()[0].budget), (budget, budget));
        assert!(budget.is_none_or(|budget| table.weight() <= budget));
    }
}

#[test]
fn every_bound_holds_beside_it() {
    let tables = [
        (of_bytes(100_000).max_entries(1_000), 90..=100),
        (of_bytes(100_000).max_entries(10), 10..=10),
        (of_bytes(100_000).max_weight(10_000, |_, _| 5), 90..=100),
        (of_bytes(100_000).max_weight(50, |_, _| 5), 10..=10),
        (of_bytes(100_000).max_weight(0, |_, _| 5), 0..=0),
        (of_bytes(0), 0..=0),
    ];
    for (builder, held) in tables {
        let table = builder.build();
        fill(&table);
        assert!(held.contains(&table.len()), "{} is not in {held:?}", table.len());
    }
}

#[test]
fn weight_follows_each_change_to_an_entry() {
    let tags = |_: &u32, value: &Vec<u8>| Vec::from_iter(value.first().map(|_| "t".repeat(500)));
    let table = of_bytes(1 << 20).tags_by(tags).build();
    table.sync().set(1, Vec::new());
    let bare = table.weight();
    table.sync().update(&1, |_| vec![0; 1_000]);
    assert!((1_500..1_600).contains(&(table.weight() - bare)));
    table.sync().set(1, Vec::new());
    assert_eq!(table.weight(), bare);
    table.sync().delete(&1);
    assert_eq!(table.weight(), 0);
}

#[test]
fn a_size_that_would_overflow_is_refused() {
    let table = Table::builder().max_bytes(1 << 20, |_, size| *size).tags_by(|_, _| ["t"]).build();
    table.sync().set(1, 10);
    table.sync().set(2, usize::MAX);
    assert!(table.contains(&1) && !table.contains(&2));
}

#[test]
fn it_lifts_a_loading_tables_default_bound() {
    let table = of_bytes(1 << 30).loader_fn(|_| async { Ok(None) }).build();
    (0..100_100).for_each(|key| _ = table.sync().set(key, Vec::new()));
    assert_eq!(table.len(), 100_100);
}

#[tokio::test]
async fn a_loaded_value_is_weighed_as_it_is_kept() {
    let roomy = |_| async { Ok(Some(Vec::with_capacity(100_000))) };
    let table = of_bytes(1 << 20).loader_fn(roomy).build();
    table.get(&1).await.unwrap();
    assert!(table.weight() < 1_000, "the table's clone has no spare capacity");
}

#[test]
fn a_backlog_that_goes_stale_as_it_is_evicted_does_not_overflow_the_stack() {
    let builder = Table::builder().max_bytes(16 << 20, |_, _| 0).expiry(secs(1));
    let table = builder.stale_if_error(HOUR).build();
    let runtime = Runtime::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let small_stack = std::thread::Builder::new().stack_size(128 << 10);
    let work = async move {
        // It never lets the expirer run.
        (0..250_000_u32).for_each(|key| _ = table.sync().set(key, key));
        _ = tokio::time::advance(secs(10)).now_or_never();
        table.sync().set(0, 0);
        assert!(table.contains(&0) && Some(table.weight()) <= table.budget());
    };
    small_stack.spawn(move || runtime.block_on(work)).unwrap().join().unwrap();
}

#[cfg(feature = "shared")]
#[test]
fn a_tables_figures_are_serialized_by_their_names() {
    let (table, cache) = (of_bytes(100_000).name("tides").build(), Cache::new());
    table.sync().get(&1);
    cache.add(&table).unwrap();
    let info = serde_json::to_value(&cache.tables()[0]).unwrap();
    assert!(info["budget"] == 100_000 && info["stats"]["misses"] == 1, "{info}");
    assert_eq!(serde_json::to_value(table.stats()).unwrap(), info["stats"]);
}
