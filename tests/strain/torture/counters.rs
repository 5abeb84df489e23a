//! Counters that every node adds to. Each must end between what was answered and what was tried.

use std::collections::HashSet;

use ebbcache::{Expiry, SharedTable, Store, Table};
use fastrand::Rng;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::callers::attempt;
use crate::fleet::ms;

/// Redis adds to the first itself. The second has a tag, and so is swapped.
async fn tables(store: &Store) -> [SharedTable<u8, i64>; 2] {
    let tagged = Table::builder().name("tagged counts").tags_by(|_, _| ["count"]);
    let plain = Table::builder().name("counts").build_shared(store).await;
    [plain.unwrap(), tagged.build_shared(store).await.unwrap()]
}

/// Which counter, and the total that the call got.
type Increment = (usize, Option<i64>);

pub struct Counters {
    store: Store,
    stopping: CancellationToken,
    tasks: JoinSet<Vec<Increment>>,
}

impl Counters {
    pub async fn start(stores: &[Store], random: &mut Rng) -> Self {
        let (stopping, mut tasks) = (CancellationToken::new(), JoinSet::new());
        for store in stores {
            for (which, table) in
                tables(store).await.into_iter().enumerate().flat_map(|it| [it.clone(), it])
            {
                let (stopping, mut random, mut calls) =
                    (stopping.clone(), random.fork(), Vec::new());
                tasks.spawn(async move {
                    while !stopping.is_cancelled() {
                        let (_, answer) =
                            attempt(&mut random, table.increment(0, 1, Expiry::NEVER)).await;
                        calls.push((which, answer.and_then(Result::ok).map(|entry| entry.value)));
                        sleep(ms(random.u64(..100))).await;
                    }
                    calls
                });
            }
        }
        Self { store: stores[0].clone(), stopping, tasks }
    }

    /// Gives the breaches.
    pub async fn stop(self) -> Vec<String> {
        self.stopping.cancel();
        let (calls, mut breaches) = (self.tasks.join_all().await.concat(), Vec::new());
        for (which, table) in tables(&self.store).await.iter().enumerate() {
            let tried =
                Vec::from_iter(calls.iter().filter(|call| call.0 == which).map(|call| call.1));
            let (answered, count) = (tried.iter().flatten().count(), table.get(&0).await.unwrap());
            let distinct = HashSet::<&i64>::from_iter(tried.iter().flatten()).len();
            let summary = format!(
                "counter {which} is {count:?}: {} tried, {answered} answered, {distinct} distinct",
                tried.len()
            );
            println!("{summary}");
            let is_between =
                count.is_some_and(|count| (answered..=tried.len()).contains(&(count as usize)));
            breaches.extend((!is_between || distinct < answered).then_some(summary));
        }
        breaches
    }
}
