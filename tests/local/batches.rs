//! Misses and refreshes that merge across callers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use ebbcache::{
    BatchLoader, BoxError, Builder, Change, Error, ErrorKind, LoadingTable, Table,
    WeakLoadingTable, async_trait,
};
use futures::future::{join_all, try_join_all};
use futures::{FutureExt, poll};
use tokio::join;
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

type Rows = LoadingTable<u32, u32>;
/// The milliseconds at which a query began, and its keys.
type Query = (u128, Vec<u32>);

/// A query takes 100 ms, and then reads what its keys `need` through the table.
#[derive(Clone)]
struct Database {
    start: Instant,
    queries: Arc<Mutex<Vec<Query>>>,
    table: Arc<OnceLock<WeakLoadingTable<u32, u32>>>,
    need: fn(u32) -> Option<u32>,
    reads: Reads,
}

#[derive(Clone, Copy)]
enum Reads {
    Together,
    SideBySide,
    FromATask,
}

#[async_trait]
impl BatchLoader<u32, u32> for Database {
    async fn load_many(&self, keys: &[u32]) -> Result<HashMap<u32, u32>, BoxError> {
        self.queries.lock().unwrap().push((self.start.elapsed().as_millis(), keys.to_vec()));
        sleep(ms(100)).await;
        let needed = Vec::from_iter(keys.iter().filter_map(|key| (self.need)(*key)));
        let table = self.table.get().unwrap().upgrade().unwrap();
        match self.reads {
            Reads::Together => _ = table.get_many(needed).await?,
            Reads::SideBySide => _ = try_join_all(needed.iter().map(|key| table.get(key))).await?,
            Reads::FromATask => {
                let one_by_one = async move {
                    for key in needed {
                        table.get(&key).await?;
                    }
                    Ok::<_, BoxError>(())
                };
                tokio::spawn(one_by_one).await??;
            }
        }
        Ok(keys.iter().map(|key| (*key, key * 10)).collect())
    }
}

impl Database {
    fn queries(&self) -> Vec<Query> {
        self.queries.lock().unwrap().clone()
    }

    fn sizes(&self) -> Vec<(u128, usize)> {
        self.queries().into_iter().map(|(at, keys)| (at, keys.len())).collect()
    }
}

fn nested(builder: Builder<u32, u32>, need: fn(u32) -> Option<u32>) -> (Rows, Database) {
    reading(builder, need, Reads::Together)
}

fn reading(
    builder: Builder<u32, u32>,
    need: fn(u32) -> Option<u32>,
    reads: Reads,
) -> (Rows, Database) {
    let (queries, table) = Default::default();
    let database = Database { start: Instant::now(), queries, table, need, reads };
    let table = builder.batch_loader(database.clone()).build();
    database.table.set(table.downgrade()).unwrap();
    (table, database)
}

fn flat(builder: Builder<u32, u32>) -> (Rows, Database) {
    nested(builder, |_| None)
}

async fn get_at(table: &Rows, at: u64, key: u32) -> Result<(), ErrorKind> {
    if at > 0 {
        sleep(ms(at)).await;
    }
    assert_eq!(table.get(&key).await.map_err(|error| error.kind())?, Some(key * 10));
    Ok(())
}

async fn get_each(table: &Rows, times_and_keys: impl IntoIterator<Item = (u64, u32)>) {
    let gets = times_and_keys.into_iter().map(|(at, key)| get_at(table, at, key));
    try_join_all(gets.map(tokio::task::unconstrained)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_miss_goes_at_once_or_when_the_window_passes_or_a_batch_ends() {
    let (table, database) = flat(Table::builder().batch_window(ms(30)));
    get_each(&table, [(0, 1), (10, 2), (35, 3), (90, 4), (105, 5), (500, 6)]).await;
    let expected = [(0, vec![1]), (40, vec![2, 3]), (100, vec![4]), (135, vec![5]), (500, vec![6])];
    assert_eq!(database.queries(), expected);
}

#[tokio::test(start_paused = true)]
async fn merging_stops_at_a_thousand_keys_and_one_get_many_stays_whole() {
    let (table, database) = flat(Table::builder());
    get_each(&table, (0..2_500).map(|key| (0, key))).await;
    assert_eq!(database.sizes(), [(0, 1), (0, 1_000), (0, 1_000), (1, 499)]);

    let (table, database) = flat(Table::builder());
    let (_, many) = join!(get_each(&table, [(0, 0), (0, 1)]), table.get_many(10..3_010));
    assert_eq!((many.unwrap().len(), database.sizes()), (3_000, vec![(0, 1), (0, 1), (0, 3_000)]));
}

#[tokio::test(start_paused = true)]
async fn max_batch_splits_and_a_zero_window_turns_merging_off() {
    let (table, database) = flat(Table::builder().max_batch(4));
    join!(table.get_many(0..10), get_at(&table, 0, 10)).0.unwrap();
    assert_eq!(database.sizes(), [(0, 4), (0, 4), (1, 3)]);

    let (table, database) = flat(Table::builder().max_batch(0).batch_window(Duration::MAX));
    table.get_many(0..2).await.unwrap();
    assert_eq!(database.sizes(), [(0, 1), (0, 1)]);

    let (table, database) = flat(Table::builder().batch_window(ms(0)).max_concurrent_loads(1));
    get_each(&table, [(0, 1), (0, 2), (0, 3)]).await;
    assert_eq!(database.sizes(), [(0, 1), (100, 1), (200, 1)]);
}

#[tokio::test(start_paused = true)]
async fn refreshes_merge_with_each_other_and_with_misses() {
    let (table, database) = flat(Table::builder().refresh_after(secs(1)));
    (0..500).for_each(|key| _ = table.sync().set(key, key * 10));
    get_each(&table, (0..501).map(|key| (1_000, key))).await;
    assert_eq!(database.sizes(), [(1_000, 1), (1_001, 500)]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_is_held_back_goes_on_filling_and_drops_deserted_keys() {
    let (table, database) = flat(Table::builder().max_concurrent_loads(1));
    let deserted = timeout(ms(30), get_at(&table, 20, 9));
    assert!(join!(get_each(&table, [(0, 1), (10, 2), (50, 3), (99, 4)]), deserted).1.is_err());
    assert_eq!(database.queries(), [(0, vec![1]), (100, vec![2, 3, 4])]);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_waits_only_for_company_loads_although_its_caller_left() {
    let (table, database) = flat(Table::builder());
    assert!([1, 2].iter().all(|key| table.get(key).now_or_never().is_none()));
    assert_eq!(table.get_via(&3, || async { Ok(Some(3)) }).await.unwrap(), Some(3));
    assert_eq!(database.start.elapsed(), ms(0), "a closure's load waits for no batch");
    sleep(secs(1)).await;
    assert_eq!(table.len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_write_revokes_only_its_own_key_and_no_key_is_sent_twice() {
    let (table, database) = flat(Table::builder().batch_window(ms(30)));
    join!(get_each(&table, [(0, 1), (0, 2), (0, 3), (0, 4), (20, 2)]), async {
        sleep(ms(10)).await;
        table.delete(&2).await;
        sleep(ms(50)).await;
        table.set(3, 7).await;
    });
    assert_eq!(database.queries()[1..], [(30, vec![2, 3, 4])]);
    assert_eq!([2, 3, 4].map(|key| table.sync().get(&key)), [Some(20), Some(7), Some(40)]);
}

#[tokio::test(start_paused = true)]
async fn each_caller_in_a_batch_keeps_its_own_timeout() {
    let (table, database) = flat(Table::builder().max_concurrent_loads(1).load_timeout(ms(150)));
    let gets =
        [(0, 1), (10, 2), (20, 3), (60, 4), (70, 5)].map(|(at, key)| get_at(&table, at, key));
    let late = Err(ErrorKind::TimedOut);
    assert_eq!(join_all(gets).await, [Ok(()), late, late, Ok(()), Ok(())]);
    assert_eq!(database.sizes(), [(0, 1), (100, 4)]);
}

#[tokio::test(start_paused = true)]
async fn a_nested_load_is_never_held_back() {
    let builder = || Table::builder().batch_window(HOUR).max_concurrent_loads(1);
    let (table, database) = nested(builder(), |key| (key == 1).then_some(2));
    get_each(&table, [(0, 1), (0, 3)]).await;
    assert_eq!(database.queries(), [(0, vec![1]), (100, vec![2]), (200, vec![3])]);

    let (table, database) = nested(builder(), |key| (key == 1).then_some(2));
    get_each(&table, [(0, 1), (0, 2)]).await;
    assert_eq!(database.queries(), [(0, vec![1]), (100, vec![2])]);

    let ((table, database), pages) =
        (flat(Table::builder().batch_window(HOUR)), Table::<u32, ()>::new());
    let page = || get_each(&table, [(10, 3), (20, 2)]);
    join!(get_each(&table, [(0, 1), (0, 2)]), pages.get_or_init(&1, page));
    assert_eq!(database.queries(), [(0, vec![1]), (10, vec![3]), (20, vec![2])]);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_its_own_merged_batch_needs_loads_again_alone() {
    let (table, database) = nested(Table::builder(), |key| (key == 2).then_some(3));
    get_each(&table, [(0, 1), (0, 2), (0, 3)]).await;
    assert_eq!(database.queries()[1..], [(1, vec![2, 3]), (101, vec![3])]);

    let (table, database) = nested(Table::builder(), |key| (key == 3).then_some(3));
    let results = join_all([1, 2, 3].map(|key| get_at(&table, 0, key))).await;
    assert_eq!(results, [Ok(()), Ok(()), Err(ErrorKind::Cycle)]);
    assert_eq!(database.queries().len(), 5, "each key of the failed batch is tried once more");
}

#[tokio::test(start_paused = true)]
async fn merged_batches_that_need_each_others_keys_do_not_wait_for_ever() {
    let need = |key| [(2, 5), (4, 3)].into_iter().find(|pair| pair.0 == key).map(|pair| pair.1);
    let (table, database) = nested(Table::builder(), need);
    get_each(&table, [(0, 1), (0, 2), (0, 3), (10, 4), (10, 5)]).await;
    assert_eq!(database.queries()[1..], [(1, vec![2, 3]), (11, vec![4, 5]), (111, vec![3])]);
}

#[tokio::test(start_paused = true)]
async fn a_nested_batch_for_several_callers_finds_only_true_cycles() {
    let tree = |key| {
        [(1, 10), (2, 20), (10, 20)].into_iter().find(|pair| pair.0 == key).map(|pair| pair.1)
    };
    let (table, database) = nested(Table::builder(), tree);
    get_each(&table, [(0, 0), (0, 1), (0, 2)]).await;
    assert_eq!(database.queries()[2..], [(101, vec![10, 20]), (201, vec![20])]);

    let (table, database) = nested(Table::builder(), |key| (key > 0).then(|| key % 2 + 1));
    let results = join_all([0, 1, 2].map(|key| get_at(&table, 0, key))).await;
    assert_eq!(results[1..], [Err(ErrorKind::Cycle); 2]);
    assert!(database.queries().len() <= 12, "{:?}", database.queries());
}

#[tokio::test(start_paused = true)]
async fn a_circle_that_a_lone_load_closes_through_a_merged_batch_is_broken_too() {
    let need = |key| [(2, 5), (5, 3)].into_iter().find(|pair| pair.0 == key).map(|pair| pair.1);
    let (table, database) = nested(Table::builder(), need);
    get_each(&table, [(0, 1), (0, 2), (0, 3), (10, 5)]).await;
    assert_eq!(database.queries()[1..], [(1, vec![2, 3]), (11, vec![5]), (111, vec![3])]);
}

#[tokio::test(start_paused = true)]
async fn a_circle_through_an_init_that_took_over_is_broken_too() {
    let (table, database) = nested(Table::builder(), |key| (key == 3).then_some(9));
    let cancelled = timeout(ms(10), table.get_or_init(&9, std::future::pending));
    let successor =
        table.get_or_init(&9, || get_at(&table, 0, 2).map(|got| got.map_or(0, |()| 90)));
    let (.., value) =
        join!(biased; get_each(&table, [(0, 1), (0, 2), (0, 3)]), cancelled, successor);
    assert_eq!((value, &database.queries()[2..]), (90, &[(101, vec![9])][..]));
}

#[test]
fn a_runtime_that_is_idle_or_gone_holds_up_no_other() {
    let runtime = || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_time().start_paused(true).build().unwrap()
    };
    let (idle, busy, (table, _)) =
        (runtime(), runtime(), flat(Table::builder().batch_window(HOUR)));
    let mut waiting = Box::pin(table.get(&2));
    idle.block_on(async {
        assert!(table.get(&1).now_or_never().is_none() && poll!(&mut waiting).is_pending());
    });
    busy.block_on(get_each(&table, [(0, 3), (0, 4)]));
    drop(idle);
    assert_eq!(busy.block_on(waiting).unwrap(), Some(20));
    busy.block_on(get_each(&table, [(0, 1), (0, 2)]));
}

#[tokio::test(start_paused = true)]
async fn a_key_that_its_batch_reads_from_a_spawned_task_loads_alone_after_a_second() {
    let need = |key| (key == 2).then_some(3);
    let (table, database) = reading(Table::builder(), need, Reads::FromATask);
    get_each(&table, [(0, 1), (0, 2), (0, 3)]).await;
    assert_eq!(database.queries()[1..], [(1, vec![2, 3]), (1_001, vec![3])]);

    let need = |key| (1..=50).contains(&key).then_some(key + 50);
    let (table, database) = reading(Table::builder(), need, Reads::FromATask);
    get_each(&table, (0..=100).map(|key| (0, key))).await;
    assert!(database.queries().len() == 52 && database.start.elapsed() < secs(10));
}

#[tokio::test(start_paused = true)]
async fn callers_that_join_a_slow_batch_cost_its_source_one_query_a_second() {
    struct Slow(Arc<Mutex<usize>>);
    #[async_trait]
    impl BatchLoader<u32, u32> for Slow {
        async fn load_many(&self, keys: &[u32]) -> Result<HashMap<u32, u32>, BoxError> {
            *self.0.lock().unwrap() += 1;
            sleep(ms(3_500)).await;
            Ok(keys.iter().map(|key| (*key, key * 10)).collect())
        }
    }
    for (limit, expected) in [(usize::MAX, 1 + 3), (1, 1)] {
        let queries = Arc::default();
        let builder = Table::builder().max_concurrent_loads(limit);
        let table = builder.batch_loader(Slow(Arc::clone(&queries))).build();
        join!(table.get_many(0..500), get_each(&table, (0..500).map(|key| (10, key)))).0.unwrap();
        assert_eq!(*queries.lock().unwrap(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_source_that_refuses_keys_alone_still_answers_them_in_its_batch() {
    struct Busy(Arc<Mutex<usize>>);
    #[async_trait]
    impl BatchLoader<u32, u32> for Busy {
        async fn load_many(&self, keys: &[u32]) -> Result<HashMap<u32, u32>, BoxError> {
            *self.0.lock().unwrap() += 1;
            if keys.len() == 1 {
                return Err("the pool is full".into());
            }
            sleep(ms(3_500)).await;
            Ok(keys.iter().map(|key| (*key, key * 10)).collect())
        }
    }
    let queries = Arc::default();
    let table = Table::builder().batch_loader(Busy(Arc::clone(&queries))).build();
    join!(table.get_many(0..500), get_each(&table, (0..500).map(|key| (10, key)))).0.unwrap();
    assert_eq!(*queries.lock().unwrap(), 1 + 3);
}

#[tokio::test(start_paused = true)]
async fn the_retries_of_a_failed_batch_may_need_each_others_keys() {
    /// Key 9 fails its query, and `child` needs `parent`.
    struct Tree(Arc<OnceLock<WeakLoadingTable<u32, u32>>>, u32, u32);
    #[async_trait]
    impl BatchLoader<u32, u32> for Tree {
        async fn load_many(&self, keys: &[u32]) -> Result<HashMap<u32, u32>, BoxError> {
            let Self(table, child, parent) = self;
            sleep(ms(10 * keys.len() as u64)).await;
            if keys.contains(&9) {
                return Err("key 9 is malformed".into());
            }
            if keys.contains(child) {
                table.get().unwrap().upgrade().unwrap().get(parent).await?;
            }
            Ok(keys.iter().map(|key| (*key, key * 10)).collect())
        }
    }
    let pairs = (1..9).flat_map(|child| (1..9).map(move |parent| (child, parent)));
    for (child, parent) in pairs.filter(|(child, parent)| child != parent) {
        let (own, start) = (Arc::new(OnceLock::new()), Instant::now());
        let table = Table::builder().batch_loader(Tree(own.clone(), child, parent)).build();
        own.set(table.downgrade()).unwrap();
        let results = join_all((0..10).map(|key| get_at(&table, 0, key))).await;
        assert_eq!(results[..9], [Ok(()); 9], "{child} needs {parent}");
        assert!(start.elapsed() < secs(1), "{child} needs {parent}");
    }
}

#[tokio::test(start_paused = true)]
async fn calls_of_get_many_may_need_their_own_and_each_others_keys() {
    let need = |key| [(1, 3), (4, 2), (5, 6)].into_iter().find(|it| it.0 == key).map(|it| it.1);
    let (table, _) = nested(Table::builder(), need);
    let later = sleep(ms(2)).then(|()| table.get_many([3, 4]));
    let (first, second) = join!(table.get_many([1, 2]), later);
    assert_eq!((first.unwrap().len(), second.unwrap().len()), (2, 2));
    assert_eq!(table.get_many([5, 6]).await.unwrap().len(), 2);
    assert_eq!(table.stats().load_errors, 0);
}

#[tokio::test(start_paused = true)]
async fn merging_makes_no_deadlock_of_a_compute() {
    /// Loading key 2 counts a visit.
    struct Counting(Table<u8, u32>);
    #[async_trait]
    impl BatchLoader<u32, u32> for Counting {
        async fn load_many(&self, keys: &[u32]) -> Result<HashMap<u32, u32>, BoxError> {
            sleep(ms(100)).await;
            if keys.contains(&2) {
                let add =
                    async |old: Option<u32>| Ok::<_, Error>(Change::Set(old.unwrap_or(0) + 1));
                self.0.compute(0, add).await?;
            }
            Ok(keys.iter().map(|key| (*key, key * 10)).collect())
        }
    }
    let (visits, pages) = (Table::new(), Table::<u8, ()>::new());
    let rows = Table::builder().batch_loader(Counting(visits.clone())).build();
    let from_a_row = async |_| Ok::<_, Error>(Change::Set(rows.get(&1).await?.unwrap()));
    let (_, computed, ()) = join!(
        pages.get_or_init(&0, || get_each(&rows, [(0, 0)])),
        visits.compute(0, from_a_row),
        pages.get_or_init(&1, || get_each(&rows, [(0, 2)]))
    );
    assert_eq!((computed.unwrap(), visits.get(&0).await), (Some(10), Some(11)));
}

#[tokio::test(start_paused = true)]
async fn the_lookups_of_inits_and_loaders_merge() {
    let ((table, database), pages) = (flat(Table::builder()), Table::<u32, ()>::new());
    // Each key is asked for twice.
    let page = |first: u32| get_each(&table, (0..100).map(move |nth| (0, first + nth / 2)));
    pages.get_or_init(&1, || page(0)).await;
    assert_eq!(database.sizes(), [(0, 1), (1, 49)]);
    join!(pages.get_or_init(&2, || page(100)), pages.get_or_init(&3, || page(200)));
    assert_eq!(database.sizes()[2..], [(101, 1), (102, 99)]);

    let need = |key| (key < 25).then_some(key + 100);
    let builder = Table::builder().max_concurrent_loads(1);
    let (table, database) = reading(builder, need, Reads::SideBySide);
    table.get_many(0..25).await.unwrap();
    assert_eq!(database.sizes(), [(0, 25), (100, 1), (100, 1), (101, 23)]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_of_several_loads_lookups_may_use_their_table_and_their_keys() {
    type Pages = LoadingTable<u32, u32>;
    struct UsesPages(Arc<OnceLock<WeakLoadingTable<u32, u32>>>);
    #[async_trait]
    impl BatchLoader<u32, u32> for UsesPages {
        async fn load_many(&self, keys: &[u32]) -> Result<HashMap<u32, u32>, BoxError> {
            sleep(ms(10)).await;
            let pages: Pages = self.0.get().unwrap().upgrade().unwrap();
            // Page 100 needs a turn while all are taken, and page 1 is waiting for this batch.
            if keys.contains(&2) {
                pages.get_many([100, 1]).await?;
            }
            Ok(keys.iter().map(|key| (*key, *key)).collect())
        }
    }
    let (slot, start) = (Arc::new(OnceLock::new()), Instant::now());
    let rows = Table::builder().batch_loader(UsesPages(slot.clone())).build();
    let render = move |key: u32| {
        let rows = rows.clone();
        async move { Ok(if key == 100 { Some(key) } else { rows.get(&key).await? }) }
    };
    let pages = Table::builder().max_concurrent_loads(3).loader_fn(render).build();
    slot.set(pages.downgrade()).unwrap();
    assert_eq!(pages.get_many(0..3).await.unwrap().len(), 3);
    assert!(start.elapsed() < ms(50), "{:?}", start.elapsed());
}
