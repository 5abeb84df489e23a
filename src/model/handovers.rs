//! The hand-over of events from writes to subscribers, each race in thousands of orders.

use std::sync::Arc;

use shuttle::future::block_on;
use shuttle::thread::spawn;
use tokio::task::unconstrained;

use crate::sync::explore::check;
use crate::{Event, Events, Table};

/// Waits for each of the first `count` values of a counter, which must come in order.
fn count_along(events: &mut Events<u8, u64>, count: u64) {
    for expected in 1..=count {
        let event = block_on(unconstrained(events.recv()));
        assert_eq!(event.as_ref().and_then(Event::value), Some(&expected));
    }
}

fn count_up(table: &Table<u8, u64>, times: u64) {
    (0..times).for_each(|_| _ = table.sync().update(&0, |count| count + 1));
}

fn counter(buffer: Option<usize>) -> Table<u8, u64> {
    let table = buffer.into_iter().fold(Table::builder(), |it, n| it.event_buffer(n)).build();
    table.sync().set(0, 0);
    table
}

#[test]
fn subscribers_that_wait_hear_two_threads_write_one_key_in_order() {
    fn listen(buffer: Option<usize>) {
        let table = counter(buffer);
        let readers = [(); 2]
            .map(|()| table.subscribe())
            .map(|mut it| spawn(move || count_along(&mut it, 5)));
        // The table outlives the readers, so only a write can wake them.
        let other = table.clone();
        let writer = spawn(move || count_up(&other, 3));
        count_up(&table, 2);
        readers.into_iter().chain([writer]).for_each(|thread| thread.join().unwrap());
    }
    // With the first only subscribers send, and with the second writers do too.
    check(|| listen(None));
    check(|| listen(Some(16)));
}

#[test]
fn a_subscriber_that_chases_a_writer_hears_its_last_event() {
    check(|| {
        let table = counter(None);
        let (mut events, other) = (table.subscribe(), table.clone());
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let _paused = runtime.as_ref().unwrap().enter();
        count_up(&table, 16);
        let writer = spawn(move || count_up(&other, 3));
        count_along(&mut events, 19);
        writer.join().unwrap();
    });
}

#[test]
fn a_write_that_has_returned_is_there_to_read_whoever_is_sending_it() {
    check(|| {
        let table = counter(None);
        let (mut own, mut other) = (table.subscribe(), table.subscribe());
        let other = spawn(move || (other.try_recv(), other.try_recv()));
        for expected in 1..=2 {
            count_up(&table, 1);
            assert_eq!(own.try_recv().unwrap().value(), Some(&expected));
        }
        other.join().unwrap();
    });
}

#[test]
fn a_subscriber_that_lags_among_writes_accounts_for_every_event_to_the_tables_end() {
    check(|| {
        let table = counter(Some(1));
        let mut events = table.subscribe();
        let writers = [table.clone(), table].map(|table| spawn(move || count_up(&table, 3)));
        let mut count = 0;
        while let Some(event) = block_on(unconstrained(events.recv())) {
            count += if let Event::Lagged { missed } = event { missed } else { 1 };
            assert!(event.value().is_none_or(|value| *value == count));
        }
        assert_eq!(count, 6);
        writers.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn no_event_outlasts_the_last_subscriber() {
    check(|| {
        let (table, token) = (Table::new(), Arc::new(()));
        let leavers = [(); 2].map(|()| table.subscribe()).map(|it| spawn(move || drop(it)));
        table.sync().set(0, token.clone());
        table.sync().delete(&0);
        leavers.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(Arc::strong_count(&token), 1);
    });
}
