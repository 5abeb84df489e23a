//! Invalidating by tag, beside loads, stale values and remembered misses.

use std::future::ready;
use std::pin::pin;

use ebbcache::{Builder, Cache, LoadingTable, Table};
use futures::future::join_all;
use futures::{FutureExt, poll};
use tokio::join;
use tokio::task::unconstrained;
use tokio::time::sleep;

use crate::revocation::{PATHS, load};
use crate::support::*;

/// A value is its own tag.
fn tagged() -> Builder<u32, usize> {
    Table::builder().tags_by(|_, value: &usize| [value.to_string()])
}

#[tokio::test(start_paused = true)]
async fn tags_follow_each_write_and_only_their_entries_leave() {
    let table = tagged().build();
    for (key, value) in [(1, 7), (2, 7), (3, 8), (4, 8), (5, 7)] {
        table.set(key, value).await;
    }
    table.set(2, 8).await;
    table.update(&3, |_| 7).await;
    table.upsert(5, HOUR, |_| 9).await;
    let mut events = table.subscribe();
    table.invalidate_tag("7").await;
    let mut told = drain(&mut events);
    told.sort();
    assert_eq!(told, ["deleted 1=7", "deleted 3=7"]);

    table.set(1, 7).await;
    table.sync().invalidate_tag("8");
    assert_eq!((table.len(), table.contains(&1), table.contains(&5)), (2, true, true));
}

#[tokio::test(start_paused = true)]
async fn an_invalidation_beats_every_kind_of_load_that_ends_with_its_tag() {
    for (path, tag) in PATHS.into_iter().flat_map(|path| [(path, "1"), (path, "2")]) {
        let table = tagged().loader(Source::default()).build();
        let (loaded, ()) = join!(load(&table, path), async {
            sleep(ms(50)).await;
            table.invalidate_tag(tag).await;
        });
        assert_eq!((loaded, table.contains(&1)), (Some(1), tag == "2"), "{path}, tag {tag}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_that_joins_after_the_invalidation_gets_a_new_load_only_if_it_must() {
    for (tag, expected) in [("1", 2), ("other", 1)] {
        let source = Source::default();
        let table = tagged().loader(source.clone()).build();
        let (early, late) = join!(table.get(&1), async {
            sleep(ms(50)).await;
            table.invalidate_tag(tag).await;
            join!(table.get(&1), table.get_many([1]))
        });
        assert_eq!((early.unwrap(), late.0.unwrap()), (Some(1), Some(expected)));
        assert_eq!((late.1.unwrap()[&1], source.calls()), (expected, expected));
    }
}

#[tokio::test(start_paused = true)]
async fn a_load_that_outlasts_the_log_is_not_kept() {
    let table = tagged().loader(Source::default()).build();
    let (loaded, ()) = join!(table.get(&1), async {
        sleep(ms(50)).await;
        table.invalidate_tag("1").await;
        (0..30_000).for_each(|_| table.local().sync().invalidate_tag("other"));
    });
    assert_eq!((loaded.unwrap(), table.len()), (Some(1), 0));
}

#[tokio::test(start_paused = true)]
async fn stale_values_and_remembered_misses_go_and_errors_stay() {
    let source = Source::default();
    let builder = tagged().expiry(secs(1)).stale_if_error(HOUR).not_found_ttl(HOUR);
    let table: LoadingTable<_, _> = builder.error_backoff(HOUR).loader(source.clone()).build();
    table.set(1, 7).await;
    table.set(2, 8).await;
    sleep(secs(2)).await;
    source.reply(Reply::Nothing);
    assert_eq!(table.get(&3).await.unwrap(), None);
    source.reply(Reply::Failure);
    assert_eq!(table.get(&1).await.unwrap(), Some(7));

    table.invalidate_tag("7").await;
    assert_eq!(table.get(&2).await.unwrap(), Some(8));
    source.reply(Reply::CallNumber);
    assert!(table.get(&1).await.is_err());
    assert_eq!(table.get(&3).await.unwrap(), Some(4));
}

#[tokio::test(start_paused = true)]
async fn a_miss_that_was_loading_is_neither_remembered_nor_given_to_a_later_read() {
    let source = Source::replying(Reply::Nothing);
    let table = tagged().not_found_ttl(HOUR).loader(source.clone()).build();
    let (early, late) = join!(table.get(&1), async {
        sleep(ms(50)).await;
        source.reply(Reply::CallNumber);
        table.invalidate_tag("2").await;
        table.get(&1).await
    });
    assert_eq!((early.unwrap(), late.unwrap()), (None, Some(2)));
}

#[tokio::test(start_paused = true)]
async fn an_entry_past_the_limits_is_not_kept_nor_is_the_one_that_it_replaces() {
    let tags = |_: &u8, &(count, bytes): &(usize, usize)| {
        (0..count).map(move |tag| format!("{tag:0bytes$}"))
    };
    let table = Table::builder().tags_by(tags).build();
    for excess in [(65, 2), (1, 1_025)] {
        table.set(1, (64, 1_024)).await;
        assert!(table.contains(&1));
        table.set(1, excess).await;
        table.set(2, excess).await;
        assert!(table.is_empty());
    }
    assert_eq!(table.stats().evicted, 4);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_invalidation_is_finished() {
    let table = tagged().build();
    (0..20_000).for_each(|key| _ = table.sync().set(key, 7));
    assert!(table.invalidate_tag("7").now_or_never().is_none());
    assert!(table.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_cache_invalidates_a_tag_in_all_its_tables() {
    let cache = Cache::new();
    let tables = ["a", "b"].map(|name| cache.table_with(name, |_| tagged().build()).unwrap());
    let untagged = cache.table::<u32, usize>("c").unwrap();
    for table in tables.iter().chain([&untagged]) {
        table.set(1, 7).await;
        table.set(2, 8).await;
    }
    cache.invalidate_tag("7").await.unwrap();
    assert_eq!((tables[0].len(), tables[1].len(), untagged.len()), (1, 1, 2));
}

/// Polls `job` to its end, and runs `between` each time that it yields.
async fn interleave(job: impl Future<Output = ()>, mut between: impl AsyncFnMut()) {
    let (mut job, mut yields) = (pin!(job), 0);
    while poll!(&mut job).is_pending() {
        between().await;
        yields += 1;
    }
    assert!(yields > 1, "the job was too small to race with");
}

#[tokio::test(start_paused = true)]
async fn no_page_that_was_made_from_an_old_row_survives_in_any_table_of_a_cache() {
    for (names, way) in [["a", "b"], ["b", "a"]].into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
        let cache = Cache::new();
        let of_one_tenant = |it: Builder<u32, &'static str>| it.tags_by(|_, _| ["tenant"]).build();
        let [rows, pages] = names.map(|name| cache.table_with(name, of_one_tenant).unwrap());
        (0..20_000).for_each(|id| _ = rows.sync().set(id, "old"));
        let read_pages = async || {
            for id in 0..100 {
                let render = || rows.get_or_init(&id, async || "new");
                match way {
                    0 => _ = pages.get_or_init(&id, render).await,
                    _ => _ = pages.set(id, render().await).await,
                }
            }
        };
        interleave(async { cache.invalidate_tag("tenant").await.unwrap() }, read_pages).await;
        assert_eq!(pages.iter().filter(|(_, page)| page.value == "old").count(), 0, "{names:?}");
        read_pages().await;
        assert_eq!(pages.len(), 100);
    }
}

#[tokio::test(start_paused = true)]
async fn no_page_survives_the_bulk_call_that_removes_its_row_from_the_same_table() {
    for call in ["invalidate_tag", "clear", "retain"] {
        let table = Table::builder().tags_by(|_, _| ["tenant"]).build();
        (0..20_000).for_each(|id| _ = table.sync().set(("row", id), "old"));
        let job = async {
            match call {
                "invalidate_tag" => table.invalidate_tag("tenant").await,
                "clear" => table.clear().await,
                _ => table.retain(|_, value| *value != "old").await,
            }
        };
        let mut slow_pages = Vec::new();
        let read_pages = async || {
            for id in 0..100 {
                let row = || table.sync().get(&("row", id)).unwrap_or("new");
                table.sync().get_or_init(&("page", id), row);
                // This one reads its row now, and ends after the call.
                let table = &table;
                let mut slow = Box::pin(async move {
                    let row = || table.sync().get(&("row", id)).unwrap_or("new");
                    let render = || ready(row()).then(|row| sleep(ms(5)).map(move |()| row));
                    table.get_or_init(&("slow page", id), render).await
                });
                assert!(poll!(unconstrained(&mut slow)).is_pending());
                slow_pages.push(slow);
            }
        };
        interleave(job, read_pages).await;
        join_all(slow_pages).await;
        assert_eq!(table.iter().filter(|(_, entry)| entry.value == "old").count(), 0, "{call}");
    }
}
