//! Invalidating by tag, beside loads, stale values and remembered misses.

use ebbcache::{Builder, Cache, Change, LoadingTable, Table};
use tokio::join;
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
async fn an_invalidation_beats_a_compute() {
    let table = tagged().build();
    let slowly = async |_| {
        table.invalidate_tag("7").await;
        Ok::<_, ()>(Change::Set(7))
    };
    assert_eq!((table.compute(1, slowly).await, table.len()), (Ok(None), 0));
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
    assert!(futures::FutureExt::now_or_never(table.invalidate_tag("7")).is_none());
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
    cache.invalidate_tag("7").await;
    assert_eq!((tables[0].len(), tables[1].len(), untagged.len()), (1, 1, 2));
}
