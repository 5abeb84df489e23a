//! User code that calls its table: under a lock it panics with the rule, and elsewhere it works.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Barrier, LazyLock, Mutex, mpsc};

use ebbcache::{Change, Events, Table, WeakTable};
use futures::FutureExt;

use crate::support::*;

/// The message of the panic that `call` ends in. It fails if `call` blocks.
fn panic_of(call: impl FnOnce() + Send + 'static) -> Option<String> {
    let (end, ended) = mpsc::channel();
    std::thread::spawn(move || {
        let payload = catch_unwind(AssertUnwindSafe(call)).err();
        end.send(payload.map(|payload| payload.downcast_ref::<&str>().unwrap().to_string()))
    });
    ended.recv_timeout(secs(20)).expect("it blocked")
}

#[test]
fn any_call_under_the_lock_panics_with_the_rule_whatever_its_key() {
    type Call = fn(&Table<u32, u32>, u32);
    let calls: [Call; 5] = [
        |table, key| _ = table.contains(&key),
        |table, key| _ = table.sync().get(&key),
        |table, key| _ = table.sync().set(key, 0),
        |table, _| _ = table.iter().count(),
        |table, _| table.sync().clear(),
    ];
    for (call, key) in calls.into_iter().flat_map(|call| [(call, 1), (call, 2)]) {
        let table = Table::new();
        table.sync().set(1, 7);
        let inner = table.clone();
        let update = move || _ = inner.sync().update(&1, |_| (call(&inner, key), 0).1);
        assert!(panic_of(update).unwrap().contains("must not call the table"));
        assert_eq!((table.sync().update(&1, |n| n + 1), table.len()), (Some(8), 1));
    }
}

#[test]
fn so_does_a_clone_that_writes_a_call_by_way_of_another_table_and_a_nested_retain() {
    static TABLE: LazyLock<Table<u8, Writes>> = LazyLock::new(Table::new);
    struct Writes;
    impl Clone for Writes {
        fn clone(&self) -> Self {
            TABLE.sync().delete(&1);
            Self
        }
    }
    TABLE.sync().set(1, Writes);
    assert!(panic_of(|| _ = TABLE.sync().get(&1)).unwrap().contains("its own lock"));

    let roundabout = || {
        let other = Table::new();
        TABLE.sync().delete_if(&1, |_| other.sync().upsert(1, HOUR, |_| TABLE.contains(&1)).value);
    };
    assert!(panic_of(roundabout).unwrap().contains("its own lock"));

    let nested = || {
        let table = Table::new();
        table.sync().set(1, 1);
        table.sync().retain(|_, _| (table.sync().retain(|_, _| true), true).1);
    };
    assert!(panic_of(nested).unwrap().contains("`retain`"));
}

#[test]
fn two_tables_that_wait_under_each_others_locks_end_in_one_panic() {
    let (a, b, both_locked) = (Table::new(), Table::new(), Arc::new(Barrier::new(2)));
    let threads = [(a.clone(), b.clone()), (b, a)].map(|(own, other): (_, Table<u8, bool>)| {
        let both_locked = both_locked.clone();
        let look = move |_: Option<&bool>| (both_locked.wait(), other.contains(&1)).1;
        std::thread::spawn(move || panic_of(move || _ = own.sync().upsert(1, HOUR, look)))
    });
    let panics = Vec::from_iter(threads.into_iter().filter_map(|thread| thread.join().unwrap()));
    assert!(matches!(&panics[..], [only] if only.contains("each other's locks")), "{panics:?}");
}

#[test]
fn a_filter_that_calls_the_table_costs_its_subscriber_the_event_and_says_so() {
    let outcome = panic_of(|| {
        let table = Table::new();
        let inner = table.downgrade();
        let mut events = table
            .subscribe_filtered(8, move |_| inner.upgrade().unwrap().sync().set(1, 2).is_some());
        table.sync().set(1, 1);
        assert_eq!((drain(&mut events), table.sync().get(&1)), (vec!["lagged 1".into()], Some(1)));
    });
    assert_eq!(outcome, None);
}

#[tokio::test(start_paused = true)]
async fn a_drop_may_call_the_table_when_computes_meet_or_retain_removes_its_value() {
    static TABLE: LazyLock<Table<Looks, Option<Arc<Parent>>>> = LazyLock::new(Table::new);
    #[derive(Clone, PartialEq, Eq, Hash)]
    struct Looks(u8);
    impl Drop for Looks {
        fn drop(&mut self) {
            TABLE.sync().get_equivalent(&Nobody);
        }
    }
    #[derive(Hash)]
    struct Nobody;
    impl ebbcache::Equivalent<Looks> for Nobody {
        fn equivalent(&self, _: &Looks) -> bool {
            false
        }
    }
    struct Parent;
    impl Drop for Parent {
        fn drop(&mut self) {
            TABLE.sync().retain(|_, _| false);
        }
    }
    let store = |value| {
        let slowly = |_| tokio::time::sleep(ms(1)).map(|()| Ok::<_, ()>(Change::Set(value)));
        TABLE.compute(Looks(1), slowly).map(|result| result.is_ok())
    };
    assert_eq!(tokio::join!(biased; store(None), store(Some(Arc::new(Parent)))), (true, true));
    TABLE.set(Looks(2), None).await;
    TABLE.retain(|_, value| value.is_none()).await;
    assert!(TABLE.is_empty());
}

#[test]
fn a_values_drop_may_write_subscribe_and_own_a_subscription() {
    struct Busy {
        table: WeakTable<u8, Option<Arc<Busy>>>,
        _events: Mutex<Events<u8, Option<Arc<Busy>>>>,
        drops: mpsc::Sender<()>,
    }
    impl Drop for Busy {
        fn drop(&mut self) {
            let Some(table) = self.table.upgrade() else { return };
            table.sync().set(1, None);
            drop((table.subscribe(), table.watch(&1)));
            self.drops.send(()).unwrap();
        }
    }
    let outcome = panic_of(|| {
        let (table, (drops, dropped)) = (Table::builder().event_buffer(2).build(), mpsc::channel());
        let _unread = (table.subscribe(), table.watch(&1));
        for _ in 0..5 {
            let (table, _events) = (table.downgrade(), table.subscribe().into());
            let busy = Busy { table: table.clone(), _events, drops: drops.clone() };
            let table = table.upgrade().unwrap();
            table.sync().set(1, Some(Arc::new(busy)));
            // The last of these overwrites the event that holds the last of the value.
            (0..3).for_each(|_| _ = table.sync().set(1, None));
        }
        assert_eq!(dropped.try_iter().count(), 5);
    });
    assert_eq!(outcome, None);
}
