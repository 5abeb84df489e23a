//! `get_or_claim`.

use ebbcache::{Claim, Table, Ttl};
use futures::FutureExt;
use futures::future::join_all;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::support::{HOUR, Source, ms, run_tasks, secs};

type Claimed = Result<u32, Claim<u32, u32>>;

async fn claim(table: &Table<u32, u32>) -> Claim<u32, u32> {
    table.get_or_claim(&1).await.unwrap_err()
}

/// Tasks that have begun to wait for key 1.
async fn waiters(table: &Table<u32, u32>, count: usize) -> Vec<JoinHandle<Claimed>> {
    let wait = |table: Table<u32, u32>| tokio::spawn(async move { table.get_or_claim(&1).await });
    let waiters = Vec::from_iter((0..count).map(|_| wait(table.clone())));
    run_tasks().await;
    assert!(waiters.iter().all(|waiter| !waiter.is_finished()));
    waiters
}

/// Takes out those that have an answer, with no time passing.
async fn finished(waiters: &mut Vec<JoinHandle<Claimed>>) -> Vec<Claimed> {
    run_tasks().await;
    let done = waiters.extract_if(.., |waiter| waiter.is_finished());
    join_all(done).await.into_iter().map(Result::unwrap).collect()
}

async fn values(waiters: &mut Vec<JoinHandle<Claimed>>) -> Vec<u32> {
    finished(waiters).await.into_iter().map(Result::unwrap).collect()
}

async fn claims(waiters: &mut Vec<JoinHandle<Claimed>>) -> Vec<Claim<u32, u32>> {
    finished(waiters).await.into_iter().map(Result::unwrap_err).collect()
}

#[tokio::test(start_paused = true)]
async fn a_fill_from_another_task_answers_every_kind_of_waiter() {
    let table = Table::builder().expiry(HOUR).loader_fn(|_| async { Ok(Some(0)) }).build();
    let claim = claim(&table).await;
    let mut waiting = waiters(&table, 3).await;
    tokio::spawn(sleep(ms(100)).then(|()| claim.fill_with(4, secs(5))));
    let answers = tokio::join!(table.get(&1), table.get_or_init(&1, async || 0));
    assert_eq!((answers.0.unwrap(), answers.1), (Some(4), 4));
    assert_eq!(values(&mut waiting).await, [4; 3]);
    assert_eq!(table.ttl(&1), Some(Ttl::In(secs(5))));
    assert_eq!((table.stats().loads, table.stats().load_time), (1, ms(100)));
}

#[tokio::test(start_paused = true)]
async fn it_waits_for_a_loader() {
    let table = Table::builder().loader(Source::default()).build();
    let (loaded, claimed) = tokio::join!(biased; table.get(&1), table.get_or_claim(&1));
    assert_eq!((loaded.unwrap(), claimed.unwrap()), (Some(1), 1));
}

#[tokio::test(start_paused = true)]
async fn every_write_beats_it() {
    let writes: [fn(&Table<u32, u32>); 5] = [
        |table| _ = table.sync().delete(&1),
        |table| _ = table.sync().set(1, 9),
        |table| table.sync().clear(),
        |table| table.sync().retain_keys(|_| false),
        |table| table.sync().invalidate_tag("all"),
    ];
    for write in writes {
        let table = Table::builder().tags_by(|_, _| ["all"]).build();
        let claim = claim(&table).await;
        let mut waiting = waiters(&table, 2).await;
        write(&table);
        claim.fill(4).await;
        assert_eq!(values(&mut waiting).await, [4; 2]);
        assert_ne!(table.get(&1).await, Some(4));
    }
}

#[tokio::test(start_paused = true)]
async fn one_waiter_takes_over_a_claim_that_is_dropped_or_never_filled() {
    let table = Table::new();
    let first = claim(&table).await;
    let mut waiting = waiters(&table, 5).await;
    waiting.remove(0).abort();
    drop(first);
    let [second] = claims(&mut waiting).await.try_into().unwrap();
    drop(second.fill(2));
    let [third] = claims(&mut waiting).await.try_into().unwrap();
    third.fill(3).await;
    assert_eq!((values(&mut waiting).await, table.get(&1).await), (vec![3; 2], Some(3)));
}

#[tokio::test(start_paused = true)]
async fn one_waiter_takes_over_after_load_timeout_and_the_first_value_stands() {
    let table = Table::builder().load_timeout(secs(5)).build();
    let slow = claim(&table).await;
    let mut waiting = waiters(&table, 3).await;
    sleep(secs(5) - ms(1)).await;
    assert!(finished(&mut waiting).await.is_empty());
    sleep(ms(2)).await;
    let [next] = claims(&mut waiting).await.try_into().unwrap();
    next.fill(2).await;
    slow.fill(1).await;
    assert_eq!((values(&mut waiting).await, table.get(&1).await), (vec![2; 2], Some(2)));
}

#[tokio::test(start_paused = true)]
async fn a_pass_gives_every_waiter_a_claim_and_the_first_fill_is_kept() {
    let table = Table::builder().stale_if_error(HOUR).error_backoff(HOUR).build();
    table.set_with(1, 0, secs(1)).await;
    sleep(secs(1)).await;
    let (first, start) = (claim(&table).await, Instant::now());
    let mut waiting = waiters(&table, 50).await;
    first.pass();
    let mut claims = claims(&mut waiting).await;
    assert_eq!((claims.len(), start.elapsed(), table.stats().load_errors), (50, ms(0), 0));
    assert!(claims.iter().all(|claim| claim.stale() == Some(&0)));

    let mut late = waiters(&table, 1).await;
    claims.remove(20).fill(7).await;
    claims.remove(0).fill(8).await;
    assert_eq!((values(&mut late).await, table.get(&1).await), (vec![7], Some(7)));
}

#[tokio::test(start_paused = true)]
async fn a_write_beats_the_claims_that_a_pass_gave() {
    let table = Table::new();
    let first = claim(&table).await;
    let mut waiting = waiters(&table, 3).await;
    first.pass();
    let claims = claims(&mut waiting).await;
    table.delete(&1).await;
    join_all(claims.into_iter().map(|claim| claim.fill(4))).await;
    assert!(table.is_empty());
}

#[tokio::test(start_paused = true)]
async fn after_a_pass_a_loaders_caller_loads_and_holds_up_no_claim() {
    let table = Table::builder().loader_fn(|_| sleep(secs(1)).map(|()| Ok(Some(5)))).build();
    let first = claim(&table).await;
    let reader = table.clone();
    let loading = tokio::spawn(async move { reader.get(&1).await });
    run_tasks().await;
    let mut waiting = waiters(&table, 2).await;
    first.pass();
    assert_eq!(claims(&mut waiting).await.len(), 2);
    assert_eq!(loading.await.unwrap().unwrap(), Some(5));
}

#[tokio::test(start_paused = true)]
async fn one_caller_gets_the_claim_to_refresh_and_the_others_the_old_value() {
    let table = Table::builder().refresh_after(secs(10)).build();
    table.set(1, 4).await;
    sleep(secs(10)).await;
    let refresh = claim(&table).await;
    assert_eq!((refresh.stale(), table.get_or_claim(&1).await.unwrap()), (Some(&4), 4));
    drop(refresh);
    claim(&table).await.fill(5).await;
    assert_eq!(table.get_or_claim(&1).await.unwrap(), 5);

    sleep(secs(10)).await;
    let refresh = claim(&table).await;
    assert_eq!(refresh.stale(), Some(&5));
    table.update(&1, |_| 6).await;
    assert_eq!(refresh.stale(), None);
}

#[tokio::test(start_paused = true)]
async fn a_stale_value_is_lent_only_while_the_table_keeps_it() {
    let table = Table::builder().stale_if_error(secs(10)).build();
    table.set_with(1, 4, secs(1)).await;
    sleep(secs(2)).await;
    let claim = claim(&table).await;
    assert_eq!(claim.stale(), Some(&4));
    table.set_with(1, 5, secs(1)).await;
    assert_eq!(claim.stale(), None);
    sleep(secs(2)).await;
    assert_eq!(claim.stale(), None, "it lent the value that was replaced");
}

#[tokio::test]
async fn a_claim_does_not_keep_its_table_alive() {
    let table = Table::new();
    let (weak, claim) = (table.downgrade(), claim(&table).await);
    drop(table);
    assert!(weak.upgrade().is_none() && claim.stale().is_none());
    claim.fill(4).await;
}
