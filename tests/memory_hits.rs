//! What reads allocate, and how large the futures of hits are. It is one test, since the heap is
//! shared by the whole program.

#[path = "support/heap.rs"]
#[expect(dead_code, reason = "it counts allocations, not bytes")]
mod heap;

use ebbcache::{Equivalent, Table};
use futures::FutureExt;

#[derive(Hash)]
struct Pair<'a>(&'a str, &'a str);

impl Equivalent<(String, String)> for Pair<'_> {
    fn equivalent(&self, (left, right): &(String, String)) -> bool {
        self.0 == left && self.1 == right
    }
}

#[tokio::test]
async fn hits_allocate_nothing_and_misses_little() {
    a_borrowed_pair_finds_an_owned_one().await;
    a_hit_through_an_init_holds_little_more_than_the_init().await;
    a_hit_through_a_claim_allocates_nothing().await;
    #[cfg(feature = "macros")]
    a_memoized_hit_clones_no_argument().await;
    a_miss_through_a_loader_allocates_seven_times().await;
}

async fn a_borrowed_pair_finds_an_owned_one() {
    let grants = Table::<(String, String), bool>::new();
    grants.set(("tenant".into(), "reports".into()), true).await;
    let allocations = heap::HEAP.stats().allocations;
    assert_eq!(grants.get_equivalent(&Pair("tenant", "reports")).await, Some(true));
    assert_eq!(grants.sync().get_equivalent(&Pair("tenant", "reports")), Some(true));
    assert_eq!(grants.get_equivalent(&Pair("tenantrep", "orts")).await, None);
    assert_eq!((heap::HEAP.stats().allocations, grants.stats().hits), (allocations, 2));
}

async fn a_hit_through_an_init_holds_little_more_than_the_init() {
    let (table, captured) = (Table::<String, [u8; 256]>::new(), [0; 1_000]);
    table.set("key".into(), [1; 256]).await;
    let init = move || async move { [captured[0]; 256] };
    let try_init = move || async move { Ok::<_, String>([captured[0]; 256]) };
    let allocations = heap::HEAP.stats().allocations;

    let (plain, fallible) =
        (table.get_or_init("key", init), table.get_or_try_init("key", try_init));
    let extra = [size_of_val(&plain), size_of_val(&fallible)].map(|size| size - size_of_val(&init));
    assert!(extra.iter().all(|extra| *extra <= 128), "{extra:?}");
    assert_eq!((plain.await, fallible.await), ([1; 256], Ok([1; 256])));
    assert_eq!(table.sync().get_or_init("key", || [0; 256]), [1; 256]);
    assert_eq!(heap::HEAP.stats().allocations, allocations);
}

async fn a_hit_through_a_claim_allocates_nothing() {
    let table = Table::<String, u64>::new();
    table.set("key".into(), 1).await;
    let (allocations, hit) = (heap::HEAP.stats().allocations, table.get_or_claim("key"));
    assert!(size_of_val(&hit) <= 96, "{}", size_of_val(&hit));
    assert_eq!((hit.await.ok(), heap::HEAP.stats().allocations), (Some(1), allocations));
}

#[cfg(feature = "macros")]
async fn a_memoized_hit_clones_no_argument() {
    #[ebbcache::memoize]
    async fn length(left: &str, right: Option<&[u8]>) -> usize {
        left.len() + right.map_or(0, <[u8]>::len)
    }

    length("tide", Some(b"wind")).await;
    let allocations = heap::HEAP.stats().allocations;
    assert_eq!(length("tide", Some(b"wind")).await, 8);
    assert_eq!(heap::HEAP.stats().allocations, allocations);
}

async fn a_miss_through_a_loader_allocates_seven_times() {
    let load = |key| tokio::task::yield_now().map(move |()| Ok(Some(key)));
    let table = Table::builder().max_entries(10).loader_fn(load).build();
    let mut counts = Vec::with_capacity(2_000);
    for key in 0..2_000_u64 {
        let allocations = heap::HEAP.stats().allocations;
        assert_eq!(table.get(&key).await.unwrap(), Some(key));
        counts.push(heap::HEAP.stats().allocations - allocations);
    }
    // The median, since a shard allocates on its first use.
    counts.sort_unstable();
    assert!(counts[1_000] <= 7, "{}", counts[1_000]);
}
