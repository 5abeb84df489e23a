//! The loads that led to the running code, for finding cycles and nested loads.

use std::any::Any;
use std::collections::HashSet;
use std::sync::{Arc, OnceLock, Weak};

use crate::Key;

tokio::task_local! {
    static CURRENT: Chain;
}

type TableId = usize;

#[derive(Clone, Default)]
pub(super) struct Chain(Option<Arc<Step>>);

struct Step {
    table: TableId,
    /// Its `Keys<K>`, which are gone once it has ended. The loads that it started may outlive it.
    keys: Weak<dyn Any + Send + Sync>,
    parent: Chain,
}

/// What one load is loading.
pub(super) struct Keys<K> {
    pub(super) list: Vec<K>,
    /// Made when a nested load first asks.
    set: OnceLock<HashSet<K>>,
}

impl<K> Keys<K> {
    pub(super) fn new(list: Vec<K>) -> Arc<Self> {
        Arc::new(Self { list, set: OnceLock::new() })
    }
}

impl Chain {
    pub(super) fn current() -> Self {
        CURRENT.try_with(Self::clone).unwrap_or_default()
    }

    fn running_in(&self, table: TableId) -> impl Iterator<Item = Arc<dyn Any + Send + Sync>> {
        let steps = std::iter::successors(self.0.as_deref(), |step| step.parent.0.as_deref());
        steps.filter(move |step| step.table == table).filter_map(|step| step.keys.upgrade())
    }

    pub(super) fn includes(&self, table: TableId) -> bool {
        self.running_in(table).next().is_some()
    }

    pub(super) fn is_loading<K: Key>(&self, table: TableId, key: &K) -> bool {
        let mut loads = self.running_in(table).filter_map(|keys| keys.downcast::<Keys<K>>().ok());
        loads.any(|keys| match &keys.list[..] {
            [only] => only == key,
            many => keys.set.get_or_init(|| many.iter().cloned().collect()).contains(key),
        })
    }

    /// Runs `load` as the next step of this chain.
    pub(super) fn extend<K: Key, F: Future>(
        &self,
        table: TableId,
        keys: &Arc<Keys<K>>,
        load: F,
    ) -> impl Future<Output = F::Output> + use<K, F> {
        let step = Step { table, keys: Arc::downgrade(keys) as _, parent: self.clone() };
        CURRENT.scope(Self(Some(Arc::new(step))), load)
    }
}

impl Drop for Chain {
    /// A loop, since recursion down a long chain would overflow the stack.
    fn drop(&mut self) {
        while let Some(mut step) = self.0.take().and_then(Arc::into_inner) {
            self.0 = step.parent.0.take();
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
        let load = async {
            assert!(Chain::current().is_loading(TABLE, &key));
            Chain::current()
        };
        parent.extend(TABLE, &Keys::new(vec![key]), load).now_or_never().unwrap()
    }

    #[test]
    fn a_load_that_has_ended_is_no_part_of_a_cycle() {
        let chain = finished_load(&Chain::default(), 7);
        assert!(!chain.is_loading(TABLE, &7u64));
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
