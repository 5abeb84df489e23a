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
    follower.set_proof(Proof::Until(None));
    for key in 0..6 {
        table.set(key, Secret).await;
    }
    let left = || Vec::from_iter((0..6).filter(|key| table.contains(key)));

    drop_key(&table.engine, &0);
    follower.run_soon(invalidate_together(Vec::from_iter(follower.table()), "1"));
    assert_eq!(left(), [1, 4, 5]);
    follower.drop_all();
    assert!(left().is_empty() && follower.trusts_entries(table.engine.clock.now()));
}

#[tokio::test(start_paused = true)]
async fn a_proof_that_lapses_or_comes_back_takes_the_entries_with_it() {
    let table = Table::new();
    let follower = Follower::new(&table.engine);
    follower.set_proof(Proof::Until(Some(Instant::now() + PROOF_LIFE)));
    table.set(1, Secret).await;
    assert_eq!(follower.longest_life(), NEVER);

    advance(PROOF_LIFE).await;
    assert!(!follower.trusts_entries(table.engine.clock.now()), "nobody had to tell it");
    follower.distrust();
    assert!(table.is_empty());
    assert_eq!(follower.longest_life(), UNPROVED_LIFE);

    table.set(2, Secret).await;
    follower.set_proof(Proof::Until(Some(Instant::now() + PROOF_LIFE)));
    assert!(table.is_empty());
}
