//! Once the writes have stopped and their repeats are through, every key is absent or right.

use std::collections::HashMap;
use std::time::Instant;

use ebbcache::Store;
use futures::future::join_all;
use tokio::time::sleep;

use super::LOAD_TIMEOUT;
use super::callers::Callers;
use super::history::History;
use super::source::Source;
use super::tables::SHAPES;
use crate::fleet::{Node, ms};

const KEYS_PER_READ: usize = 500;

/// `fresh` is a node that took no part in the run.
pub async fn breaches(callers: &Callers, fresh: &Store, history: &History) -> Vec<String> {
    let source = &*callers.source;
    let of_table = async |which: usize| {
        let (shape, mut breaches) = (&SHAPES[which], Vec::new());
        let keys = Vec::from_iter(source.busy_keys(which).chain(source.quiet_keys(which)));
        // It goes first, and loads nothing, so it sees the store as the run left it.
        let in_store = wrong(&shape.without_loader(fresh).await, &keys, source).await;
        // In turn, so that they do not wait for each other's leases.
        let mut on_nodes = Vec::new();
        for tables in &callers.tables {
            on_nodes.push(wrong(&tables[which], &keys, source).await);
        }
        for key in keys {
            let stored = in_store.get(&key);
            let on_nodes = Vec::from_iter(on_nodes.iter().map(|wrong| wrong.get(&key)));
            if stored.is_some() || on_nodes.iter().any(Option::is_some) {
                breaches.push(format!(
                    "at rest, key {key} of {} is not {}: a fresh node has {stored:?}, and the \
                     others {on_nodes:?}, after {:?}",
                    shape.name,
                    source.version(key),
                    history.last_writes(key),
                ));
            }
        }
        breaches
    };
    join_all((0..SHAPES.len()).map(of_table)).await.concat()
}

/// The values that the node gives, and that are not the source's.
async fn wrong(table: &Node, keys: &[u32], source: &Source) -> HashMap<u32, u64> {
    let mut wrong = HashMap::new();
    for keys in keys.chunks(KEYS_PER_READ) {
        let start = Instant::now();
        // These reads may overload a busy machine.
        let found = loop {
            match table.get_many(keys.iter().copied()).await {
                Ok(found) => break found,
                Err(error) => assert!(start.elapsed() < 2 * LOAD_TIMEOUT, "at rest: {error}"),
            }
            sleep(ms(100)).await;
        };
        wrong.extend(found.into_iter().filter(|(key, version)| *version != source.version(*key)));
    }
    wrong
}
