//! The embedded store's values and leases, which it keeps in local tables.

use std::collections::HashSet;
use std::sync::Arc;

use tokio::time::Instant;

use super::reports::Reports;
use crate::engine::Engine;
use crate::shared::codec::digests_in;
use crate::shared::store::request::{
    Access, Action, EncodedKey, LEASE, NewValue, Read, Space, StoredExpiry, Swap, Token,
};
use crate::shared::store::response::{Response, Stored};
use crate::tags::Bookmark;
use crate::{Entry, Expiry, Table};

type FullKey = (Arc<str>, EncodedKey);

#[derive(Clone)]
pub(super) struct Record {
    pub(super) bytes: Arc<[u8]>,
    pub(super) stamp: Token,
    written: Instant,
}

#[derive(Clone)]
struct Lease {
    token: Token,
    watch: Option<Arc<Bookmark>>,
}

pub(super) struct Entries {
    records: Table<FullKey, Record>,
    leases: Table<FullKey, Lease>,
    /// The tables that have used tags.
    tagged_paths: HashSet<Arc<str>>,
    pub(super) reports: Reports,
}

/// The tag that `records` knows a digest by.
fn inner_tag(path: &str, digest: &[u8]) -> String {
    format!("{path}/{}", digest.escape_ascii())
}

fn local_expiry(expiry: StoredExpiry) -> Expiry {
    let fixed = expiry.ttl.map_or(Expiry::NEVER, Expiry::ttl);
    expiry.idle.map_or(fixed, |idle| fixed.and_idle(idle))
}

impl Default for Entries {
    fn default() -> Self {
        let tags = |(path, _): &FullKey, record: &Record| {
            Vec::from_iter(digests_in(&record.bytes).iter().map(|digest| inner_tag(path, digest)))
        };
        let (leases, tagged_paths, reports) = Default::default();
        Self { records: Table::builder().tags_by(tags).build(), leases, tagged_paths, reports }
    }
}

impl Entries {
    pub(super) fn answer(&mut self, space: &Space, key: EncodedKey, action: Action) -> Response {
        let key = (space.path.clone(), key);
        if space.is_tagged {
            self.tagged_paths.insert(space.path.clone());
        }
        let done = match action {
            Action::Read(read) => return self.find(space, key, read),
            Action::Fill(value) => return Response::Done(self.fill(space, key, value)),
            Action::Hold { lease, span } => {
                let held = self.end_lease(&key, lease);
                return Response::Done(
                    held.map(|held| self.leases.engine.set(key, held, span.into())).is_some(),
                );
            }
            Action::Add(_) if self.records.contains(&key) => return Response::Done(false),
            Action::Set(value) | Action::Add(value) => self.put(space, &key, value),
            Action::Swap(swap) => match self.swap(space, &key, swap) {
                true => true,
                false => return Response::Done(false),
            },
            Action::Increment(_) => return Response::Done(false),
            Action::Expire(expiry) => {
                let held = self.records.peek(&key).map(|entry| entry.value);
                let held = held.filter(|_| self.records.engine.expire(&key, local_expiry(expiry)));
                held.map(|record| self.reports.file(space, &key.1, record, expiry)).is_some()
            }
            Action::Delete(_) => {
                let old = self.records.engine.delete_if(&key, |_| true);
                old.map(|old| self.reports.remove(&key.0, &key.1, old.stamp)).is_some()
            }
            Action::Clear { .. } => self.clear(space),
            Action::Purge { .. } => self.purge(space, &key.1),
            Action::List { .. } => {
                let all = self.records.iter().map(|(key, _)| key);
                let keys = all.filter_map(|(path, key)| (path == space.path).then_some(key));
                return Response::Keys { keys: keys.collect(), next: None };
            }
            Action::Claim { most } => {
                let look = |key: &EncodedKey| self.records.peek(&(space.path.clone(), key.clone()));
                return self.reports.claim(space, most, look);
            }
            Action::Settle { stamp, hold } => {
                self.reports.settle(space, &key.1, stamp, hold);
                return Response::Done(true);
            }
            Action::Announce => true,
        };
        self.leases.engine.delete_if(&key, |_| true);
        Response::Done(done)
    }

    fn find(&mut self, space: &Space, key: FullKey, Read { access, over, .. }: Read) -> Response {
        let is_access = access.restarts_idle_time();
        match access {
            Access::Turn(token) if self.is_anothers_turn(&key, token) => return Response::Busy,
            Access::Turn(token) => {
                self.leases.engine.set(key.clone(), Lease { token, watch: None }, LEASE.into());
            }
            _ if is_access => _ = self.records.engine.access(&key, |_, _| ()),
            _ => {}
        }
        if let Some(entry) = self.records.peek(&key) {
            let stored = describe(&entry);
            if is_access && stored.idle.is_some() {
                let limits = StoredExpiry { ttl: stored.left, idle: None };
                self.reports.file(space, &key.1, entry.value, limits);
            }
            if Some(stored.stamp) != over {
                return Response::Value(stored);
            }
        }
        let Access::Lease(token) = access else { return Response::Missing };
        let watch = space.is_tagged.then(|| self.records.engine.bookmark_tags()).flatten();
        let lease = Lease { token, watch: watch.map(Arc::new) };
        let is_granted = self.leases.engine.set_if_absent(key, lease, LEASE.into());
        if is_granted { Response::Granted(0) } else { Response::Busy }
    }

    fn is_anothers_turn(&self, key: &FullKey, own: Token) -> bool {
        let lease = self.leases.peek(key).map(|lease| lease.value.token);
        lease.is_some_and(|token| token != own && token % 2 == 0)
    }

    /// Gives it if it still stood.
    fn end_lease(&self, key: &FullKey, token: Token) -> Option<Lease> {
        self.leases.engine.delete_if(key, |held| held.token == token)
    }

    fn fill(&mut self, space: &Space, key: FullKey, value: NewValue) -> bool {
        let Some(Lease { watch, .. }) = self.end_lease(&key, value.stamp) else { return false };
        let tags = digests_in(&value.bytes).iter().map(|digest| inner_tag(&key.0, digest));
        !watch.is_some_and(|watch| watch.has_seen(&Vec::from_iter(tags)))
            && self.put(space, &key, value)
    }

    /// It always has room, and says so.
    fn put(&mut self, space: &Space, key: &FullKey, value: NewValue) -> bool {
        let NewValue { bytes, expiry, stamp, .. } = value;
        let record = Record { bytes: bytes.into(), stamp, written: Instant::now() };
        let old = self.records.engine.set(key.clone(), record.clone(), local_expiry(expiry));
        old.inspect(|old| self.reports.remove(&key.0, &key.1, old.stamp));
        if !expiry.is_over() {
            self.reports.file(space, &key.1, record, expiry);
        }
        true
    }

    fn swap(&mut self, space: &Space, key: &FullKey, swap: Swap) -> bool {
        let (Swap { value, over, keeps_limits }, old) = (swap, self.records.peek(key));
        if old.as_ref().map(|old| old.value.stamp) != over
            || self.is_anothers_turn(key, value.stamp)
        {
            return false;
        }
        let Some(old) = old.filter(|_| keeps_limits) else { return self.put(space, key, value) };
        let record = Record { bytes: value.bytes.into(), stamp: value.stamp, ..old.value };
        if self.records.engine.update(key, |_| record.clone()).is_none() {
            return false;
        }
        let ttl = old.deadline.map(|deadline| deadline - Instant::now());
        self.reports.remove(&key.0, &key.1, old.value.stamp);
        self.reports.file(space, &key.1, record, StoredExpiry { ttl, idle: old.idle });
        true
    }

    fn clear(&mut self, space: &Space) -> bool {
        self.leases.engine.retain(|(path, _), _| *path != space.path).for_each(drop);
        let is_kept = |(path, key): &FullKey, record: &Record| {
            (*path == space.path).then(|| self.reports.remove(path, key, record.stamp)).is_none()
        };
        self.records.engine.retain(is_kept).for_each(drop);
        true
    }

    fn purge(&mut self, space: &Space, digest: &[u8]) -> bool {
        for path in self.tagged_paths.iter().filter(|path| space.covers(path.as_bytes())) {
            let unreport = |(_, key): &FullKey, record: &Record| {
                self.reports.remove(path, key, record.stamp);
            };
            Engine::invalidate_tag(&*self.records.engine, inner_tag(path, digest), unreport)
                .for_each(drop);
        }
        true
    }
}

fn describe(entry: &Entry<Record>) -> Stored {
    let (Record { bytes, stamp, written }, now) = (&entry.value, Instant::now());
    let [left, fixed] = [entry.expires_at, entry.deadline].map(|end| end.map(|end| end - now));
    Stored {
        bytes: bytes.to_vec(),
        stamp: *stamp,
        age: now - *written,
        left,
        fixed,
        idle: entry.idle,
    }
}
