//! Small races, each run in thousands of orders.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use futures::FutureExt;
use tokio::task::unconstrained;

use super::ms;
use crate::sync::explore::check;
use crate::{Cache, Change, ComputeError, Event, Events, Table};

type Numbers = Table<u8, u64>;

fn now<F: Future>(call: F) -> F::Output {
    unconstrained(call).now_or_never().expect("it needs no other task")
}

/// Polls on this thread until the call ends.
fn finish<F: Future>(call: F) -> F::Output {
    let mut call = std::pin::pin!(unconstrained(call));
    loop {
        match call.as_mut().now_or_never() {
            Some(result) => return result,
            None => shuttle::thread::yield_now(),
        }
    }
}

/// Runs each of `threads` beside the table's own tasks, and then `afterwards`.
fn race(table: &Numbers, threads: &[fn(&Numbers)], afterwards: impl Future<Output = ()>) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async {
        let running = Arc::new(());
        for &thread in threads {
            let (table, running) = (table.clone(), running.clone());
            shuttle::thread::spawn(move || (thread(&table), drop(running)));
        }
        while Arc::strong_count(&running) > 1 {
            tokio::time::advance(ms(1) / 4).await;
            shuttle::thread::yield_now();
        }
        afterwards.await;
    });
}

fn assert_mirrors(mut events: Events<u8, u64>, table: &Numbers) {
    let mut mirror = None;
    while let Some(event) = events.try_recv() {
        let value = event.value().copied();
        match event {
            Event::Added { .. } => assert_eq!(std::mem::replace(&mut mirror, value), None),
            Event::Replaced { old, .. } => {
                assert_eq!(std::mem::replace(&mut mirror, value), Some(old))
            }
            _ => assert_eq!(mirror.take(), value),
        }
    }
    assert_eq!(mirror, table.peek(&0).map(|entry| entry.value));
}

#[test]
fn the_expirer_misses_no_wake_up() {
    fn set_ever_earlier<const KEY: u8>(table: &Numbers) {
        now(table.set_with(KEY, 0, ms(3_600_000)));
        now(table.set_with(KEY + 1, 0, ms(1)));
        now(table.expire(&KEY, ms(1)));
    }
    check(|| {
        let table = Table::new();
        race(&table, &[set_ever_earlier::<0>, set_ever_earlier::<2>], async {
            tokio::time::sleep(ms(5)).await;
            assert_eq!((table.len(), table.engine.audit()), (0, 0));
        });
    });
}

#[test]
fn no_load_undoes_an_invalidation() {
    // Shuttle runs all of one test's threads on one real thread.
    thread_local!(static VERSION: AtomicU64 = const { AtomicU64::new(0) });
    fn read(table: &Numbers) {
        let load = || async { Ok(VERSION.with(|version| version.load(SeqCst))) };
        unconstrained(table.get_or_load(&0, load)).now_or_never();
    }
    fn init(table: &Numbers) {
        finish(table.get_or_init(&0, || async { VERSION.with(|version| version.load(SeqCst)) }));
    }
    fn sync_init(table: &Numbers) {
        table.sync().get_or_init(&0, || VERSION.with(|version| version.load(SeqCst)));
    }
    fn compute(table: &Numbers) {
        let change =
            |_| async { Ok::<_, ()>(Change::Set(VERSION.with(|version| version.load(SeqCst)))) };
        assert!(matches!(now(table.compute(0, change)), Ok(_) | Err(ComputeError::Conflict)));
    }
    fn commit_then_delete(table: &Numbers) {
        let version = VERSION.with(|version| version.fetch_add(1, SeqCst)) + 1;
        now(table.delete(&0));
        assert!(table.peek(&0).is_none_or(|entry| entry.value >= version));
    }
    fn commit_then_invalidate_tag(table: &Numbers) {
        let version = VERSION.with(|version| version.fetch_add(1, SeqCst)) + 1;
        now(table.invalidate_tag("tag"));
        assert!(table.peek(&0).is_none_or(|entry| entry.value >= version));
        assert_eq!(finish(table.get_or_init(&0, || async { version })), version);
    }
    fn beside_a_delete(first: fn(&Numbers), second: fn(&Numbers)) {
        run(Table::new(), [first, second, commit_then_delete]);
    }
    fn beside_a_tag(first: fn(&Numbers), second: fn(&Numbers)) {
        let table = Table::builder().tags_by(|_, _| ["tag"]).build();
        run(table, [first, second, commit_then_invalidate_tag]);
    }
    fn run(table: Numbers, threads: [fn(&Numbers); 3]) {
        race(&table, &threads, async {
            tokio::time::sleep(ms(1)).await;
            let version = VERSION.with(|version| version.load(SeqCst));
            assert!(table.peek(&0).is_none_or(|entry| entry.value == version));
            assert_eq!(table.engine.audit(), 0);
        });
    }
    check(|| beside_a_delete(read, read));
    check(|| beside_a_delete(read, init));
    check(|| beside_a_delete(init, sync_init));
    check(|| beside_a_delete(sync_init, compute));
    check(|| beside_a_tag(init, sync_init));
    check(|| beside_a_tag(sync_init, compute));
}

#[test]
fn racing_inits_store_one_value_although_a_runner_is_cancelled() {
    fn init<const VALUE: u64>(table: &Numbers) {
        let value = finish(table.get_or_init(&0, || async { VALUE }));
        assert_eq!(table.sync().get(&0), Some(value));
    }
    fn sync_init<const VALUE: u64>(table: &Numbers) {
        let value = table.sync().get_or_init(&0, || VALUE);
        assert_eq!(table.sync().get(&0), Some(value));
    }
    fn beside_a_cancelled_one(first: fn(&Numbers), second: fn(&Numbers)) {
        let cancelled =
            |table: &Numbers| _ = table.get_or_init(&0, std::future::pending).now_or_never();
        let table = Table::new();
        race(&table, &[cancelled, first, second], async { assert_eq!(table.engine.audit(), 0) });
    }
    check(|| beside_a_cancelled_one(init::<1>, init::<2>));
    check(|| beside_a_cancelled_one(sync_init::<1>, sync_init::<2>));
}

#[test]
fn racing_computes_lose_no_update_to_each_other_or_to_an_init() {
    fn add(table: &Numbers) {
        let next = |old: Option<u64>| async move { Ok::<_, ()>(Change::Set(old.unwrap_or(0) + 1)) };
        finish(table.compute(0, next)).unwrap();
    }
    check(|| {
        let table = Table::new();
        race(&table, &[add, add, |table| _ = table.sync().get_or_init(&0, || 0)], async {
            assert_eq!((table.sync().get(&0), table.engine.audit()), (Some(2), 0));
            assert!(table.engine.key_locks.is_empty());
        });
    });
}

#[test]
fn a_keys_events_keep_their_order() {
    check(|| {
        let table = Table::new();
        let (all, watch) = (table.subscribe(), table.watch(&0));
        let threads: [fn(&Numbers); 3] = [
            |table| _ = now(table.set(0, 1)),
            |table| _ = (now(table.set_with(0, 2, ms(1))), now(table.update(&0, |n| n + 10))),
            |table| _ = now(table.delete(&0)),
        ];
        race(&table, &threads, async {
            tokio::time::sleep(ms(5)).await;
            assert_mirrors(all, &table);
            assert_mirrors(watch, &table);
        });
    });
}

#[test]
fn a_new_listener_hears_no_change_without_its_undoing() {
    check(|| {
        let table = Numbers::new();
        let (earlier, writer) = (table.watch(&0), table.clone());
        let writer = shuttle::thread::spawn(move || now(writer.set(0, 1)));
        drop(earlier);
        let later = now(table.delete(&0)).map(|_| table.watch(&0));
        writer.join().unwrap();
        later.into_iter().for_each(|later| assert_mirrors(later, &table));
    });
}

#[test]
fn a_listener_that_arrives_among_writes_hears_the_last_if_it_hears_any() {
    fn arrive(listen: fn(&Numbers) -> Events<u8, u64>) {
        let table = Numbers::new();
        let (earlier, setter, deleter) = (table.watch(&0), table.clone(), table.clone());
        let threads = [
            shuttle::thread::spawn(move || _ = now(setter.set(0, 1))),
            shuttle::thread::spawn(move || _ = (drop(earlier), now(deleter.delete(&0)))),
        ];
        let mut later = listen(&table);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        let last = std::iter::from_fn(|| later.try_recv()).last();
        let expected = if table.contains(&0) { "added" } else { "deleted" };
        assert!(last.is_none_or(|last| last.name() == expected));
    }
    check(|| arrive(|table| table.subscribe()));
    check(|| arrive(|table| table.subscribe_filtered(8, |_| true)));
    check(|| arrive(|table| table.watch(&0)));
}

#[test]
fn racing_writers_and_a_resize_leave_the_budget_exact() {
    check(|| {
        let table = Table::builder().max_weight(6, |_, weight| *weight).build();
        let threads: [fn(&Numbers); 3] = [
            |table| _ = (now(table.set(0, 4)), now(table.set(1, 1))),
            |table| _ = (now(table.set(1, 3)), now(table.set(2, 2)), now(table.delete(&0))),
            |table| now(table.resize(4)),
        ];
        race(&table, &threads, async { assert!(table.engine.audit() == 0 && table.weight() <= 4) });
    });
}

#[test]
fn racing_writers_and_pins_leave_both_bounds_exact() {
    check(|| {
        let builder = Table::builder().max_weight(6, |_, weight| *weight).max_entries(2);
        let table = builder.pin_if(|key, _| *key == 9).build();
        let threads: [fn(&Numbers); 3] = [
            |table| _ = (now(table.set(0, 4)), now(table.set(1, 1))),
            |table| _ = (now(table.set(2, 1)), now(table.set(3, 2))),
            |table| _ = (now(table.set(9, 1)), now(table.set(9, 3))),
        ];
        race(&table, &threads, async {
            assert!(table.engine.audit() == 0 && table.contains(&9));
            assert!(table.weight() <= 6 && table.len() <= 2);
        });
    });
}

#[test]
fn nothing_that_is_made_from_a_row_survives_its_tag() {
    fn beside_a_page(names: [&str; 2]) {
        let cache = Cache::new();
        let [rows, pages]: [Numbers; 2] = names
            .map(|name| cache.table_with(name, |it| it.tags_by(|_, _| ["tag"]).build()).unwrap());
        rows.sync().set(0, 1);
        let readers = [(); 2].map(|()| {
            let (rows, pages) = (rows.clone(), pages.clone());
            let render = move || rows.sync().get_or_init(&0, || 2);
            shuttle::thread::spawn(move || _ = pages.sync().get_or_init(&0, render))
        });
        now(cache.invalidate_tag("tag")).unwrap();
        assert_eq!(pages.sync().get_or_init(&0, || 2), 2);
        readers.into_iter().for_each(|reader| reader.join().unwrap());
        assert_eq!(pages.sync().get_or_init(&0, || 2), 2);
    }
    check(|| beside_a_page(["a", "b"]));
    check(|| beside_a_page(["b", "a"]));
}

#[test]
fn a_subscriber_that_waits_is_woken_for_every_event_of_a_write_and_a_clear() {
    check(|| {
        let table = Table::builder().event_buffer(2).build();
        (1..=5).for_each(|key| _ = table.sync().set(key, 0));
        let (mut events, writer) = (table.subscribe(), table.clone());
        let writer =
            shuttle::thread::spawn(move || (writer.sync().set(0, 0), writer.sync().clear()));
        for _ in 0..7 {
            let event = shuttle::future::block_on(unconstrained(events.recv()));
            assert_ne!(event.unwrap().name(), "lagged");
        }
        writer.join().unwrap();
    });
}

#[test]
fn hits_that_race_with_the_policy_go_on_counting() {
    check(|| {
        let table = Table::builder().max_entries(2).build();
        (0..2).for_each(|key| _ = table.sync().set(key, 0));
        let read = |table: &Numbers| (0..4).for_each(|_| _ = table.sync().get(&0));
        let write =
            |table: &Numbers| [2, 0, 3].into_iter().for_each(|key| _ = now(table.set(key, 0)));
        race(&table, &[read, read, write], async { assert_eq!(table.engine.audit(), 0) });
    });
}

#[test]
fn no_value_outlasts_retain_keys_that_was_loaded_from_an_entry_that_it_removed() {
    fn copy(table: &Numbers, from: u8, to: u8) {
        table.sync().get_or_init(&to, || table.sync().get(&from).unwrap_or(0));
    }
    fn sweep_beside_copies(table: Numbers) {
        table.sync().set(0, 7);
        let threads: [fn(&Numbers); 2] = [
            |table| table.sync().retain_keys(|_| false),
            |table| (0..3).for_each(|from| copy(table, from, from + 1)),
        ];
        race(&table, &threads, async {
            assert!(table.iter().all(|(_, entry)| entry.value == 0));
            assert_eq!(table.engine.audit(), 0);
        });
    }
    check(|| sweep_beside_copies(Numbers::new()));
    // Here each copy evicts the entry that it was made from, perhaps before that is looked at.
    check(|| sweep_beside_copies(Table::builder().max_entries(1).build()));
}

#[test]
fn claims_that_pass_fill_and_are_beaten_leave_nothing_behind() {
    fn pass(table: &Numbers) {
        _ = finish(table.get_or_claim(&0)).map_err(crate::Claim::pass);
    }
    fn fill(table: &Numbers) {
        if let Err(claim) = finish(table.get_or_claim(&0)) {
            finish(claim.fill(table.sync().get(&1).unwrap_or(0)));
        }
    }
    fn change(table: &Numbers) {
        table.sync().set(1, 1);
        table.sync().delete(&0);
    }
    check(|| {
        let table = Numbers::new();
        race(&table, &[pass, fill, fill, change], async {
            assert_ne!(table.sync().get(&0), Some(0));
            assert_eq!(table.engine.audit(), 0);
        });
    });
}
