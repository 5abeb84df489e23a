//! Loads that run in the caller, and merged batches, across the fleet.

use std::collections::HashMap;
use std::future::{pending, ready};
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{SystemTime, UNIX_EPOCH};

use ebbcache::{BatchLoader, BoxError, Loader, async_trait};
use futures::future::{join, join_all};
use futures::{FutureExt, poll};
use tokio::join;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use crate::fleet::*;

async fn init(node: &Node, key: u32, source: &Source) -> u64 {
    node.get_or_init(&key, || async { source.load(&key).await.unwrap().unwrap() }).await
}

pub async fn the_fleet_runs_one_init_however_slow(fleet: &Fleet) {
    let source = Source::new(false);
    let nodes = [fleet.node(0).await, fleet.node(1).await, fleet.loading(2, &source).await];
    let inits = join_all((0..2_000).map(|n| init(&nodes[n % 2], 1, &source)));
    let (values, loaded) = join!(inits, async {
        source.called(1).await;
        // Longer than a lease lasts unless it is renewed.
        let open = sleep(ms(3_500)).map(|()| source.is_open.send_replace(true));
        join!(nodes[2].get(&1), open).0
    });
    assert_eq!((values, loaded.unwrap()), (vec![1; 2_000], Some(1)));
    assert_eq!((source.calls(), fleet.stored(1).await), (1, Some(1)));
}

pub async fn a_write_on_any_node_beats_an_init(fleet: &Fleet) {
    let ((a, b), source) = (fleet.pair().await, Source::new(false));
    let (value, ()) = join!(init(&a, 1, &source), async {
        source.called(1).await;
        b.delete(&1).await.unwrap();
        source.is_open.send_replace(true);
    });
    assert_eq!((value, a.local().contains(&1), fleet.stored(1).await), (1, false, None));
}

pub async fn an_init_that_fails_panics_or_is_cancelled_frees_its_lease(fleet: &Fleet) {
    let builder = fleet.builder().error_backoff(HOUR);
    let (a, b): (Node, _) =
        (builder.build_shared(&fleet.stores[0]).await.unwrap(), fleet.node(1).await);
    let fail = |error| a.get_or_try_init(&0, move || yield_now().map(move |()| Err(error)));
    assert_eq!(join!(fail(1), fail(2)), (Err(1.into()), Err(1.into())));
    let panics = a.get_or_init(&1, || async { panic!("a bug in the init") });
    assert!(AssertUnwindSafe(panics).catch_unwind().await.is_err());
    // Before the store has answered, and then inside the init.
    assert!(poll!(Box::pin(a.get_or_init(&2, pending))).is_pending());
    let hung = Source::new(false);
    tokio::select!(_ = init(&a, 3, &hung) => unreachable!(), () = hung.called(1) => {});
    for key in 0..4 {
        assert_eq!(timeout(ms(2_000), b.get_or_init(&key, || ready(7))).await, Ok(7), "{key}");
        assert_eq!(a.get(&key).await.unwrap(), Some(7));
    }
}

pub async fn a_stalled_init_holds_nobody_past_load_timeout(fleet: &Fleet) {
    let hasty = async |node: usize| -> Node {
        fleet.builder().load_timeout(ms(500)).build_shared(&fleet.stores[node]).await.unwrap()
    };
    let (a, b, patient) = (hasty(0).await, hasty(1).await, fleet.node(2).await);
    for (key, stalling, waiting) in [(1, &a, &a), (2, &a, &b), (3, &patient, &b)] {
        let hung = Source::new(false);
        let (late, ()) = join!(init(stalling, key, &hung), async {
            hung.called(1).await;
            assert_eq!(timeout(ms(2_500), waiting.get_or_init(&key, || ready(7))).await, Ok(7));
            hung.is_open.send_replace(true);
        });
        assert_eq!(late, 1);
    }
    assert_eq!(fleet.stored(1).await, Some(7));

    let slowly = |n| a.get_or_init(&4, move || sleep(ms(800)).map(move |()| n));
    let values = join_all((0..20).map(slowly)).await;
    assert_eq!(values.iter().filter(|n| **n == 0).count(), 19, "it still answers its waiters");
}

pub async fn an_init_may_ask_for_its_own_key(fleet: &Fleet) {
    let a = fleet.node(0).await;
    let outer = a.get_or_init(&1, || a.get_or_init(&1, || ready(5)).map(|inner| inner + 1));
    assert_eq!((timeout(ms(2_000), outer).await, fleet.stored(1).await), (Ok(6), Some(6)));
}

pub async fn an_init_gives_a_value_that_cannot_be_stored(fleet: &Fleet) {
    let (a, ancient) = (fleet.table::<SystemTime, SystemTime>(0).await, UNIX_EPOCH - HOUR);
    for (key, value) in [(UNIX_EPOCH, ancient), (ancient, UNIX_EPOCH)] {
        let both = join!(
            a.get_or_init(&key, || yield_now().map(|()| value)),
            a.get_or_init(&key, pending)
        );
        assert_eq!(both, (value, value));
    }
    assert_eq!(a.local().stats().store_errors, 2);
    let stores = a.get_or_init(&UNIX_EPOCH, || ready(UNIX_EPOCH));
    assert_eq!(timeout(ms(2_000), stores).await, Ok(UNIX_EPOCH));
}

pub async fn one_caller_in_the_fleet_refreshes_with_its_init(fleet: &Fleet) {
    let node =
        |node: usize| fleet.builder().refresh_after(ms(1_000)).build_shared(&fleet.stores[node]);
    let (a, b, source) = (node(0).await.unwrap(), node(1).await.unwrap(), Source::new(false));
    a.set(1, 9).await.unwrap();
    assert_eq!(copy(&b, 1).await, Some(9));
    sleep(ms(1_010)).await;
    let (new, ()) = join!(init(&a, 1, &source), async {
        source.called(1).await;
        assert_eq!((init(&a, 1, &source).await, init(&b, 1, &source).await), (9, 9));
        source.is_open.send_replace(true);
    });
    assert_eq!((new, fleet.stored(1).await), (1, Some(1)));
    eventually(async || b.get(&1).await.unwrap() == Some(1)).await;
    assert_eq!(source.calls(), 1);
}

/// A query takes 300 ms, and then reads key `n - 1000` through the table for each key `n` above
/// that.
#[derive(Clone, Default)]
struct Rows {
    table: Arc<OnceLock<Node>>,
    queries: Arc<AtomicU64>,
}

#[async_trait]
impl BatchLoader<u32, u64> for Rows {
    async fn load_many(&self, keys: &[u32]) -> Result<HashMap<u32, u64>, BoxError> {
        self.queries.fetch_add(1, SeqCst);
        sleep(ms(300)).await;
        let needed = Vec::from_iter(keys.iter().filter_map(|key| key.checked_sub(1_000)));
        self.table.get().unwrap().get_many(needed).await?;
        Ok(keys.iter().map(|key| (*key, u64::from(*key))).collect())
    }
}

impl Rows {
    async fn on(fleet: &Fleet, node: usize) -> Self {
        let (rows, builder) = (Self::default(), fleet.builder().batch_window(HOUR));
        let table = builder.batch_loader(rows.clone()).build_shared(&fleet.stores[node]).await;
        rows.table.set(table.unwrap()).unwrap();
        rows
    }

    async fn get_each(&self, delay: u64, keys: impl IntoIterator<Item = u32>) {
        sleep(ms(delay)).await;
        let get = async |key| {
            assert_eq!(self.table.get().unwrap().get(&key).await.unwrap(), Some(key.into()))
        };
        join_all(keys.into_iter().map(get)).await;
    }
}

pub async fn misses_merge_and_a_batch_does_not_wait_for_its_own_lease(fleet: &Fleet) {
    let a = Rows::on(fleet, 0).await;
    timeout(ms(2_500), join(a.get_each(0, [0]), a.get_each(100, (1..100).chain([1_050]))))
        .await
        .unwrap();
    assert!(a.queries.load(SeqCst) <= 5, "{:?} queries", a.queries);
}

pub async fn batches_on_two_nodes_that_need_each_others_keys_end(fleet: &Fleet) {
    let (a, b) = (Rows::on(fleet, 0).await, Rows::on(fleet, 1).await);
    let ask = async |node: &Rows, first, own, theirs| {
        join!(
            node.get_each(0, [first]),
            node.get_each(100, [own, theirs + 1_000]),
            node.get_each(400, [theirs])
        )
    };
    timeout(ms(10_000), join(ask(&a, 1, 2, 4), ask(&b, 3, 4, 2))).await.unwrap();
}

pub async fn a_set_that_cannot_be_stored_removes_an_inits_value_and_no_written_one(fleet: &Fleet) {
    // A value is the number of its tags.
    let table = async |node: usize| -> Node {
        let builder = fleet.builder().tags_by(|_, count| (0..*count).map(|tag| format!("n{tag}")));
        builder.build_shared(&fleet.stores[node]).await.unwrap()
    };
    let (here, there) = (table(0).await, table(1).await);
    there.set(1, 1).await.unwrap();
    there.get_or_init(&2, || async { 1 }).await;
    for key in [1, 2] {
        assert_eq!(here.set(key, 65).await.unwrap_err().kind(), ebbcache::ErrorKind::TooLarge);
    }
    assert_eq!(here.get_many([1, 2]).await.unwrap(), [(1, 1)].into());
    eventually(async || there.get(&2).await.unwrap().is_none()).await;
    assert_eq!(fleet.stored(1).await, Some(1));
}
