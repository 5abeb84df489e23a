//! Values that are made from other tables' values.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use tokio::join;

use crate::fleet::*;

const ROWS: u32 = 1_500;
const PAGES: u32 = 40;

/// A node's table of rows, and its table of pages that each show one. All have one tag.
async fn rows_and_pages(fleet: &Fleet, node: usize, version: &Arc<AtomicU64>) -> (Node, Node) {
    let builder = |part| {
        let builder = fleet.builder().name(format!("{} {part}", fleet.name));
        builder.tags_by(|_: &u32, _: &u64| ["tenant"])
    };
    let version = version.clone();
    let select = move |_| std::future::ready(Ok(Some(version.load(SeqCst))));
    // The pages' name sorts first, so that a store removes them before the rows.
    let rows = builder("rows").loader_fn(select).build_shared(&fleet.stores[node]).await.unwrap();
    let source = rows.clone();
    let render = move |page: u32| {
        let rows = source.clone();
        async move { Ok(rows.get(&(page % PAGES * 37)).await?) }
    };
    (rows, builder("pages").loader_fn(render).build_shared(&fleet.stores[node]).await.unwrap())
}

pub async fn no_page_outlasts_the_rows_that_it_was_made_from(fleet: &Fleet) {
    let version = Arc::new(AtomicU64::new(0));
    let (rows, pages) = rows_and_pages(fleet, 0, &version).await;
    let stored = fleet.builder().name(format!("{} pages", fleet.name)).local_ttl(ms(0));
    let stored: Node = stored.build_shared(&fleet.stores[2]).await.unwrap();
    let mut last_page = 0;
    // From the node that renders, and from another.
    for (round, caller) in (1..).zip([0, 1, 1, 0, 1, 1]) {
        rows.set_many((0..ROWS).map(|key| (key, round - 1))).await.unwrap();
        version.store(round, SeqCst);
        let (first_page, is_over) = (last_page, AtomicBool::new(false));
        let invalidate = async {
            fleet.stores[caller].invalidate_tag("tenant").await.unwrap();
            is_over.store(true, SeqCst);
        };
        // Pages that nobody has read before, from the call's start until after its end.
        let render = async {
            for is_last in std::iter::repeat_with(|| is_over.load(SeqCst)) {
                last_page += PAGES;
                pages.get_many(last_page - PAGES..last_page).await.unwrap();
                if is_last {
                    break;
                }
            }
        };
        join!(invalidate, render);
        let kept = stored.get_many(first_page..last_page).await.unwrap();
        assert_eq!(kept.values().filter(|shown| **shown != round).count(), 0, "round {round}");

        assert_eq!(pages.get(&last_page).await.unwrap(), Some(round));
        assert_eq!(stored.get(&last_page).await.unwrap(), Some(round), "pages are kept again");
    }
}

/// A row that is missing has no tags yet, so in a table with tags it could come with any.
pub async fn only_a_table_with_tags_forgets_its_misses(fleet: &Fleet) {
    for (builder, loads) in [(fleet.builder(), 1), (fleet.tagging(), 5)] {
        let source = Source::new(true);
        source.version.store(0, SeqCst);
        let builder = builder.not_found_ttl(HOUR).loader(source.clone());
        let node = builder.build_shared(&fleet.stores[0]).await.unwrap();
        for _ in 0..5 {
            assert_eq!(node.get(&1).await.unwrap(), None);
            fleet.stores[0].invalidate_tag("of another table").await.unwrap();
        }
        assert_eq!(source.calls(), loads);
    }
}
