//! Writers that have to wait for a shard's lock.

use std::sync::{Arc, Condvar, Mutex, mpsc};
use std::thread;

use ebbcache::Table;
use futures::executor::block_on;

use crate::support::*;

/// A reader stays inside `clone`, and so holds the read lock, until the next has come in. The lock
/// is then never free, unless the table holds a reader back.
#[derive(Default)]
struct Relay(Arc<(Mutex<u32>, Condvar)>);

impl Clone for Relay {
    fn clone(&self) -> Self {
        let (entered, changed) = &*self.0;
        let mut count = entered.lock().unwrap();
        *count += 1;
        changed.notify_all();
        let own = *count;
        drop(changed.wait_timeout_while(count, ms(200), |count| *count == own).unwrap());
        Self(self.0.clone())
    }
}

#[test]
fn readers_that_always_overlap_do_not_starve_a_writer() {
    const READS: u32 = 50_000;
    let (table, relay) = (Table::new(), Relay::default());
    let gate = relay.0.clone();
    block_on(table.set(1, Some(relay)));
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| (0..READS).find(|_| block_on(table.get(&1)).flatten().is_none()));
        }
        drop(gate.1.wait_while(gate.0.lock().unwrap(), |count| *count < 10).unwrap());
        block_on(table.set(1, None));
    });
    assert!(*gate.0.lock().unwrap() < READS, "the writer waited until the readers stopped");
}

#[test]
fn a_set_that_waits_past_the_old_deadline_replaces_nothing() {
    // Nobody drives the expirer, so it cannot be first to the lock.
    let undriven = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let table = Table::builder().runtime(undriven.handle().clone()).build();
    block_on(table.set_with(1, "old", ms(500)));
    thread::scope(|scope| {
        let mut writer = None;
        block_on(table.delete_if(&1, |_| {
            writer = Some(scope.spawn(|| block_on(table.set(1, "new"))));
            thread::sleep(ms(510));
            false
        }));
        assert_eq!(writer.expect("the entry was live").join().unwrap(), None);
    });
    assert_eq!(table.stats().expired, 1);
}

#[test]
fn most_accessed_drops_its_spare_copies_under_no_lock() {
    /// Its `Drop` waits for a write to every shard, which it could not do under a shard's lock.
    #[derive(Clone)]
    struct Value(Arc<Mutex<Option<Table<u32, Value>>>>, Arc<Mutex<Vec<bool>>>);
    impl Drop for Value {
        fn drop(&mut self) {
            let Some(table) = self.0.lock().unwrap().take() else { return };
            let (end, ended) = mpsc::channel();
            thread::spawn(move || (block_on(table.clear()), end.send(())));
            self.1.lock().unwrap().push(ended.recv_timeout(secs(10)).is_ok());
        }
    }
    let (table, value) = (Table::new(), Value(Arc::default(), Arc::default()));
    for key in 0..1_000 {
        block_on(table.set(key, value.clone()));
    }
    // Only the last in the table's order has a hit, so it displaces the first.
    block_on(table.touch(&table.iter().last().unwrap().0));
    *value.0.lock().unwrap() = Some(table.clone());
    assert_eq!(table.most_accessed(1)[0].1.hits, 1);
    assert_eq!(*value.1.lock().unwrap(), [true]);
}
