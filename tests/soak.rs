//! Every operation at once, with cancellation and panics. `EBBCACHE_SOAK_SECONDS` sets how long.

#[path = "support/heap.rs"]
mod heap;

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use ebbcache::{
    BatchLoader, BoxError, Cache, Change, Entry, Event, Events, Expiry, LoadingTable, async_trait,
};
use fastrand::Rng;
use futures::future::try_join_all;
use futures::{FutureExt, TryFutureExt};
use tokio::time::{Instant, sleep, timeout};

const KEYS: usize = 200;
const TASKS: u64 = 12;
const BUDGET: u64 = 300;
const HEAVIEST: u64 = 5;

type Soaked = LoadingTable<Key, Arc<Value>>;

/// Counts the keys and values that exist.
type Token = Arc<()>;
type Key = (usize, Token);

struct Value {
    version: u64,
    weight: u64,
    _token: Token,
}

/// A panic that the program expects, and so does not print.
fn planned_panic(one_in: u32) {
    if fastrand::u32(..one_in) == 0 && !std::thread::panicking() {
        resume_unwind(Box::new(Planned));
    }
}

struct Planned;

/// A value whose `Drop` may panic. They get a table of their own, since two in one unwinding
/// collection would abort any program.
struct Bomb {
    _token: Token,
}

impl Drop for Bomb {
    fn drop(&mut self) {
        planned_panic(10);
    }
}

struct World {
    token: Token,
    committed: [AtomicU64; KEYS],
    invalidated: [AtomicU64; KEYS],
}

impl World {
    fn read(&self, key: usize) -> Arc<Value> {
        let (version, weight) = (self.committed[key].load(SeqCst), fastrand::u64(..=HEAVIEST));
        Arc::new(Value { version, weight, _token: self.token.clone() })
    }

    /// A written value carries no version, so it can never look stale.
    fn written(&self) -> Arc<Value> {
        Arc::new(Value {
            version: u64::MAX,
            weight: fastrand::u64(..=HEAVIEST),
            _token: self.token.clone(),
        })
    }
}

struct Source(Arc<World>);

#[async_trait]
impl BatchLoader<Key, Arc<Value>> for Source {
    async fn load_many(&self, keys: &[Key]) -> Result<HashMap<Key, Arc<Value>>, BoxError> {
        let found = keys
            .iter()
            .filter(|_| fastrand::u8(..10) > 0)
            .map(|key| (key.clone(), self.0.read(key.0)))
            .collect();
        planned_panic(20);
        match fastrand::u8(..100) {
            0 => std::future::pending().await,
            1..5 => return Err("down".into()),
            5..10 => sleep(ms(1)).await,
            _ => tokio::task::yield_now().await,
        }
        Ok(found)
    }
}

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn assert_live(entry: Option<&Entry<Arc<Value>>>, asked: Instant) {
    let deadline = entry.filter(|entry| !entry.stale).and_then(|entry| entry.expires_at);
    assert!(deadline.is_none_or(|deadline| asked < deadline + ms(1)), "an expired read");
}

async fn operate(table: &Soaked, world: &World, rng: &mut Rng) {
    let (n, asked) = (rng.usize(..KEYS), Instant::now());
    let (key, floor) = ((n, world.token.clone()), world.invalidated[n].load(SeqCst));
    let expiry =
        [Expiry::DEFAULT, Expiry::NEVER, Expiry::ttl(ms(rng.u64(..9))), Expiry::idle(ms(3))]
            [rng.usize(..4)];
    let change = || (planned_panic(20), world.written()).1;
    let mut seen = None;
    let query = async || {
        let value = world.read(n);
        planned_panic(20);
        tokio::task::yield_now().await;
        if fastrand::u8(..10) == 0 { Err("down") } else { Ok(value) }
    };
    match rng.u16(..1_250) {
        0 => table.clear().await,
        1 => table.retain(|_, value| (planned_panic(500), value.weight > 1).1).await,
        2..4 => table.resize(rng.u64(..=BUDGET)).await,
        4 => table.iter().for_each(|(_, entry)| assert_live(Some(&entry), asked)),
        5 => assert!(table.most_accessed(5).len() <= 5),
        6..20 => drop(table.watch(&key)),
        20..120 => {
            let version = world.committed[n].fetch_add(1, SeqCst) + 1;
            table.delete(&key).await;
            world.invalidated[n].fetch_max(version, SeqCst);
        }
        120..200 => _ = table.set_with(key, world.written(), expiry).await,
        200..230 => _ = table.set_if_absent(key, world.written(), expiry).await,
        230..270 => _ = table.update(&key, |_| change()).await,
        270..310 => _ = table.upsert(key, expiry, |_| change()).await,
        310..340 => _ = table.expire(&key, expiry).await,
        340..360 => _ = table.delete_if(&key, |_| change().weight > 2).await,
        360..380 => seen = table.refresh(&key).await.ok().flatten(),
        380..420 => {
            let keys = (n..KEYS).take(4).map(|n| (n, world.token.clone()));
            seen = table.get_many(keys).await.ok().and_then(|mut found| found.remove(&key));
        }
        420..460 => seen = table.get_or_load(&key, || std::future::ready(Ok(change()))).await.ok(),
        460..560 => assert_live(table.peek(&key).as_ref(), asked),
        560..660 => seen = table.local().get(&key).await,
        660..760 => {
            let entry = table.get_entry(&key).await.ok().flatten();
            assert_live(entry.as_ref(), asked);
            seen = entry.map(|entry| entry.value);
        }
        760..840 => seen = table.get_or_try_init(&key, query).await.ok(),
        840..880 => seen = Some(table.get_or_init(&key, || async { change() }).await),
        880..920 => {
            seen = Some(table.sync().get_or_init(&key, || (planned_panic(20), world.read(n)).1))
        }
        920..940 => seen = table.sync().get_equivalent(&key),
        940..960 => _ = table.sync().set(key, world.written()),
        960..1_010 => {
            seen = table.compute(key, |_| query().map_ok(Change::Set)).await.ok().flatten()
        }
        _ => seen = table.get(&key).await.ok().flatten(),
    }
    assert!(seen.is_none_or(|value| value.version >= floor), "a stale read");
    assert!(table.weight() <= BUDGET + HEAVIEST * TASKS, "over the budget");
}

async fn mirror(mut events: Events<Key, Arc<Value>>) -> HashMap<usize, Arc<Value>> {
    let mut mirror = HashMap::new();
    while let Some(event) = events.recv().await {
        let (key, value) = (event.key().unwrap().0, event.value().unwrap().clone());
        let (held, expected) = match event {
            Event::Added { .. } => (mirror.insert(key, value), None),
            Event::Replaced { old, .. } => (mirror.insert(key, value), Some(old)),
            _ => (mirror.remove(&key), Some(value)),
        };
        assert_eq!(held.as_ref().map(Arc::as_ptr), expected.as_ref().map(Arc::as_ptr));
    }
    mirror
}

/// One table's whole life. It gives the number of operations.
async fn round(cache: &Cache, world: &Arc<World>, seed: u64) -> u64 {
    let table = cache.table_with("soaked", |builder| {
        let builder = builder
            .max_weight(BUDGET, |_, value: &Arc<Value>| value.weight)
            .expiry(ms(20))
            .jitter(0.5);
        let builder = builder
            .refresh_after(ms(5))
            .stale_if_error(ms(10))
            .stale_if_slow(ms(1))
            .not_found_ttl(ms(2))
            .error_backoff(ms(1));
        builder
            .load_timeout(ms(10))
            .max_concurrent_loads(4)
            .max_batch(8)
            .event_buffer(16)
            .batch_loader(Source(world.clone()))
            .build()
    });
    let (table, bombs) = (table.unwrap(), cache.table::<u8, Arc<Bomb>>("bombs").unwrap());
    let mirror = tokio::spawn(mirror(table.subscribe_filtered(usize::MAX, |_| true)));
    let mut slow =
        [table.subscribe(), table.subscribe_filtered(4, |_| (planned_panic(1_000), true).1)];
    let slow = tokio::spawn(async move {
        while slow[fastrand::usize(..2)].recv().await.is_some() {
            sleep(ms(1)).await;
        }
    });

    let end = Instant::now() + ms(500);
    let tasks = (0..TASKS).map(|task| {
        let (table, bombs, world) = (table.clone(), bombs.clone(), world.clone());
        tokio::spawn(async move {
            let (mut rng, mut operations) = (Rng::with_seed(seed * TASKS + task), 0);
            while Instant::now() < end {
                let (is_cancelled, bomb) =
                    (rng.u8(..10) == 0, (rng.u8(..50) == 0).then(|| rng.u8(..)));
                let call = async {
                    if let Some(key) = bomb {
                        bombs
                            .set_with(key, Arc::new(Bomb { _token: world.token.clone() }), ms(2))
                            .await;
                    }
                    operate(&table, &world, &mut rng).await;
                };
                let call = AssertUnwindSafe(call).catch_unwind();
                let outcome = if is_cancelled { call.now_or_never() } else { Some(call.await) };
                assert!(outcome.and_then(Result::err).is_none_or(|panic| panic.is::<Planned>()));
                operations += 1;
                tokio::task::coop::consume_budget().await;
            }
            operations
        })
    });
    let operations = try_join_all(tasks).await.unwrap().into_iter().sum();

    bombs.clear().await;
    table.retain(|key, _| table.ttl(key) == Some(ebbcache::Ttl::Never)).await;
    let held: HashMap<_, _> = table.iter().map(|(key, entry)| (key.0, entry.value)).collect();
    let weight: u64 = held.values().map(|value| value.weight.max(1)).sum();
    assert!(weight <= BUDGET && table.weight() == weight);
    assert!(cache.drop_table("soaked") && cache.drop_table("bombs"));
    drop(table);
    let (mirror, ()) = tokio::try_join!(mirror, slow).unwrap();
    assert!(
        mirror.len() == held.len()
            && held.iter().all(|(key, value)| Arc::ptr_eq(value, &mirror[key]))
    );
    operations
}

#[tokio::test(flavor = "multi_thread", worker_threads = 6)]
async fn everything_at_once() {
    let seconds =
        std::env::var("EBBCACHE_SOAK_SECONDS").map_or(4, |seconds| seconds.parse().unwrap());
    let [committed, invalidated] = [(); 2].map(|()| std::array::from_fn(|_| AtomicU64::new(0)));
    let (world, cache) =
        (Arc::new(World { token: Token::default(), committed, invalidated }), Cache::new());
    let (start, mut operations) = (Instant::now(), 0);
    for seed in 1..=2 * seconds {
        operations += timeout(ms(60_000), round(&cache, &world, seed)).await.expect("a hang");
        let ended = async {
            while Arc::strong_count(&world.token) > 1 {
                sleep(ms(1)).await;
            }
        };
        timeout(ms(60_000), ended).await.expect("a key or a value was never dropped");
        if seed % (seconds / 5).max(1) == 0 {
            println!(
                "{:>6.1?} {operations:>12} operations {:>9} bytes of heap",
                start.elapsed(),
                heap::live()
            );
        }
    }
}
