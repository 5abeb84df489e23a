//! The loads that led to the running code, for finding cycles and nested loads.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::Key;
use crate::hash::KeyHash;

tokio::task_local! {
    static CURRENT: Chain;
}

/// A table's address. A running load's `Weak` keeps it from being reused.
pub(super) type TableId = usize;

#[derive(Clone, Default)]
pub(super) struct Chain(Option<Arc<Link>>);

struct Link {
    table: TableId,
    /// A `Vec<K>`.
    keys: Arc<dyn Any + Send + Sync>,
    /// Each key's hash and position, sorted.
    index: Vec<(KeyHash, usize)>,
    /// A load may end before the loads that it started.
    running: AtomicBool,
    parent: Chain,
}

impl Chain {
    pub(super) fn current() -> Self {
        CURRENT.try_with(Self::clone).unwrap_or_default()
    }

    fn running_in(&self, table: TableId) -> impl Iterator<Item = &Link> {
        std::iter::successors(self.0.as_deref(), |link| link.parent.0.as_deref())
            .filter(move |link| link.table == table && link.running.load(SeqCst))
    }

    pub(super) fn includes(&self, table: TableId) -> bool {
        self.running_in(table).next().is_some()
    }

    pub(super) fn is_loading<K: Key>(&self, table: TableId, hash: KeyHash, key: &K) -> bool {
        self.running_in(table).any(|link| {
            let first = link.index.partition_point(|(other, _)| *other < hash);
            let mut alike = link.index[first..].iter().take_while(|(other, _)| *other == hash);
            let keys = link.keys.downcast_ref::<Vec<K>>();
            keys.is_some_and(|keys| alike.any(|(_, position)| keys[*position] == *key))
        })
    }

    /// Runs `load` as the next link of this chain.
    pub(super) async fn extend<K: Key, F: Future>(
        &self,
        table: TableId,
        keys: Arc<Vec<K>>,
        hashes: Vec<KeyHash>,
        load: F,
    ) -> F::Output {
        let mut index: Vec<_> = hashes.into_iter().zip(0..).collect();
        index.sort_unstable();
        let link = Link { table, keys, index, running: true.into(), parent: self.clone() };
        let running = Running(Arc::new(link));
        CURRENT.scope(Self(Some(running.0.clone())), load).await
    }
}

struct Running(Arc<Link>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.running.store(false, SeqCst);
    }
}

impl Drop for Chain {
    /// A loop, since recursion down a long chain would overflow the stack.
    fn drop(&mut self) {
        while let Some(mut link) = self.0.take().and_then(Arc::into_inner) {
            self.0 = link.parent.0.take();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const TABLE: TableId = 1;

    /// Runs a load of `key`, and keeps its chain as a nested load that outlived it would.
    fn finished_load(parent: &Chain, key: u64) -> Chain {
        let hash = KeyHash::fold(key);
        let load = async {
            assert!(Chain::current().is_loading(TABLE, hash, &key));
            Chain::current()
        };
        parent.extend(TABLE, Arc::new(vec![key]), vec![hash], load).now_or_never().unwrap()
    }

    #[test]
    fn a_load_that_has_ended_is_no_part_of_a_cycle() {
        let chain = finished_load(&Chain::default(), 7);
        assert!(!chain.is_loading(TABLE, KeyHash::fold(7), &7u64));
        assert!(!chain.includes(TABLE));
    }

    #[test]
    fn a_chain_far_deeper_than_the_stack_is_freed() {
        let first = finished_load(&Chain::default(), 0);
        let root = Arc::downgrade(first.0.as_ref().unwrap());
        drop((1..100_000).fold(first, |chain, key| finished_load(&chain, key)));
        assert_eq!(root.strong_count(), 0);
    }
}
