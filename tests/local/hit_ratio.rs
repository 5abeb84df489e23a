//! Floors under the hit ratio, on seeded workloads.

use ebbcache::Table;
use fastrand::Rng;

const CAPACITY: u64 = 1_000;
const REQUESTS: u64 = 120_000;

/// A rank below `keys`, with odds near 1 / rank.
fn zipf(rng: &mut Rng, keys: u64) -> u64 {
    (keys as f64).powf(rng.f64()) as u64
}

async fn assert_floor(floor: f64, mut key_at: impl FnMut(&mut Rng, u64) -> u64) {
    let (table, mut rng) = (Table::builder().max_entries(CAPACITY).build(), Rng::with_seed(7));
    for time in 0..REQUESTS {
        let key = key_at(&mut rng, time);
        if !table.touch(&key).await {
            table.set(key, ()).await;
        }
    }
    let ratio = table.stats().hit_ratio().unwrap();
    assert!(ratio >= floor, "{ratio} is under {floor}");
}

#[tokio::test]
async fn zipf_keys() {
    assert_floor(0.56, |rng, _| zipf(rng, 100_000)).await;
}

#[tokio::test]
async fn a_scan_through_a_hot_set() {
    assert_floor(0.48, |rng, time| if time / 3_000 % 2 == 0 { rng.u64(..800) } else { time }).await;
}

#[tokio::test]
async fn a_loop_just_over_capacity() {
    assert_floor(0.86, |_, time| time % (CAPACITY + 100)).await;
}

#[tokio::test]
async fn a_moving_hot_set() {
    assert_floor(0.92, |rng, time| time / 20_000 * CAPACITY + rng.u64(..700)).await;
}

#[tokio::test]
async fn keys_used_twice() {
    assert_floor(0.48, |_, time| time / 2 + time % 2 * 50).await;
}

#[tokio::test]
async fn large_entries_that_nobody_reads_leave_the_hot_set_alone() {
    const HOT_KEYS: u64 = 20_000;
    const BUDGET: u64 = 5 * HOT_KEYS * 100;
    for large in [BUDGET / 1_000, BUDGET / 100, BUDGET / 50, BUDGET / 20] {
        let table = Table::builder().max_weight(BUDGET, |_, weight| *weight).build();
        let mut rng = Rng::with_seed(7);
        for key in 0..HOT_KEYS {
            table.set(key, 100).await;
        }
        for time in 0..REQUESTS {
            if time % 100 == 0 {
                table.set(HOT_KEYS + time, large).await;
            }
            let key = rng.u64(..HOT_KEYS);
            if !table.touch(&key).await {
                table.set(key, 100).await;
            }
        }
        let stats = table.stats();
        assert!(stats.evicted > 0 && stats.hit_ratio() >= Some(0.99), "{large}: {stats:?}");
    }
}
