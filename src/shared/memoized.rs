//! A shared table as the table of a memoized function.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::SharedTable;
use super::handover::{Handover, InitClosure};
use super::node::Node;
use crate::engine::Engine;
use crate::load::{InitSource, Lead, LoadClaim, OwnError, Purpose};
use crate::memo::{AsksStore, MemoTable, MissedTable};
use crate::store::codec::Serde;
use crate::{Key, Table, Value};

impl<K, V> MemoTable for SharedTable<K, V>
where
    K: Key + Serialize + DeserializeOwned,
    V: Value + Serialize + DeserializeOwned,
{
    type Key = K;
    type Value = V;

    #[inline(always)]
    fn in_memory(&self) -> &Table<K, V> {
        &self.copies.table
    }

    fn missed(&self) -> MissedTable<K, V> {
        MissedTable { engine: self.copies.table.engine.clone(), store: Some(self.node.clone()) }
    }
}

impl<K: Key + Serde, V: Value + Serde> AsksStore<K, V> for Node<K, V> {
    fn lead(
        self: Arc<Self>,
        engine: &Engine<K, V>,
        claim: LoadClaim<K, V>,
        purpose: Purpose,
    ) -> Lead<K, V> {
        Handover::<K, V, InitClosure<OwnError>>::for_init(&self).lead(engine, claim, purpose)
    }
}
