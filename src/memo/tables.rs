//! The tables that a memoized function can use.

use std::ops::Deref;
use std::sync::Arc;

use crate::engine::Engine;
use crate::load::{Lead, LoadClaim, Purpose};
use crate::{Key, Table, Value};

/// A table, or anything that dereferences to one.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a table",
    label = "give a `Table`, a `LoadingTable` or a `SharedTable` here"
)]
pub trait MemoTable {
    /// The type of its keys.
    type Key: Key;
    /// The type of its values.
    type Value: Value;

    /// What it keeps in memory.
    fn in_memory(&self) -> &Table<Self::Key, Self::Value>;

    /// What a miss needs of it.
    fn missed(&self) -> MissedTable<Self::Key, Self::Value>;
}

/// A table that a call can use without waiting for a store.
#[diagnostic::on_unimplemented(
    message = "a function that is not async cannot use `{Self}`",
    label = "give a `Table` here, or make the function `async`"
)]
pub trait LocalTable: MemoTable {}

/// It borrows nothing, since the function's body may take what the table was found in.
pub struct MissedTable<K, V> {
    pub(crate) engine: Arc<Engine<K, V>>,
    pub(crate) store: Option<Arc<dyn AsksStore<K, V>>>,
}

/// A shared table, which looks in its store before the body runs.
pub(crate) trait AsksStore<K, V>: Send + Sync {
    fn lead(
        self: Arc<Self>,
        engine: &Engine<K, V>,
        claim: LoadClaim<K, V>,
        purpose: Purpose,
    ) -> Lead<K, V>
    where
        K: Key,
        V: Value;
}

impl<K: Key, V: Value> MemoTable for Table<K, V> {
    type Key = K;
    type Value = V;

    #[inline(always)]
    fn in_memory(&self) -> &Self {
        self
    }

    fn missed(&self) -> MissedTable<K, V> {
        MissedTable { engine: self.engine.clone(), store: None }
    }
}

impl<K: Key, V: Value> LocalTable for Table<K, V> {}

#[diagnostic::do_not_recommend]
impl<T: Deref<Target: MemoTable>> MemoTable for T {
    type Key = <T::Target as MemoTable>::Key;
    type Value = <T::Target as MemoTable>::Value;

    #[inline(always)]
    fn in_memory(&self) -> &Table<Self::Key, Self::Value> {
        (**self).in_memory()
    }

    fn missed(&self) -> MissedTable<Self::Key, Self::Value> {
        (**self).missed()
    }
}

#[diagnostic::do_not_recommend]
impl<T: Deref<Target: LocalTable>> LocalTable for T {}
