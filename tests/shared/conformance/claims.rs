//! `get_or_claim` across the fleet.

use ebbcache::{Claim, Ttl};
use futures::FutureExt;
use futures::future::join_all;
use tokio::join;
use tokio::time::{sleep, timeout};

use crate::fleet::*;

/// It comes sooner than a lease could lapse.
async fn claim(node: &Node, key: u32) -> Claim<u32, u64> {
    timeout(ms(2_000), node.get_or_claim(&key)).await.unwrap().unwrap_err()
}

pub async fn the_fleet_waits_for_a_claim_and_gets_its_expiry(fleet: &Fleet) {
    let (a, b) = fleet.pair().await;
    let held = claim(&a, 1).await;
    let waiters = join_all((0..2_000).map(|n| [&a, &b][n % 2].get_or_claim(&1).map(Result::ok)));
    // Longer than a lease lasts unless it is renewed.
    let fill = tokio::spawn(sleep(ms(3_500)).then(|()| held.fill_with(4, 5 * HOUR)));
    assert_eq!(waiters.await, [Some(4); 2_000]);
    fill.await.unwrap();
    assert!(matches!(b.ttl(&1).await, Ok(Some(Ttl::In(left))) if left > 4 * HOUR));

    claim(&a, 2).await.fill(4).await;
    assert!(matches!(b.ttl(&2).await, Ok(Some(Ttl::In(left))) if left > HOUR / 2 && left <= HOUR));

    // Cancelled once it has begun.
    _ = claim(&a, 3).await.fill(4).now_or_never();
    assert_eq!(b.get_or_claim(&3).await.unwrap(), 4);
}

pub async fn a_write_on_any_node_beats_a_claim(fleet: &Fleet) {
    let (a, b) = fleet.pair().await;
    let held = claim(&a, 1).await;
    b.delete(&1).await.unwrap();
    held.fill(4).await;
    assert_eq!((a.local().contains(&1), fleet.stored(1).await), (false, None));
}

pub async fn a_claim_that_is_dropped_passed_or_overdue_frees_its_lease(fleet: &Fleet) {
    let hasty = fleet.builder().load_timeout(ms(500)).build_shared(&fleet.stores[2]).await.unwrap();
    let (a, b) = fleet.pair().await;
    drop(claim(&a, 0).await);
    claim(&a, 1).await.pass();
    // Cancelled before the store has answered.
    assert!(a.get_or_claim(&2).now_or_never().is_none());
    let overdue = claim(&hasty, 3).await;
    for key in 0..4 {
        claim(&b, key).await.fill(7).await;
    }
    overdue.fill(4).await;
    for key in 0..4 {
        assert_eq!(fleet.stored(key).await, Some(7), "{key}");
    }
    assert_eq!(a.stats().load_errors, 0);
}

pub async fn a_pass_gives_every_waiter_a_claim(fleet: &Fleet) {
    let a = fleet.node(0).await;
    let held = claim(&a, 1).await;
    let (claims, ()) =
        join!(biased; join_all((0..20).map(|_| claim(&a, 1))), async { held.pass() });
    // One of them holds the lease.
    join_all(claims.into_iter().map(|claim| claim.fill(4))).await;
    assert_eq!(fleet.stored(1).await, Some(4));
}
