//! The embedded store's values and leases, which it keeps in local tables.
//!
//! No call to this store is ever left in doubt. So it has no set to undo, and its clears and purges
//! need spare nothing.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::record::{Record, describe};
use super::reports::Reports;
use crate::engine::Engine;
use crate::store::codec::Envelope;
use crate::store::contract::{
    Checkout, Clear, Conclude, Cursor, Delete, Digest, EncodedKey, EntryId, Expire, Fill, Hold,
    KeyPage, LEASE, LogPosition, Lookup, NewValue, Purge, Put, Read, ReadMode, ReportPage, Space,
    StoredExpiry, Swap, Token, names_reaching,
};
use crate::tags::Bookmark;
use crate::{Expiry, Table};

/// A table's path and a key.
type FullKey = (Arc<str>, EncodedKey);

#[derive(Clone)]
struct Lease {
    token: Token,
    /// It is there for a load on a table with tags.
    bookmark: Option<Arc<Bookmark>>,
}

pub(super) struct MemoryEntries {
    records: Table<FullKey, Record>,
    leases: Table<FullKey, Lease>,
    /// The tables that have used tags.
    tagged_paths: HashSet<Arc<str>>,
    /// The logged names of the tags that are under way, with their owners.
    under_way: HashMap<Vec<u8>, Token>,
    concluded: LogPosition,
    pub(super) reports: Reports,
    /// To be delivered once the store is unlocked.
    pub(super) notices: Vec<Vec<u8>>,
}

/// The tag that `records` knows a digest by.
fn inner_tag(path: &str, digest: &Digest) -> String {
    format!("{path}/{}", digest.escape_ascii())
}

fn inner_tags(path: &str, value: &[u8]) -> Vec<String> {
    Envelope::of(value).digests.iter().map(|digest| inner_tag(path, digest)).collect()
}

fn local_expiry(expiry: StoredExpiry) -> Expiry {
    let fixed = expiry.ttl.map_or(Expiry::NEVER, Expiry::ttl);
    expiry.idle.map_or(fixed, |idle| fixed.and_idle(idle))
}

fn full_key(entry: &EntryId) -> FullKey {
    (entry.space.path.clone(), entry.key.clone())
}

impl Default for MemoryEntries {
    fn default() -> Self {
        let tags = |(path, _): &FullKey, record: &Record| inner_tags(path, &record.bytes);
        Self {
            records: Table::builder().tags_by(tags).build(),
            leases: Table::new(),
            tagged_paths: HashSet::new(),
            under_way: HashMap::new(),
            concluded: 0,
            reports: Reports::default(),
            notices: Vec::new(),
        }
    }
}

impl MemoryEntries {
    pub(super) fn read(&mut self, Read { entry, mode, over, .. }: &Read) -> Lookup {
        let key = full_key(entry);
        if let ReadMode::Lock(token) = *mode {
            if self.is_locked_by_another(&key, token) {
                return Lookup::Busy;
            }
            self.leases.engine.set(key.clone(), Lease { token, bookmark: None }, LEASE.into());
        }
        if mode.restarts_idle_time() {
            self.records.engine.access(&key, |_, _| ());
        }
        if let Some(found) = self.records.peek(&key) {
            let stored = describe(&found);
            if mode.restarts_idle_time() && stored.idle.is_some() {
                self.reports.file(entry, found.value, stored.left);
            }
            if Some(stored.stamp) != *over {
                return Lookup::Value(stored);
            }
        }
        let ReadMode::Lease(token) = *mode else { return Lookup::Missing };
        let mut lease = Lease { token, bookmark: None };
        if entry.space.is_tagged {
            self.tagged_paths.insert(key.0.clone());
            lease.bookmark = self.records.engine.bookmark_tags().map(Arc::new);
        }
        let is_granted = self.leases.engine.set_if_absent(key, lease, LEASE.into());
        if is_granted { Lookup::Leased(self.concluded) } else { Lookup::Busy }
    }

    pub(super) fn fill(&mut self, Fill { entry, value, .. }: &Fill) -> bool {
        let Some(lease) = self.take_lease(entry, value.stamp) else { return false };
        let is_outdated = |bookmark: Arc<Bookmark>| {
            bookmark.has_seen(&inner_tags(&entry.space.path, &value.bytes))
        };
        let names = names_reaching(&entry.space, Envelope::of(&value.bytes).digests);
        let is_under_way = names.iter().any(|name| self.under_way.contains_key(name));
        if is_under_way || lease.bookmark.is_some_and(is_outdated) {
            return false;
        }
        self.store(entry, value);
        true
    }

    pub(super) fn hold(&mut self, Hold { entry, lease, span }: &Hold) {
        if let Some(held) = self.take_lease(entry, *lease) {
            self.leases.engine.set(full_key(entry), held, (*span).into());
        }
    }

    pub(super) fn set(&mut self, Put { entry, value, notice }: &Put) {
        self.store(entry, value);
        self.changed(entry, notice);
    }

    pub(super) fn add(&mut self, put: &Put) -> bool {
        let is_absent = !self.records.contains(&full_key(&put.entry));
        if is_absent {
            self.set(put);
        }
        is_absent
    }

    pub(super) fn create(&mut self, put: &Put) -> bool {
        !self.is_locked_by_another(&full_key(&put.entry), put.value.stamp) && self.add(put)
    }

    pub(super) fn swap(&mut self, Swap { put, over, keeps_limits }: &Swap) -> bool {
        let Put { entry, value, notice } = put;
        let key = full_key(entry);
        let Some(old) = self.records.peek(&key) else { return false };
        if old.value.stamp != *over || self.is_locked_by_another(&key, value.stamp) {
            return false;
        }
        if !keeps_limits {
            self.set(put);
            return true;
        }
        let record = Record { bytes: value.bytes[..].into(), stamp: value.stamp, ..old.value };
        // The old value may have expired just now.
        if self.records.engine.update(&key, |_| record.clone()).is_none() {
            return false;
        }
        let ttl = old.deadline.map(|deadline| deadline - Instant::now());
        self.reports.remove(&key.0, &key.1, *over);
        self.reports.file(entry, record, StoredExpiry { ttl, idle: old.idle }.life());
        self.changed(entry, notice);
        true
    }

    pub(super) fn expire(&mut self, Expire { entry, expiry, notice }: &Expire) -> bool {
        self.changed(entry, notice);
        let key = full_key(entry);
        let Some(found) = self.records.peek(&key) else { return false };
        let is_live = self.records.engine.expire(&key, local_expiry(*expiry));
        if is_live {
            self.reports.file(entry, found.value, expiry.life());
        }
        is_live
    }

    pub(super) fn delete(&mut self, Delete { entry, reach, notice, .. }: &Delete) -> bool {
        self.changed(entry, notice);
        let now = Instant::now();
        let is_reached = |record: &Record| {
            reach.removes(Envelope::of(&record.bytes).is_reloadable, now - record.written, now)
        };
        let Some(old) = self.records.engine.delete_if(&full_key(entry), is_reached) else {
            return false;
        };
        self.reports.remove(&entry.space.path, &entry.key, old.stamp);
        true
    }

    /// It takes one step.
    pub(super) fn clear(&mut self, Clear { space, .. }: &Clear) -> Option<Cursor> {
        self.leases.engine.retain(|(path, _), _| *path != space.path).for_each(drop);
        let is_kept = |(path, key): &FullKey, record: &Record| {
            if *path == space.path {
                self.reports.remove(path, key, record.stamp);
            }
            *path != space.path
        };
        self.records.engine.retain(is_kept).for_each(drop);
        None
    }

    /// It takes one step.
    pub(super) fn purge(&mut self, Purge { space, logged, .. }: &Purge) -> Option<Cursor> {
        self.under_way.insert(logged.name(), logged.owner);
        let digest = &logged.digest;
        for path in self.tagged_paths.iter().filter(|path| space.covers(path.as_bytes())) {
            let unreport = |(_, key): &FullKey, record: &Record| {
                self.reports.remove(path, key, record.stamp);
            };
            Engine::invalidate_tag(&*self.records.engine, inner_tag(path, digest), unreport)
                .for_each(drop);
        }
        None
    }

    /// It has no log to lose.
    pub(super) fn conclude(&mut self, Conclude { space, logged, notice }: &Conclude) -> bool {
        let name = logged.name();
        if self.under_way.get(&name) == Some(&logged.owner) {
            self.under_way.remove(&name);
        }
        let is_reached = |path: &&Arc<str>| logged.table.is_empty() || **path == space.path;
        for path in self.tagged_paths.iter().filter(is_reached) {
            // Ending it logs the tag, for the leases that were granted meanwhile.
            drop(self.records.engine.begin_invalidation(&inner_tag(path, &logged.digest)));
        }
        self.concluded += 1;
        self.announce(notice);
        true
    }

    pub(super) fn announce(&mut self, notice: &[u8]) {
        self.notices.push(notice.into());
    }

    pub(super) fn list(&self, space: &Space) -> KeyPage {
        let own = self.records.iter().filter(|((path, _), _)| *path == space.path);
        KeyPage { keys: own.map(|((_, key), _)| key).collect(), next: None }
    }

    pub(super) fn check_out(&mut self, Checkout { space, most }: &Checkout) -> ReportPage {
        let look = |key: &EncodedKey| self.records.peek(&(space.path.clone(), key.clone()));
        self.reports.check_out(space, *most, look)
    }

    /// What follows every change that has not lost.
    fn changed(&mut self, entry: &EntryId, notice: &[u8]) {
        self.leases.engine.delete_if(&full_key(entry), |_| true);
        self.announce(notice);
    }

    fn is_locked_by_another(&self, key: &FullKey, own: Token) -> bool {
        let lease = self.leases.peek(key).map(|lease| lease.value.token);
        lease.is_some_and(|token| token != own && token % 2 == 0)
    }

    /// Gives it if it still stood.
    fn take_lease(&self, entry: &EntryId, token: Token) -> Option<Lease> {
        self.leases.engine.delete_if(&full_key(entry), |held| held.token == token)
    }

    fn store(&mut self, entry: &EntryId, NewValue { bytes, expiry, stamp }: &NewValue) {
        if !Envelope::of(bytes).digests.is_empty() {
            self.tagged_paths.insert(entry.space.path.clone());
        }
        let record = Record { bytes: bytes[..].into(), stamp: *stamp, written: Instant::now() };
        let old = self.records.engine.set(full_key(entry), record.clone(), local_expiry(*expiry));
        if let Some(old) = old {
            self.reports.remove(&entry.space.path, &entry.key, old.stamp);
        }
        if !expiry.is_over() {
            self.reports.file(entry, record, expiry.life());
        }
    }
}
