//! `retain_keys`.

use std::collections::HashSet;

use ebbcache::{Change, ComputeError, Table};
use futures::FutureExt;
use futures::future::join_all;
use tokio::time::sleep;

use crate::support::{HOUR, Reply, Source, drain, ms, secs};

fn is_even(key: &u32) -> bool {
    key.is_multiple_of(2)
}

#[tokio::test(start_paused = true)]
async fn a_slow_load_of_another_key_is_kept_however_often_it_is_called() {
    let table = Table::builder().loader(Source::default()).build();
    let dropping = async {
        for _ in 0..4 {
            sleep(ms(20)).await;
            table.retain_keys(is_even).await;
        }
    };
    let (odd, even, ()) = tokio::join!(table.get(&1), table.get(&2), dropping);
    assert!(odd.unwrap().is_some() && even.unwrap().is_some());
    assert_eq!((table.contains(&1), table.contains(&2)), (false, true));
}

#[tokio::test(start_paused = true)]
async fn only_rejected_keys_lose_their_entries_misses_and_stale_values() {
    let source = Source::replying(Reply::Nothing);
    let builder = Table::builder().not_found_ttl(HOUR).stale_if_error(HOUR);
    let table = builder.loader(source.clone()).build();
    for key in [1, 2] {
        table.set(key, 10).await;
        table.set_with(key + 2, 30, secs(1)).await;
        table.get(&(key + 4)).await.unwrap();
    }
    sleep(secs(2)).await;
    let (mut events, mut seen) = (table.subscribe(), Vec::new());
    table.sync().retain_keys(|key| {
        seen.push(*key);
        is_even(key)
    });
    seen.sort_unstable();
    assert_eq!((seen, drain(&mut events)), (vec![1, 2, 3, 4, 5, 6], vec!["deleted 1=10".into()]));

    source.reply(Reply::Failure);
    let answers =
        join_all([1, 2, 3, 4, 5, 6].iter().map(|key| table.get(key).map(Result::ok))).await;
    assert_eq!(answers, [None, Some(Some(10)), None, Some(Some(30)), None, Some(None)]);
}

#[tokio::test(start_paused = true)]
async fn only_a_rejected_keys_compute_conflicts() {
    let table = Table::new();
    let compute = |key| table.compute(key, |_| sleep(ms(10)).map(|()| Ok::<_, ()>(Change::Set(4))));
    let results = tokio::join!(biased; compute(1), compute(2), table.retain_keys(is_even));
    assert_eq!(results, (Err(ComputeError::Conflict), Ok(Some(4)), ()));
}

/// Each rejected key that it is shown is first copied to a new key by a load, wherever that lands.
#[test]
fn nothing_survives_that_was_loaded_from_a_rejected_entry() {
    let table = Table::<u32, &str>::new();
    (0..100).for_each(|n| _ = table.sync().set(2 * n + 1, "old"));
    let (mut new_keys, mut copied) = (1_000_u32.., HashSet::new());
    table.sync().retain_keys(|key| {
        if let Some(old) = table.peek(key).filter(|_| copied.insert(*key)) {
            table.sync().get_or_init(&(2 * new_keys.next().unwrap() + 1), || old.value);
        }
        is_even(key)
    });
    assert!(copied.len() > 200 && table.is_empty(), "{} of {}", table.len(), copied.len());
    table.sync().get_or_init(&1, || "new");
    assert!(table.contains(&1));
}

#[test]
fn loads_of_other_keys_are_kept_while_it_runs() {
    let table = Table::<u32, u32>::new();
    (0..100).for_each(|n| _ = table.sync().set(2 * n + 1, 0));
    table.sync().retain_keys(|key| {
        table.sync().get_or_init(&key.next_multiple_of(2), || 0);
        is_even(key)
    });
    assert_eq!(table.len(), 100);
}

#[tokio::test]
async fn it_finishes_if_it_is_cancelled() {
    let table = Table::new();
    (0..20_000).for_each(|key| _ = table.sync().set(key, key));
    assert!(table.retain_keys(is_even).now_or_never().is_none());
    assert_eq!(table.len(), 10_000);
}
