//! A write beats a load, on every path.

use ebbcache::{Expiry, LoadingTable, Table, Ttl};
use futures::future::join_all;
use tokio::join;
use tokio::time::sleep;

use crate::support::*;

type Rows = LoadingTable<u32, usize>;

pub const PATHS: [&str; 7] =
    ["get", "get_entry", "get_many", "get_via", "get_or_load", "get_or_init", "refresh"];
pub const WRITES: usize = 9;

pub async fn load(table: &Rows, path: &str) -> Option<usize> {
    let slowly = async {
        sleep(ms(100)).await;
        1
    };
    match path {
        "get" => table.get(&1).await.unwrap(),
        "get_entry" => table.get_entry(&1).await.unwrap().map(|entry| entry.value),
        "get_many" => table.get_many([1]).await.unwrap().remove(&1),
        "get_via" => table.get_via(&1, || async { Ok(Some(slowly.await)) }).await.unwrap(),
        "get_or_load" => table.get_or_load(&1, || async { Ok(slowly.await) }).await.ok(),
        "get_or_init" => Some(table.get_or_init(&1, || slowly).await),
        _ => table.refresh(&1).await.unwrap(),
    }
}

/// Gives what the table should hold afterwards.
pub async fn write(table: &Rows, which: usize) -> Option<usize> {
    match which {
        0 => _ = table.delete(&1).await,
        1 => _ = table.delete_if(&1, |_| false).await,
        2 => _ = table.update(&1, |n| *n).await,
        3 => _ = table.expire(&1, ms(0)).await,
        4 => table.clear().await,
        5 => table.retain(|_, _| true).await,
        6 => _ = table.set_with(1, 9, HOUR).await,
        7 => _ = table.set_if_absent(1, 9, HOUR).await,
        _ => _ = table.upsert(1, HOUR, |_| 9).await,
    }
    (which >= 6).then_some(9)
}

#[tokio::test(start_paused = true)]
async fn every_write_beats_every_kind_of_load() {
    for (path, which) in
        PATHS.into_iter().flat_map(|path| (0..WRITES).map(move |which| (path, which)))
    {
        let table = Table::builder().loader(Source::default()).build();
        let (loaded, expected) = join!(load(&table, path), async {
            sleep(ms(50)).await;
            write(&table, which).await
        });
        assert_eq!(
            (loaded, table.local().get(&1).await),
            (Some(1), expected),
            "{path}, write {which}"
        );
        assert_eq!(table.ttl(&1), expected.map(|_| Ttl::In(HOUR - ms(50))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_after_a_delete_starts_afresh() {
    let table = Table::builder().loader(Source::default()).build();
    let (early, late) = join!(table.get(&1), async {
        sleep(ms(50)).await;
        table.delete(&1).await;
        table.get(&1).await
    });
    assert_eq!(
        (early.unwrap(), late.unwrap(), table.local().get(&1).await),
        (Some(1), Some(2), Some(2))
    );
}

#[tokio::test(start_paused = true)]
async fn refresh_revokes_a_running_load() {
    let table = Table::builder().loader(Source::default()).build();
    let mut events = table.subscribe();
    let (early, refreshed) = join!(table.get(&1), table.refresh(&1));
    assert_eq!((early.unwrap(), refreshed.unwrap()), (Some(1), Some(2)));
    assert_eq!(drain(&mut events), ["added 1=2"]);
}

#[tokio::test(start_paused = true)]
async fn what_changes_nothing_lets_a_load_stand() {
    for bystander in ["touch", "set_if_absent", "delete_if", "expiry", "eviction"] {
        let table = Table::builder().max_entries(1).loader(Source::default()).build();
        table.set_with(1, 9, ms(60)).await;
        _ = join!(table.refresh(&1), async {
            sleep(ms(50)).await;
            match bystander {
                "touch" => assert!(table.touch(&1).await),
                "set_if_absent" => assert!(!table.set_if_absent(1, 8, Expiry::NEVER).await),
                "delete_if" => assert!(table.delete_if(&1, |_| false).await.is_none()),
                "eviction" => _ = table.set(2, 0).await,
                _ => {}
            }
        });
        assert_eq!(table.local().get(&1).await, Some(1), "{bystander}");
    }
}

#[tokio::test(start_paused = true)]
async fn every_write_drops_what_is_remembered() {
    for (reply, which) in
        [Reply::Nothing, Reply::Failure].into_iter().flat_map(|r| (0..6).map(move |w| (r, w)))
    {
        let source = Source::replying(reply);
        let builder = Table::builder().not_found_ttl(HOUR).error_backoff(HOUR).stale_if_error(HOUR);
        let table = builder.loader(source.clone()).build();
        table.set_with(1, 9, ms(1)).await;
        sleep(ms(2)).await;
        table.get(&1).await.unwrap();
        write(&table, which).await;
        source.reply(Reply::Failure);
        assert!(table.get(&1).await.is_err() && source.calls() == 2, "write {which}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_expire_gives_every_kind_of_running_load_its_expiry() {
    for path in PATHS {
        let table = Table::builder().expiry(secs(1)).loader(Source::default()).build();
        let (_, was_live) = join!(load(&table, path), async {
            sleep(ms(40)).await;
            table.expire(&1, HOUR).await
        });
        assert_eq!((was_live, table.ttl(&1)), (false, Some(Ttl::In(HOUR - ms(60)))), "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn requests_that_expire_and_then_get_load_once() {
    for reply in [Reply::CallNumber, Reply::Nothing] {
        let source = Source::replying(reply);
        let table = &Table::builder().not_found_ttl(HOUR).loader(source.clone()).build();
        let request = |nth| async move {
            sleep(ms(nth)).await;
            table.expire(&1, secs(600)).await;
            table.get(&1).await.unwrap()
        };
        join_all((0..1_000).map(request)).await;
        assert_eq!(source.calls(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_load_is_revoked_when_the_expiry_that_it_was_given_is_over() {
    let table = Table::builder().loader(Source::default()).build();
    let (early, late) = join!(table.get(&1), async {
        table.expire(&1, ms(30)).await;
        sleep(ms(30)).await;
        table.get(&1).await
    });
    assert_eq!((early.unwrap(), late.unwrap()), (Some(1), Some(2)));
    assert_eq!(table.ttl(&1), Some(Ttl::Never));

    join!(table.get(&2), table.expire(&2, ms(30))).0.unwrap();
    assert!(!table.contains(&2));
}

#[tokio::test(start_paused = true)]
async fn an_expire_spares_a_refresh_and_the_next_write_still_beats_it() {
    for is_written in [false, true] {
        let table = Table::builder().loader(Source::default()).build();
        table.set(1, 9).await;
        _ = join!(table.refresh(&1), async {
            assert!(table.expire(&1, HOUR).await);
            if is_written {
                table.update(&1, |_| 8).await;
            }
        });
        let expected = if is_written { 8 } else { 1 };
        assert_eq!(table.sync().get(&1), Some(expected));
        assert_eq!(table.ttl(&1), Some(Ttl::In(HOUR - ms(100))));
    }
}
