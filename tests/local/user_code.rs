//! User code that panics, or calls back into the table.

use std::hash::{Hash, Hasher};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use ebbcache::{ErrorKind, Expiry, Table, WeakTable};
use futures::FutureExt;
use tokio::time::sleep;

use crate::support::*;

async fn panics(call: impl Future) -> bool {
    AssertUnwindSafe(call).catch_unwind().await.is_err()
}

#[tokio::test]
async fn a_panicking_closure_changes_nothing() {
    let weigh = |_: &u8, n: &u64| 100 / (*n % 7);
    let expiry = |_: &u8, n: &u64| if *n == 8 { panic!() } else { Expiry::NEVER };
    let table = Table::builder().max_weight(1_000, weigh).expiry_by(expiry).build();
    table.set(1, 1).await;
    let mut events = table.subscribe();
    assert!(panics(table.update(&1, |_| panic!())).await);
    assert!(panics(table.upsert(2, HOUR, |_| panic!())).await);
    assert!(panics(table.delete_if(&1, |_| panic!())).await);
    assert!(panics(table.retain(|_, _| panic!())).await);
    assert!(panics(table.update(&1, |_| 7)).await);
    for bad in [7, 8] {
        assert!(panics(table.set(1, bad)).await);
        let error = table.get_or_load(&2, move || async move { Ok(bad) }).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Panicked);
    }
    assert_eq!((table.get(&1).await, table.weight(), events.try_recv()), (Some(1), 100, None));
    assert_eq!(table.get_or_load(&2, || async { Ok(2) }).await.unwrap(), 2);
}

#[tokio::test(start_paused = true)]
async fn the_expirer_outlives_panicking_drops_and_filters() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new(()));
        }
    }
    let table = Table::builder().expiry(secs(1)).build();
    for is_heard in [false, true] {
        for n in 0..300 {
            table.set(n, Arc::new(Bomb)).await;
        }
        let _events = is_heard
            .then(|| table.subscribe_filtered(1, |_| std::panic::resume_unwind(Box::new(()))));
        sleep(secs(2)).await;
        assert!(table.is_empty());
    }
}

#[tokio::test]
async fn a_key_that_panics_mid_batch_leaves_the_others_loadable() {
    #[derive(Clone, PartialEq, Eq)]
    struct Touchy(u8);
    impl Hash for Touchy {
        fn hash<H: Hasher>(&self, state: &mut H) {
            state.write_u8(100 / self.0);
        }
    }
    let table = Table::builder().loader_fn(|key: Touchy| async move { Ok(Some(key.0)) }).build();
    assert!(panics(table.get_many([Touchy(1), Touchy(0)])).await);
    assert_eq!(table.get(&Touchy(1)).await.unwrap(), Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_values_drop_may_look_at_the_table() {
    struct Nosy(WeakTable<u8, Arc<Nosy>>, Arc<AtomicUsize>);
    impl Drop for Nosy {
        fn drop(&mut self) {
            self.0.upgrade().unwrap().iter().count();
            self.1.fetch_add(1, SeqCst);
        }
    }
    for is_heard in [false, true] {
        let (table, looks) =
            (Table::builder().max_entries(1).event_buffer(1).build(), Arc::default());
        let events = is_heard.then(|| (table.subscribe(), table.watch(&1)));
        let nosy = || Arc::new(Nosy(table.downgrade(), Arc::clone(&looks)));
        table.set(1, nosy()).await;
        table.update(&1, |_| nosy()).await;
        table.set_if_absent(1, nosy(), HOUR).await;
        table.set_with(2, nosy(), secs(1)).await;
        sleep(secs(2)).await;
        table.set(1, nosy()).await;
        table.retain(|_, _| false).await;
        table.set(1, nosy()).await;
        table.clear().await;
        drop(events);
        assert_eq!(looks.load(SeqCst), 6);
    }
}

#[tokio::test]
async fn a_panicking_clone_spoils_neither_resize_nor_a_drop_that_looks() {
    struct Unique(WeakTable<u8, Unique>);
    impl Clone for Unique {
        fn clone(&self) -> Self {
            panic!()
        }
    }
    impl Drop for Unique {
        fn drop(&mut self) {
            self.0.upgrade().inspect(|table| assert!(!table.contains(&255)));
        }
    }
    let table = Table::new();
    for key in 0..100 {
        table.set(key, Unique(table.downgrade())).await;
    }
    table.resize(10).await;
    let _events = table.subscribe();
    assert!(panics(table.set(255, Unique(table.downgrade()))).await);
    assert_eq!(table.len(), 10);
}

#[tokio::test]
async fn the_copies_of_an_event_that_a_clone_cuts_short_drop_unlocked() {
    static CLONES_LEFT: AtomicUsize = AtomicUsize::new(0);
    #[derive(PartialEq, Eq, Hash)]
    struct Fuse;
    impl Clone for Fuse {
        fn clone(&self) -> Self {
            assert_ne!(CLONES_LEFT.fetch_sub(1, SeqCst), 0);
            Self
        }
    }
    #[derive(Clone)]
    struct Looker(Fuse, WeakTable<Fuse, Looker>);
    impl Drop for Looker {
        fn drop(&mut self) {
            self.1.upgrade().inspect(|table| _ = table.contains(&self.0));
        }
    }
    let table = Table::new();
    let mut events = table.subscribe();
    for (name, clones, len) in [("added", 2, 0), ("replaced", 3, 1)] {
        for allowed in 0..=clones {
            assert_eq!((table.len(), events.try_recv().is_none()), (len, true));
            CLONES_LEFT.store(allowed, SeqCst);
            let set = table.set(Fuse, Looker(Fuse, table.downgrade()));
            assert_eq!(panics(set).await, allowed < clones);
        }
        CLONES_LEFT.store(usize::MAX, SeqCst);
        assert_eq!(events.try_recv().unwrap().name(), name);
    }
}
