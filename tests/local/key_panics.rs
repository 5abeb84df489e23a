//! A key whose `Eq` or `Clone` panics, at each of its calls in turn.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::mpsc;

use ebbcache::{ErrorKind, Table, WeakTable};
use futures::FutureExt;
use tokio::time::sleep;

use crate::support::*;

thread_local!(static CALLS_UNTIL_PANIC: Cell<i32> = const { Cell::new(-1) });

fn count_down() {
    if CALLS_UNTIL_PANIC.replace(CALLS_UNTIL_PANIC.get() - 1) == 0 {
        resume_unwind(Box::new(()));
    }
}

#[derive(Eq)]
struct Fragile;

impl std::hash::Hash for Fragile {
    fn hash<H>(&self, _: &mut H) {}
}

impl PartialEq for Fragile {
    fn eq(&self, _: &Self) -> bool {
        count_down();
        true
    }
}

impl Clone for Fragile {
    fn clone(&self) -> Self {
        count_down();
        Self
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_while_a_refresh_starts_does_not_let_it_undo_a_write() {
    for nth in 0..12 {
        let load = |_| sleep(ms(5)).map(|()| Ok(Some("loaded")));
        let table = Table::builder().refresh_after(ms(10)).loader_fn(load).build();
        table.set(Fragile, "first").await;
        sleep(ms(20)).await;
        CALLS_UNTIL_PANIC.set(nth);
        _ = AssertUnwindSafe(table.get(&Fragile)).catch_unwind().await;
        CALLS_UNTIL_PANIC.set(-1);
        table.set(Fragile, "written").await;
        sleep(ms(8)).await;
        assert_eq!(table.peek(&Fragile).unwrap().value, "written", "at call {nth}");
    }
}

#[derive(Clone)]
struct LooksWhenDropped(WeakTable<Fragile, Self>);

impl Drop for LooksWhenDropped {
    fn drop(&mut self) {
        self.0.upgrade().map(|table| table.contains(&Fragile));
    }
}

#[test]
fn a_panic_while_a_value_turns_stale_drops_nothing_under_the_lock() {
    #[tokio::main(flavor = "current_thread", start_paused = true)]
    async fn entries_left(nth: i32) -> usize {
        let table = Table::builder().expiry(ms(10)).stale_if_error(HOUR).build();
        table.set(Fragile, LooksWhenDropped(table.downgrade())).await;
        CALLS_UNTIL_PANIC.set(nth);
        sleep(ms(20)).await;
        table.len()
    }
    for nth in 0..3 {
        let (end, ended) = mpsc::channel();
        std::thread::spawn(move || end.send(entries_left(nth)));
        assert_eq!(ended.recv_timeout(secs(10)), Ok(0), "at call {nth}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_as_a_load_begins_fails_that_key_at_once_and_as_a_panic() {
    let load = |_| sleep(secs(1)).map(|()| Ok(Some(())));
    let table = Table::builder().loader_fn(load).build();
    let mut both = Box::pin(table.get_many([(0, Fragile), (1, Fragile)]));
    let mut first = Box::pin(table.get(&(0, Fragile)));
    assert!((&mut both).now_or_never().is_none() && (&mut first).now_or_never().is_none());
    CALLS_UNTIL_PANIC.set(0);
    run_tasks().await;
    assert_eq!(first.now_or_never().unwrap().unwrap_err().kind(), ErrorKind::Panicked);
}
