//! What the simulated server holds. It expires nothing, and its leases never lapse.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::time::Instant;

use crate::store::codec::{Envelope, decode_value, digest, encode_value};
use crate::store::contract::{
    Answers, Batch, Delete, EncodedKey, EntryId, Increment, Lookup, NewValue, Put, Reach, Read,
    ReadMode, Space, Stored, Token,
};

type RowName = (Arc<str>, EncodedKey);

pub(super) struct SimulatedRow {
    bytes: Vec<u8>,
    stamp: Token,
    written: Instant,
    /// It replaced no written value.
    can_undo: bool,
}

impl SimulatedRow {
    fn is_reloadable(&self) -> bool {
        Envelope::of(&self.bytes).is_reloadable
    }

    fn is_reached(&self, reach: Reach) -> bool {
        self.is_reloadable() || Reach::WrittenBefore(self.written) <= reach
    }

    fn stored(&self) -> Stored {
        let age = self.written.elapsed();
        Stored {
            bytes: self.bytes.clone(),
            stamp: self.stamp,
            age,
            left: None,
            fixed: None,
            idle: None,
        }
    }
}

#[derive(Default)]
pub(super) struct SimulatedRows {
    values: HashMap<RowName, SimulatedRow>,
    leases: HashMap<RowName, Token>,
    /// A clear of this table, or a purge of this tag, is never refused and always has another step.
    pub(super) endless: Option<&'static str>,
}

fn name(entry: &EntryId) -> RowName {
    (entry.space.path.clone(), entry.key.clone())
}

impl SimulatedRows {
    pub(super) fn len(&self) -> usize {
        self.values.len()
    }

    pub(super) fn is_endless(&self, batch: &Batch<'_>) -> bool {
        let Some(name) = self.endless else { return false };
        match batch {
            Batch::Clear(all) => all.iter().any(|clear| &*clear.space.table == name),
            Batch::Purge(all) => {
                all.iter().any(|purge| purge.logged.digest == digest("test", name))
            }
            _ => false,
        }
    }

    pub(super) fn answer(&mut self, batch: &Batch<'_>) -> Answers {
        match batch {
            Batch::Read(all) => all.answer(all.map(|read| self.read(read))),
            Batch::Fill(all) => all.answer(all.map(|fill| {
                let has_lease = self.leases.get(&name(&fill.entry)) == Some(&fill.value.stamp);
                has_lease && self.store(&fill.entry, &fill.value)
            })),
            Batch::Set(all) => {
                all.answer(all.map(|set| _ = self.store(&set.0.entry, &set.0.value)))
            }
            Batch::Add(all) => all.answer(all.map(|add| self.swap(&add.0, None))),
            Batch::Create(all) => all.answer(all.map(|create| self.swap(&create.0, None))),
            Batch::Swap(all) => all.answer(all.map(|swap| self.swap(&swap.put, Some(swap.over)))),
            Batch::Increment(all) => all.answer(all.map(|it| Some(self.increment(it)))),
            Batch::Expire(all) => {
                all.answer(all.map(|it| self.values.contains_key(&name(&it.entry))))
            }
            Batch::Delete(all) => all.answer(all.map(|delete| self.delete(delete))),
            Batch::Clear(all) => all.answer(all.map(|clear| {
                self.leases.retain(|(path, _), _| !clear.space.covers(path.as_bytes()));
                self.remove(&clear.space, |row| row.is_reached(clear.reach));
                self.is_endless(batch).then(|| vec![1])
            })),
            Batch::Purge(all) => all.answer(all.map(|purge| {
                let has_tag = |row: &SimulatedRow| {
                    Envelope::of(&row.bytes).digests.contains(&purge.logged.digest)
                };
                self.remove(&purge.space, |row| has_tag(row) && row.is_reached(purge.reach));
                self.is_endless(batch).then(|| vec![1])
            })),
            Batch::Conclude(all) => all.answer_each(true),
            Batch::Hold(all) => all.answer_each(()),
            Batch::Announce(all) => all.answer_each(()),
            Batch::List(_) | Batch::Checkout(_) | Batch::Settle(_) => panic!("it is not simulated"),
        }
    }

    /// The latest load takes the lease.
    fn read(&mut self, Read { entry, mode, over, .. }: &Read) -> Lookup {
        match (self.values.get(&name(entry)), mode) {
            (Some(row), _) if *over != Some(row.stamp) => Lookup::Value(row.stored()),
            (_, ReadMode::Lease(token)) => {
                self.leases.insert(name(entry), *token);
                Lookup::Leased(0)
            }
            _ => Lookup::Missing,
        }
    }

    /// It always has room, and says so.
    fn store(&mut self, entry: &EntryId, NewValue { bytes, stamp, .. }: &NewValue) -> bool {
        let can_undo = self.values.get(&name(entry)).is_none_or(SimulatedRow::is_reloadable);
        let row =
            SimulatedRow { bytes: bytes.clone(), stamp: *stamp, written: Instant::now(), can_undo };
        self.values.insert(name(entry), row);
        self.leases.remove(&name(entry));
        true
    }

    fn swap(&mut self, Put { entry, value, .. }: &Put, over: Option<Token>) -> bool {
        self.values.get(&name(entry)).map(|row| row.stamp) == over && self.store(entry, value)
    }

    fn increment(&mut self, Increment { put, by }: &Increment) -> Stored {
        let old = self.values.get(&name(&put.entry));
        let count = old.map_or(0, |row| decode_value::<i64>(&row.bytes).unwrap());
        let bytes = encode_value(&(count + by), Envelope::default()).unwrap().bytes;
        self.store(&put.entry, &NewValue { bytes, ..put.value });
        self.values[&name(&put.entry)].stored()
    }

    fn delete(&mut self, Delete { entry, reach, undo, .. }: &Delete) -> bool {
        self.leases.remove(&name(entry));
        let goes =
            |row: &SimulatedRow| row.is_reached(*reach) || row.can_undo && Some(row.stamp) == *undo;
        self.values.get(&name(entry)).is_some_and(goes)
            && self.values.remove(&name(entry)).is_some()
    }

    fn remove(&mut self, space: &Space, goes: impl Fn(&SimulatedRow) -> bool) {
        self.values.retain(|(path, _), row| !(space.covers(path.as_bytes()) && goes(row)));
    }
}
