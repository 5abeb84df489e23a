//! `#[memoize]`. The errors that it gives are tested in `macros/tests`.

use std::borrow::Cow;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Barrier, LazyLock};

use ebbcache::{LoadingTable, Table, async_trait, memoize};
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::support::{HOUR, ms, run_tasks, secs};

/// Counts the calls of a body, each of which takes 100 ms.
#[derive(Default)]
struct Calls(AtomicU32);

impl Calls {
    async fn next(&self) -> u32 {
        let number = self.0.fetch_add(1, SeqCst) + 1;
        sleep(ms(100)).await;
        number
    }

    fn count(&self) -> u32 {
        self.0.load(SeqCst)
    }
}

#[tokio::test(start_paused = true)]
async fn callers_share_one_call_until_it_expires_and_a_write_beats_it() {
    #[memoize(expiry = secs(60), skip(calls))]
    async fn tide(calls: &Calls, _port: &str) -> u32 {
        calls.next().await
    }

    let calls = Calls::default();
    assert_eq!(join_all((0..20).map(|_| tide(&calls, "dover"))).await, [1; 20]);
    assert_eq!((tide(&calls, "dover").await, tide(&calls, "calais").await), (1, 2));
    sleep(secs(60)).await;

    let (old, _) = tokio::join!(biased; tide(&calls, "dover"), tide::table().delete("dover"));
    assert_eq!((old, tide(&calls, "dover").await), (3, 4));
    assert_eq!(tide::table().name(), "local::memoized::tide");
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_call_leaves_its_key_to_one_waiter() {
    #[memoize(skip(calls))]
    async fn tide(calls: &Calls) -> u32 {
        calls.next().await
    }

    let calls = Calls::default();
    let waiters = join_all((0..5).map(|_| tide(&calls)));
    let (cancelled, waiters) = tokio::join!(biased; timeout(ms(50), tide(&calls)), waiters);
    assert!(cancelled.is_err());
    assert_eq!((waiters, tide::table().get(&()).await), (vec![2; 5], Some(2)));
}

#[tokio::test(start_paused = true)]
async fn an_error_stays_with_its_caller_and_the_waiters_run_at_once() {
    /// It is neither `Clone` nor `Send`.
    #[derive(Debug, PartialEq)]
    struct Refusal(Rc<u32>);

    #[memoize(skip(calls, fails))]
    async fn tide(calls: &Calls, fails: bool, _port: u8) -> Result<u32, Refusal> {
        let number = calls.next().await;
        if fails { Err(Refusal(Rc::new(number)))? } else { Ok(number) }
    }

    fn is_send(_: impl Send) {}
    let (calls, start) = (Calls::default(), Instant::now());
    is_send(tide(&calls, true, 0));
    let errors = join_all((0..20).map(|_| tide(&calls, true, 1))).await;
    let mut numbers = Vec::from_iter(errors.into_iter().map(|error| *error.unwrap_err().0));
    numbers.sort_unstable();
    assert_eq!((numbers, start.elapsed()), (Vec::from_iter(1..=20), ms(200)));
    assert!(tide::table().is_empty());

    // What the waiters then find is kept.
    let results = join_all((0..4).map(|caller| tide(&calls, caller == 0, 2))).await;
    assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 3);
    assert!(tide::table().contains(&2));
}

#[test]
fn an_alias_of_a_result_keeps_no_error_either() {
    type Fallible<'a, T> = Result<T, &'a str>;

    #[memoize]
    fn parse(text: &str) -> Fallible<'_, u8> {
        text.parse().map_err(|_| text)
    }

    assert_eq!((parse("4"), parse("four")), (Ok(4), Err("four")));
    let table: &Table<String, u8> = parse::table();
    assert_eq!(table.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_settings_for_slow_sources_apply() {
    #[memoize(
        expiry = secs(60), refresh_after = secs(30), stale_if_error = HOUR, error_backoff = secs(5),
        skip(calls, fails),
    )]
    async fn tide(calls: &Calls, fails: bool) -> Result<u32, ()> {
        Some(calls.next().await).filter(|_| !fails).ok_or(())
    }

    let calls = Calls::default();
    assert_eq!(tide(&calls, false).await, Ok(1));
    sleep(secs(30)).await;
    assert_eq!(join_all([tide(&calls, false), tide(&calls, false)]).await, [Ok(2), Ok(1)]);
    sleep(secs(60)).await;
    assert_eq!(join_all((0..3).map(|_| tide(&calls, true))).await, [Ok(2); 3]);
    assert_eq!((tide(&calls, false).await, calls.count()), (Ok(2), 3));
}

#[test]
fn the_key_is_the_arguments_in_their_owned_forms() {
    #[memoize(max_bytes = (1 << 20, |_, text: &String| text.capacity()))]
    fn join(
        a: &str,
        b: Option<&str>,
        c: &[u8],
        mut d: u8,
        (e, f): (u8, u8),
        g: Cow<str>,
    ) -> String {
        d += 1;
        format!("{a}{b:?}{c:?}{d}{e}{f}{g}")
    }

    type Key = (String, Option<String>, Vec<u8>, u8, (u8, u8), String);
    let table: &Table<Key, String> = join::table();
    for _ in 0..2 {
        assert_eq!(join("a", Some("b"), &[3], 4, (6, 7), "g".into()), r#"aSome("b")[3]567g"#);
        assert_eq!(join("a", None, &[3], 4, (6, 7), "g".into()), "aNone[3]567g");
        assert_eq!(join("a", None, &[3], 4, (6, 8), "g".into()), "aNone[3]568g");
    }
    assert_eq!((table.stats().hits, table.budget()), (3, Some(1 << 20)));
    assert!(table.contains(&("a".into(), Some("b".into()), vec![3], 4, (6, 7), "g".into())));
}

#[test]
fn with_no_bound_and_no_expiry_it_keeps_100_000_entries() {
    #[memoize]
    fn plain(_: u8) {}
    #[memoize(expiry = HOUR)]
    fn expiring(_: u8) {}

    plain(1);
    expiring(1);
    assert_eq!((plain::table().budget(), expiring::table().budget()), (Some(100_000), None));
}

#[tokio::test]
async fn a_function_may_call_itself() {
    #[memoize]
    fn fibonacci(n: u64) -> u64 {
        if n < 2 { n } else { fibonacci(n - 1) + fibonacci(n - 2) }
    }
    #[memoize]
    async fn awaited(n: u64) -> u64 {
        if n < 2 { n } else { awaited(n - 1).await + awaited(n - 2).await }
    }
    #[memoize(skip(tries))]
    async fn with_its_own_key(tries: u8) -> u8 {
        if tries == 0 { 0 } else { with_its_own_key(tries - 1).await + 1 }
    }

    let spawned = tokio::spawn(awaited(60)).await.unwrap();
    assert_eq!([fibonacci(60), spawned], [1_548_008_755_920; 2]);
    assert_eq!((fibonacci::table().stats().loads, awaited::table().stats().loads), (61, 61));
    assert_eq!(with_its_own_key(3).await, 3);
}

#[test]
fn threads_that_waited_for_an_error_run_together() {
    const WAITERS: usize = 3;

    /// The waiters' bodies end only once all are running.
    #[memoize(skip(is_first, together))]
    fn tide(is_first: bool, together: &Barrier) -> Result<u32, ()> {
        if !is_first {
            together.wait();
            return Err(());
        }
        while tide::table().stats().misses <= WAITERS as u64 {
            std::thread::yield_now();
        }
        // A miss is counted just before its caller joins, and nothing shows when it has.
        std::thread::sleep(ms(200));
        Err(())
    }

    let together = Barrier::new(WAITERS);
    std::thread::scope(|scope| {
        scope.spawn(|| tide(true, &together));
        while tide::table().stats().loads == 0 {
            std::thread::yield_now();
        }
        for _ in 0..WAITERS {
            scope.spawn(|| tide(false, &together));
        }
    });
    assert_eq!(tide::table().stats().loads, 1 + WAITERS as u64);
}

struct Shop {
    prices: Table<String, u32>,
    stock: Arc<LoadingTable<u32, u32>>,
    markup: u32,
}

static LENGTHS: LazyLock<Table<Arc<str>, usize>> = LazyLock::new(Table::new);

impl Shop {
    fn new(markup: u32) -> Self {
        let stock = Table::builder().loader_fn(|_| async { Ok(None) }).build();
        Self { prices: Table::new(), stock: Arc::new(stock), markup }
    }

    #[memoize(table = self.prices)]
    #[tracing::instrument(skip(self), err)]
    async fn price(&self, item: &str) -> Result<u32, std::num::ParseIntError> {
        Ok(item.parse::<u32>()? + self.markup)
    }

    #[tracing::instrument(skip(self), ret)]
    #[memoize(table = self.stock)]
    async fn raise(&mut self, by: u32) -> u32 {
        self.markup += by;
        self.markup
    }

    #[memoize(table = LENGTHS)]
    fn length(word: &str) -> usize {
        word.len()
    }
}

#[async_trait]
trait Priced {
    async fn price_of(self: Arc<Self>, item: String) -> Result<u32, ebbcache::BoxError>;
}

#[async_trait]
impl Priced for Shop {
    #[memoize(table = self.prices)]
    async fn price_of(self: Arc<Self>, item: String) -> Result<u32, ebbcache::BoxError> {
        run_tasks().await;
        Ok(item.parse::<u32>()? + self.markup)
    }
}

#[tokio::test]
async fn each_instance_uses_the_table_that_it_names() {
    let (mut cheap, dear) = (Shop::new(1), Arc::new(Shop::new(5)));
    assert_eq!((cheap.price("10").await, dear.price("10").await), (Ok(11), Ok(15)));
    assert_eq!(
        (cheap.raise(2).await, cheap.raise(2).await, cheap.price("10").await),
        (3, 3, Ok(11))
    );
    assert_eq!((Shop::length("tide"), LENGTHS.contains("tide")), (4, true));

    assert_eq!(dear.clone().price_of("20".into()).await.unwrap(), 25);
    assert!(dear.clone().price_of("rope".into()).await.is_err());
    assert_eq!((dear.price("20").await, dear.prices.stats().hits), (Ok(25), 1));
}

#[tokio::test]
async fn generics_work_in_skipped_arguments_and_with_a_table() {
    #[memoize(skip(fetch))]
    async fn fetched<F, Fut>(id: u8, fetch: F) -> u8
    where
        F: FnOnce(u8) -> Fut,
        Fut: Future<Output = u8>,
    {
        fetch(id).await
    }
    #[memoize(skip(pool))]
    fn unpacked((pool,): (u8,)) -> u8 {
        pool
    }
    #[memoize(table = table, skip(table))]
    fn pair<T: ebbcache::Key>(table: &Table<T, (T, T)>, item: &T) -> (T, T) {
        (item.clone(), item.clone())
    }

    assert_eq!((fetched(1, async |id| id + 1).await, fetched(1, async |_| 0).await), (2, 2));
    assert_eq!((unpacked((1,)), unpacked((2,))), (1, 1));
    assert_eq!(pair(&Table::new(), &'a'), ('a', 'a'));
}
