//! What the public API cannot show: which locks a call takes, and where the timers stand.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;
use std::time::Duration;

use futures::FutureExt;
use futures::executor::block_on;
use tokio::runtime::Handle;
use tokio::time::{advance, sleep};

use crate::Table;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3_600);

/// Whether `call` ends on another thread while this one holds `locks`.
fn ends_despite<Locks>(locks: Locks, call: impl Future<Output: Send> + Send) -> bool {
    let (runtime, (end, ended)) = (Handle::current(), mpsc::channel());
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let _paused_clock = runtime.enter();
            end.send(block_on(call))
        });
        (ended.recv_timeout(10 * SECOND).is_ok(), drop(locks)).0
    })
}

#[tokio::test(start_paused = true)]
async fn a_hit_needs_no_write_lock_while_its_key_refreshes_or_rests() {
    let fail_slowly = |_: u8| async {
        sleep(SECOND).await;
        Err("down".into())
    };
    let builder = Table::builder().refresh_after(SECOND).error_backoff(HOUR);
    let table = builder.loader_fn(fail_slowly).build();
    table.set(1, 1).await;
    sleep(2 * SECOND).await;
    table.get(&1).await.unwrap();
    for (wait, failures) in [(SECOND / 2, 0), (SECOND, 1)] {
        sleep(wait).await;
        assert_eq!((table.stats().loads, table.stats().load_errors), (1, failures));
        let shard = table.engine.read_shard(table.engine.shard_of(table.engine.hash(1_u8)));
        assert!(ends_despite(shard, table.get(&1)));
    }
}

#[tokio::test(start_paused = true)]
async fn remembered_misses_send_no_other_keys_overwrite_to_the_side_data() {
    let table = Table::builder().not_found_ttl(HOUR).loader_fn(|_: u32| async { Ok(None) }).build();
    table.get_many(1..20_000).await.unwrap();
    table.set(0, 0).await;
    let shard = &table.engine.shards[table.engine.shard_of(table.engine.hash(0_u32))];
    assert!(shard.has_states.load(SeqCst));
    assert!(ends_despite(shard.lock_side(), table.set(0, 1)));
    assert!(ends_despite(shard.lock_side(), table.update(&0, |n| n + 1)));
}

#[tokio::test(start_paused = true)]
async fn a_resize_leaves_no_shard_due_in_the_past() {
    let table = Table::builder().expiry(HOUR).build();
    for key in 0..30_000 {
        table.set(key, ()).await;
    }
    // With no yield, so that the expirer cannot put a wrong time right.
    table.engine.resize(100).for_each(drop);
    let now = table.engine.clock.now();
    assert!(table.engine.shards.iter().all(|shard| shard.due.load(SeqCst) > now));
    assert_eq!((table.len(), table.engine.audit()), (100, 0));
    sleep(HOUR + SECOND).await;
    assert!(table.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_large_shard_compacts_its_timers_over_many_locks_and_loses_none() {
    const KEYS: usize = 10_000;
    let table = Table::builder().expiry(HOUR).build();
    let (engine, shard) = (&table.engine, &table.engine.shards[0]);
    let in_one_shard = (0_u64..).filter(|key| engine.shard_of(engine.hash(key)) == 0);
    let keys = Vec::from_iter(in_one_shard.take(KEYS));
    keys.iter().for_each(|key| _ = engine.set(*key, (), HOUR.into()));
    advance(SECOND).await;
    let is_compacting = || shard.lock_side().timers.is_compacting();
    let mut rewritten = 0;
    while !is_compacting() {
        engine.delete_if(&keys[rewritten], |_| true);
        engine.set(keys[rewritten], (), HOUR.into());
        rewritten += 1;
    }
    sleep(SECOND).await;
    assert!(!is_compacting(), "the expirer finishes what a write began");
    assert!(shard.lock_side().timers.len() <= KEYS + 1);
    sleep(HOUR - SECOND * 3 / 2).await;
    assert_eq!(table.len(), rewritten);
    sleep(SECOND).await;
    assert_eq!((table.len(), engine.audit()), (0, 0));
}

/// The order that leaves such an excess is too rare for shuttle to find, so this sets it up.
#[tokio::test]
async fn a_writer_sheds_what_a_resize_left_over_the_budget() {
    let table = Table::builder().max_entries(6).build();
    for key in 0..6 {
        table.set(key, ()).await;
    }
    table.engine.budget.get().unwrap().set_max(4);
    table.set(6, ()).await;
    assert_eq!((table.len(), table.engine.audit()), (4, 0));
}

#[tokio::test(start_paused = true)]
async fn a_load_that_begins_as_a_sweep_ends_is_neither_kept_nor_joined() {
    let table = Table::<u32, &str>::new();
    let engine = &table.engine;
    let mut in_first_shard = (0..).filter(|key| engine.shard_of(engine.hash(key)) == 0);
    let [early, kept, joined] = [(); 3].map(|()| in_first_shard.next().unwrap());
    let slow_load = |key| {
        let mut load = Box::pin(table.get_or_init(key, || sleep(SECOND).map(|()| "old")));
        assert!((&mut load).now_or_never().is_none());
        load
    };

    let mut clearing = engine.clear();
    clearing.by_ref().take(engine.shards.len()).for_each(drop);
    let _early_load = slow_load(&early);
    let (kept_load, _joined_load) = std::thread::scope(|scope| {
        // The sweep's last pass gets as far as this lock.
        let _last_shard = engine.map.shards().last().unwrap().write();
        scope.spawn(move || drop(clearing));
        let hash = engine.hash(early);
        while engine.write(hash).state(hash, &early).is_some() {
            std::thread::yield_now();
        }
        (slow_load(&kept), slow_load(&joined))
    });
    assert_eq!(table.get_or_init(&joined, async || "new").now_or_never(), Some("new"));
    kept_load.await;
    assert!(!table.contains(&kept));
}

#[tokio::test(start_paused = true)]
async fn a_budget_in_bytes_agrees_with_a_recount_after_random_calls() {
    use std::time::{Duration, SystemTime};

    let (mut rng, second) = (fastrand::Rng::with_seed(1), Duration::from_secs(1));
    let table = Table::builder()
        .max_bytes(1 << 20, |_: &u16, size: &u16| (*size).into())
        .tags_by(|_, size| Vec::from_iter((0..size % 3).map(|tag| tag.to_string())))
        .pin_if(|key, _| *key < 8)
        .expiry(5 * second)
        .stale_if_error(5 * second)
        .error_backoff(second)
        .loader_fn(|_| async { Err("down".into()) })
        .build();
    let wall_time = crate::Expiry::at_system_time(SystemTime::now() + 1_000 * second);
    for _ in 0..30 {
        for _ in 0..1_000 {
            let (key, size) = (rng.u16(..4_000), rng.u16(..2_000));
            match rng.u8(..6) {
                0 => _ = table.expire(&key, wall_time).await,
                1 => _ = table.expire(&key, second).await,
                2 => _ = table.update(&key, |_| size).await,
                3 => _ = table.get(&key).await,
                _ => _ = table.set(key, size).await,
            }
        }
        tokio::time::sleep(second).await;
        assert_eq!(table.engine.audit(), 0);
    }
    assert!(table.stats().evicted > 0 && table.stats().stale_served > 0);
}
