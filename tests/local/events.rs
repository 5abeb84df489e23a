//! Subscriptions and watches.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use ebbcache::{Event, Events, Table};
use futures::{FutureExt, StreamExt};
use tokio::time::sleep;
use tokio_test::{assert_pending, assert_ready, task};

use crate::support::*;

#[tokio::test]
async fn clear_deletes_each_entry_and_retiming_is_silent() {
    let table = Table::new();
    for n in 1..=3 {
        table.set(n, n).await;
    }
    let mut events = table.subscribe();
    table.expire(&1, HOUR).await;
    table.clear().await;
    let mut lines = drain(&mut events);
    lines.sort();
    assert_eq!(lines, ["deleted 1=1", "deleted 2=2", "deleted 3=3"]);
}

#[tokio::test(start_paused = true)]
async fn a_subscriber_may_set_the_key_that_expired() {
    let table = Table::new();
    table.set_with(1, 1, secs(1)).await;
    let event = table.watch(&1).next().await.unwrap();
    table.set(*event.key().unwrap(), 2).await;
    sleep(HOUR).await;
    assert_eq!(table.get(&1).await, Some(2));
}

#[tokio::test(start_paused = true)]
async fn a_stalled_subscriber_delays_nothing_and_learns_what_it_missed() {
    let table = Table::builder().expiry(secs(1)).event_buffer(16).build();
    for n in 0..1_000 {
        table.set(n, n).await;
    }
    let stalled = [table.subscribe(), table.subscribe_filtered(16, |_| true)];
    let mut audit = table.subscribe_filtered(usize::MAX, |_| true);
    sleep(ms(1_001)).await;
    assert_eq!((table.len(), drain(&mut audit).len()), (0, 1_000));
    for mut events in stalled {
        let lines = drain(&mut events);
        assert_eq!((lines[0].as_str(), lines.len()), ("lagged 984", 17));
    }
}

#[tokio::test]
async fn recv_wakes_for_its_own_events_and_survives_cancellation() {
    let table = Table::new();
    let only_key_1 = |event: &Event<u8, u8>| event.key() == Some(&1);
    for mut events in [table.watch(&1), table.subscribe_filtered(4, only_key_1)] {
        drain(&mut events);
        let mut next = task::spawn(events.recv());
        assert_pending!(next.poll());
        table.set(2, 0).await;
        assert!(!next.is_woken());
        table.set(1, 7).await;
        assert!(next.is_woken());
        drop(next);
        assert_eq!(assert_ready!(task::spawn(events.recv()).poll()).unwrap().value(), Some(&7));
    }
    let mut events = table.subscribe();
    assert_pending!(task::spawn(events.recv()).poll());
    table.delete(&1).await;
    assert_eq!(drain(&mut events), ["deleted 1=7"]);
}

#[tokio::test]
async fn events_from_before_the_table_dropped_still_arrive() {
    let table = Table::new();
    let streams = [table.subscribe(), table.watch(&1)];
    table.set(1, 1).await;
    table.set(1, 2).await;
    drop(table);
    for events in streams {
        let all: Vec<_> = events.collect().await;
        assert!(matches!(all[..], [Event::Added { .. }, Event::Replaced { old: 1, .. }]));
    }
}

#[tokio::test]
async fn no_event_is_built_for_nobody() {
    struct NeverCloned;
    impl Clone for NeverCloned {
        fn clone(&self) -> Self {
            panic!("an event was built")
        }
    }
    let table = Table::new();
    drop((table.subscribe(), table.subscribe_filtered(1, |_| true), table.watch(&1)));
    let _elsewhere = table.watch(&2);
    table.set(1, NeverCloned).await;
    table.set(1, NeverCloned).await;
    assert!(table.delete(&1).await.is_some());
}

#[tokio::test]
async fn a_write_consults_only_its_own_keys_watches() {
    static COMPARISONS: AtomicUsize = AtomicUsize::new(0);
    #[derive(Clone, Debug, Eq)]
    struct Counted(usize);
    impl PartialEq for Counted {
        fn eq(&self, other: &Self) -> bool {
            COMPARISONS.fetch_add(1, SeqCst);
            self.0 == other.0
        }
    }
    impl Hash for Counted {
        fn hash<H: Hasher>(&self, hasher: &mut H) {
            self.0.hash(hasher);
        }
    }
    let table = Table::new();
    let mut watches = Vec::from_iter((0..20_000).map(|n| table.watch(&Counted(n))));
    table.set(Counted(7), 1).await;
    assert!(COMPARISONS.load(SeqCst) <= 4, "{COMPARISONS:?} comparisons");
    assert_eq!(drain(&mut watches[7]), ["added Counted(7)=1"]);
    assert!(watches.iter_mut().all(|watch| watch.try_recv().is_none()));
}

#[tokio::test]
async fn dropping_a_subscription_frees_its_filter_and_its_events() {
    let (table, token) = (Table::new(), Arc::new(()));
    let held = token.clone();
    let streams =
        [table.subscribe(), table.subscribe_filtered(8, move |_| Arc::strong_count(&held) > 0)];
    table.set(1, token.clone()).await;
    table.delete(&1).await;
    drop(streams);
    assert_eq!(Arc::strong_count(&token), 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn subscribers_among_threads_hear_each_key_in_order_and_count_all_that_they_miss() {
    const KEYS: usize = 4;
    const WRITES: u64 = 30_000;
    for builder in [Table::builder(), Table::builder().event_buffer(64)] {
        let table = builder.build();
        (0..KEYS).for_each(|key| _ = table.sync().set(key, 0_u64));
        let read = |mut events: Events<usize, u64>| async move {
            let (mut last, mut heard, mut lost) = ([0; KEYS], 0, 0);
            while let Some(event) = events.recv().await {
                match event {
                    Event::Lagged { missed, .. } => lost += missed,
                    Event::Replaced { key, entry, old, .. } => {
                        assert!(old == last[key] || old > last[key] && lost > 0);
                        (last[key], heard) = (entry.value, heard + 1);
                    }
                    other => panic!("{other:?}"),
                }
            }
            heard + lost
        };
        let readers = [(); 3].map(|()| tokio::spawn(read(table.subscribe())));
        let write = |table: Table<usize, u64>| async move {
            for key in (0..KEYS).cycle().take(WRITES as usize) {
                table.update(&key, |count| count + 1).await;
            }
        };
        for table in [table.clone(), table.clone(), table] {
            tokio::spawn(write(table));
        }
        for reader in readers {
            assert_eq!(reader.await.unwrap(), 3 * WRITES);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_event_shows_the_entry_as_it_was_written_however_late_it_is_read() {
    let table = Table::builder().expiry(HOUR).build();
    let mut events = table.subscribe();
    let mut written = Vec::new();
    for value in 0..2 {
        table.set(1, value).await;
        written.extend(table.peek(&1));
        sleep(secs(1)).await;
        table.get(&1).await;
    }
    assert!(matches!(events.try_recv(), Some(Event::Added { entry, .. }) if entry == written[0]));
    let replaced = events.try_recv();
    assert!(matches!(replaced, Some(Event::Replaced { entry, old: 0, .. }) if entry == written[1]));
}

#[tokio::test]
async fn a_copy_that_cannot_be_made_for_a_subscriber_is_counted_as_missed() {
    /// Its clones cannot be cloned.
    struct Once(bool);
    impl Clone for Once {
        fn clone(&self) -> Self {
            assert!(self.0);
            Self(false)
        }
    }
    let table = Table::new();
    let [mut first, mut last] = [(); 2].map(|()| table.subscribe());
    table.set(1, Once(true)).await;
    assert!(matches!(first.try_recv(), Some(Event::Lagged { missed: 1, .. })));
    assert_eq!(last.try_recv().unwrap().name(), "added", "the last to read needs no copy");
    let _watch = table.watch(&2);
    table.set(2, Once(true)).await;
    assert!(matches!(last.try_recv(), Some(Event::Lagged { missed: 1, .. })));
    assert!(table.contains(&2));
}

#[tokio::test(start_paused = true)]
async fn a_subscriber_makes_way_only_for_a_busy_writer_on_another_thread() {
    let table = Table::new();
    let mut events = table.subscribe();
    let write_elsewhere = |count| {
        let write = || (0..count).for_each(|n| _ = table.sync().set(0, n));
        std::thread::scope(|scope| _ = scope.spawn(write));
    };
    let mut read_at_once = |count| (0..count).all(|_| events.recv().now_or_never().is_some());
    write_elsewhere(20);
    assert!(read_at_once(20));
    table.set(0, 0).await;
    assert!(read_at_once(1), "its own thread wrote");
    sleep(ms(1)).await;
    write_elsewhere(1);
    assert!(read_at_once(1), "the events are sparse");
    write_elsewhere(1);
    assert!(!read_at_once(1) && read_at_once(1));
}
