//! Linked tables through outages.

use tokio::time::Instant;

use super::*;
use crate::engine::LinkScope;
use crate::store::announcement::{self, Announcement, LinkId};
use crate::store::contract::{Notice, Subject};
use crate::{Change, ComputeError, LoadingTable};

fn linked(store: &Store, name: &str) -> Table<u32, u32> {
    Table::builder().link(store, name).build()
}

async fn fill(table: &Table<u32, u32>, key: u32) {
    table.get_or_init(&key, || async { 1 }).await;
}

/// What the server has taken since the last call, as `table:key`, or `table:*` for all of one.
fn announced(server: &Simulated) -> Vec<String> {
    let mut all = Vec::new();
    for notice in std::mem::take(&mut server.state().announced) {
        let Subject::Links(body) = Notice::decode(&notice).subject else { continue };
        for series in announcement::decode(body).unwrap() {
            all.extend(series.scopes.iter().map(|scope| match scope {
                LinkScope::Key(key) => format!("{}:{}", series.tables[0].name, key.escape_ascii()),
                LinkScope::Tag(_) | LinkScope::WholeTable => format!("{}:*", series.tables[0].name),
            }));
        }
    }
    all
}

#[test]
fn the_notice_that_is_written_is_the_fixtures() {
    let id = |name: &str, origin| LinkId { name: name.into(), origin };
    let tides = id("tides", 0x1122_3344_5566_7788);
    let all = [
        (vec![tides.clone()], LinkScope::Key(b"dover"[..].into())),
        (vec![tides.clone()], LinkScope::Key(b"'42"[..].into())),
        (vec![tides, id("ports", 0x2233_4455_6677_8899)], LinkScope::Tag("uk".into())),
        (vec![id("charts", 0x3344_5566_7788_99aa)], LinkScope::WholeTable),
    ];
    let all = all.map(|(tables, scope)| Announcement { tables: tables.into(), scope });
    let fixture = include_str!("../../../../tests/fixtures/format-5.notice");
    assert_eq!(hex::encode(announcement::encode(&all)), fixture.trim());
}

#[tokio::test(start_paused = true)]
async fn an_outage_delays_no_write_and_what_merges_keeps_its_first_and_last_place() {
    let (server, store) = outage().await;
    let (rows, pages, start) = (linked(&store, "rows"), linked(&store, "pages"), Instant::now());
    for _ in 0..1_000 {
        rows.sync().set(1, 2);
        pages.sync().delete(&7);
    }
    rows.delete(&2).await;
    assert_eq!(start.elapsed(), ms(0));

    let error = store.flush().await.unwrap_err();
    assert_eq!((error.kind(), start.elapsed()), (ErrorKind::Store, 5 * TIMEOUT));
    assert!(error.to_string().contains(r#"{"pages", "rows"}: no: simulated"#), "{error}");

    server.state().trouble = None;
    store.flush().await.unwrap();
    assert_eq!(announced(&server), ["rows:1", "pages:7", "rows:1", "pages:7", "rows:2"]);
}

#[tokio::test(start_paused = true)]
async fn past_its_limit_a_tables_backlog_becomes_one_invalidation_and_spares_the_others() {
    let server = Simulated::default();
    let store = server.store().await;
    let (rows, pages) = (linked(&store, "rows"), linked(&store, "pages"));
    pages.sync().delete(&1);
    (0..=100_000).for_each(|key| _ = rows.sync().delete(&key));
    pages.sync().delete(&2);
    store.flush().await.unwrap();
    assert_eq!(announced(&server), ["pages:1", "rows:*", "rows:*", "pages:2"]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_store_makes_no_invalidation_wait_long() {
    let server = Simulated::default();
    let store = server.store().await;
    server.state().time_per_call = ms(100);
    let (rows, start) = (linked(&store, "rows"), Instant::now());
    (0..90_000).for_each(|key| _ = rows.sync().delete(&key));
    store.flush().await.unwrap();
    assert!(start.elapsed() < ms(1_500), "{:?}", start.elapsed());
    assert_eq!(announced(&server).last().unwrap(), "rows:*");
}

#[tokio::test(start_paused = true)]
async fn what_was_sent_just_before_the_feed_was_lost_is_sent_again() {
    let server = Simulated::default();
    let store = server.store().await;
    let rows = linked(&store, "rows");
    rows.delete(&1).await;
    sleep(ms(6_000)).await;
    rows.delete(&2).await;
    store.flush().await.unwrap();
    assert_eq!(announced(&server), ["rows:1", "rows:2"]);

    server.go(DOWN).await;
    assert!(store.flush().await.is_err(), "the repeat is owed");
    server.go(None).await;
    let mut repeated = announced(&server);
    repeated.dedup();
    assert_eq!(repeated, ["rows:2"]);
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_comes_after_the_feed_was_lost_and_regained_does_not_count() {
    let server = Simulated::default();
    let store = server.store().await;
    server.state().time_per_call = ms(900);
    linked(&store, "rows").delete(&1).await;
    sleep(ms(10)).await;

    // A `catch_up` asks for a heartbeat at once. That one fails, and the next does not.
    server.state().trouble = DOWN;
    tokio::time::timeout(ms(1), store.catch_up()).await.unwrap_err();
    assert!(store.health().is_err());
    server.state().trouble = None;
    sleep(ms(200)).await;
    store.health().unwrap();
    assert!(announced(&server).is_empty());

    store.flush().await.unwrap();
    assert_eq!(announced(&server), ["rows:1", "rows:1"]);
}

#[tokio::test(start_paused = true)]
async fn a_close_sends_what_waits_or_names_its_table() {
    let server = Simulated::default();
    let store = server.store().await;
    linked(&store, "rows").sync().delete(&1);
    store.close().await.unwrap();
    assert_eq!(announced(&server), ["rows:1"]);
    assert_eq!(kind(store.flush().await), Some(ErrorKind::Store));

    let (_server, store) = outage().await;
    linked(&store, "tokens").delete(&1).await;
    assert!(store.close().await.unwrap_err().to_string().contains("tokens"));
}

#[tokio::test(start_paused = true)]
async fn a_flush_waits_for_a_shared_tables_repeats() {
    let (server, store) = outage().await;
    plain(&store).await.delete(&2).await.unwrap_err();
    assert!(store.flush().await.unwrap_err().to_string().contains("rows"));
    server.state().trouble = None;
    store.flush().await.unwrap();
    assert_eq!(stored(&server).await, [Some(1), None, Some(1)]);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_hears_nothing_serves_no_entry_for_long_by_any_call() {
    let server = Simulated::default();
    let table = linked(&server.store().await, "rows");
    fill(&table, 1).await;
    sleep(ms(60_000)).await;
    assert!(table.contains(&1), "it is trusted at once, and for as long as it hears");

    server.go(Some(Trouble::Silent)).await;
    assert!(!table.contains(&1));
    type Look = fn(&Table<u32, u32>) -> bool;
    let looks: [Look; 7] = [
        |table| table.sync().get(&1).is_some(),
        |table| table.peek(&1).is_some(),
        |table| table.iter().next().is_some(),
        |table| !table.most_accessed(1).is_empty(),
        |table| table.sync().update(&1, |old| *old).is_some(),
        |table| table.sync().set(1, 2).is_some(),
        |table| !table.sync().set_if_absent(1, 2, ms(60_000)),
    ];
    for (number, finds) in looks.into_iter().enumerate() {
        sleep(ms(1_000)).await;
        fill(&table, 1).await;
        assert!(table.contains(&1), "an outage does not send every read to the source");
        sleep(ms(1_000)).await;
        assert!(!finds(&table), "look {number}");
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_that_began_without_proof_is_kept_once_that_is_back() {
    let (server, store) = outage().await;
    let slow = |_| async {
        sleep(ms(5_000)).await;
        Ok(Some(LOADED))
    };
    let table: LoadingTable<u32, u32> =
        Table::builder().link(&store, "rows").loader_fn(slow).build();
    let compute = table.compute(2, async |_| slow(2).await.map(|_| Change::Set(1)).map_err(drop));
    let (loaded, computed, ()) = tokio::join!(table.get(&1), compute, server.go(None));
    assert_eq!((loaded.unwrap(), computed), (Some(LOADED), Err(ComputeError::Conflict)));
    assert!(table.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_stale_value_ages_from_when_it_was_last_trusted_however_idle_its_table() {
    let (_server, store) = outage().await;
    let builder = Table::builder().link(&store, "rows").stale_if_error(ms(10_000));
    let table = builder.loader_fn(|_: u32| async { Err("the source is down".into()) }).build();
    for (idle, answer) in [(10_500, Some(1)), (11_500, None)] {
        table.set(1, 1).await;
        sleep(ms(idle)).await;
        assert_eq!(table.get(&1).await.ok().flatten(), answer);
    }
}

#[tokio::test(start_paused = true)]
async fn tables_that_come_and_go_leave_a_bounded_backlog() {
    let server = Simulated::default();
    let store = server.store().await;
    for origin in 1..=30_000 {
        let tables = [LinkId { name: "rows".into(), origin }].into();
        store.announce(Announcement { tables, scope: LinkScope::WholeTable });
    }
    store.flush().await.unwrap();
    assert_eq!(announced(&server).len(), 10_002);
}
