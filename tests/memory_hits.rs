//! What hits allocate, and how large their futures are. It is one test, since the heap is shared
//! by the whole program.

#[path = "support/heap.rs"]
#[expect(dead_code, reason = "it counts allocations, not bytes")]
mod heap;

use ebbcache::{Equivalent, Table};

#[derive(Hash)]
struct Pair<'a>(&'a str, &'a str);

impl Equivalent<(String, String)> for Pair<'_> {
    fn equivalent(&self, (left, right): &(String, String)) -> bool {
        self.0 == left && self.1 == right
    }
}

#[tokio::test]
async fn hits_allocate_nothing() {
    a_borrowed_pair_finds_an_owned_one().await;
    a_hit_through_an_init_holds_little_more_than_the_init().await;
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
