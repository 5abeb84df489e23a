//! A follower on an ordinary table, whose values have no serde and no store.

use std::time::Duration;

use tokio::time::{Instant, advance};

use super::{Follower, Proof, UNPROVED_LIFE, drop_key};
use crate::Table;
use crate::clock::NEVER;
use crate::engine::invalidate_together;

const PROOF_LIFE: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct Secret;

#[tokio::test(start_paused = true)]
async fn keys_tags_and_whole_tables_are_dropped() {
    let table = Table::builder().tags_by(|key: &u32, _| [(key / 2).to_string()]).build();
    let follower = Follower::new(&table.engine);
    Follower::set_proof([&follower], Proof::Until(None));
    for key in 0..6 {
        table.set(key, Secret).await;
    }
    let left = || Vec::from_iter((0..6).filter(|key| table.contains(key)));

    drop_key(&table.engine, &0);
    follower.run_soon(invalidate_together(Vec::from_iter(follower.table()), "1"));
    assert_eq!(left(), [1, 4, 5]);
    Follower::drop_all([&follower]);
    assert!(left().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_proof_that_lapses_or_comes_back_takes_the_entries_with_it() {
    let table = Table::new();
    let follower = Follower::new(&table.engine);
    Follower::set_proof([&follower], Proof::Until(Some(Instant::now() + PROOF_LIFE)));
    table.set(1, Secret).await;
    assert_eq!(follower.longest_life(), NEVER);

    advance(PROOF_LIFE).await;
    assert!(!table.contains(&1), "nobody had to tell it");
    assert!(table.get(&1).await.is_none());
    assert!(table.is_empty());
    assert_eq!(follower.longest_life(), UNPROVED_LIFE);

    table.set(2, Secret).await;
    Follower::set_proof([&follower], Proof::Until(Some(Instant::now() + PROOF_LIFE)));
    assert!(table.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_large_table_serves_nothing_old_while_its_wipe_is_under_way() {
    const KEYS: u32 = 50_000;
    let table = Table::new();
    let follower = Follower::new(&table.engine);
    Follower::set_proof([&follower], Proof::Until(None));
    (0..KEYS).for_each(|key| _ = table.sync().set(key, 1));

    // Its task cannot run until this one yields.
    Follower::drop_all([&follower]);
    assert!(table.len() > KEYS as usize / 2);
    assert!(table.iter().next().is_none() && table.most_accessed(1).is_empty());
    assert!((0..20).all(|key| table.sync().get(&key).is_none()));
    assert!((20..40).all(|key| table.sync().set(key, 2).is_none()));

    tokio::time::sleep(PROOF_LIFE).await;
    assert_eq!(table.len(), 20, "what was stored meanwhile stays");
}
