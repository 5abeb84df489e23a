//! Reads that fall through to a source.

use std::borrow::Borrow;
use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use super::job::{Purpose, Source};
use super::loader::UserLoader;
use super::lookup::{Lookup, Need};
use crate::clock::Tick;
use crate::table::{Core, Slot, cooperate};
use crate::{BoxError, Entry, Error, Key, Table, Value};

impl<K: Key, V: Value> Table<K, V> {
    /// The key's live value, or else the one that `load` gives, which is then stored. Callers
    /// that miss together share one load, and the builder's loading settings apply.
    ///
    /// The load runs in its own task. Cancelling this call does not stop it, unless it is still
    /// queued and has no other caller.
    ///
    /// ```
    /// # tokio_test::block_on(async {
    /// let table = ebbcache::Table::<String, u32>::new();
    /// assert_eq!(table.get_or_load("tide", || async { Ok(4) }).await?, 4);
    /// assert_eq!(table.get_or_load("tide", || async { Ok(5) }).await?, 4);
    /// # Ok::<(), ebbcache::Error>(()) }).unwrap();
    /// ```
    pub async fn get_or_load<Q, F>(&self, key: &Q, load: impl FnOnce() -> F) -> Result<V, Error>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + Sync + ToOwned<Owned: Into<K>> + ?Sized,
        F: Future<Output = Result<V, BoxError>> + Send + 'static,
    {
        cooperate().await;
        let core = &*self.core;
        let mut load = Some(|| {
            let load = load();
            async { load.await.map(Some) }
        });
        let mut source = || UserLoader::once(load.take());
        if let Some(value) = core.hit(key, |slot, _| slot.value.clone(), Some(&mut source)) {
            return Ok(value);
        }
        let mut need = Need::VALUE[0];
        loop {
            // A `None` can only come from another caller's load.
            let miss = core.miss(key.to_owned().into(), need, &mut source);
            if let Some(entry) = Box::pin(miss).await? {
                return Ok(entry.value);
            }
            need = Need::VALUE[1];
        }
    }
}

/// `source` is asked only when a load is to start.
impl<K: Key, V: Value> Core<K, V> {
    /// An access that starts a background load if the entry is old and there is a source.
    #[inline]
    pub(crate) fn hit<Q, R, S: Source<K, V>>(
        &self,
        key: &Q,
        read: impl FnOnce(&Slot<V>, Tick) -> R,
        source: Option<impl FnOnce() -> S>,
    ) -> Option<R>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let (found, is_old) =
            self.access(key, |slot, now| (read(slot, now), self.wants_refresh(slot, now)))?;
        if is_old && let Some(source) = source {
            self.refresh_ahead(key.to_owned().into(), source);
        }
        Some(found)
    }

    #[cold]
    pub(crate) fn refresh_ahead<S: Source<K, V>>(&self, key: K, source: impl FnOnce() -> S) {
        if let Some(ticket) = self.claim_refresh(key) {
            source().start(self, vec![ticket], Purpose::Background);
        }
    }

    /// Finds the key's answer or its load, and starts one if there is neither.
    pub(crate) fn begin<S: Source<K, V>>(
        &self,
        key: K,
        need: Need,
        source: impl FnOnce() -> S,
    ) -> Lookup<V> {
        let (lookup, ticket) = self.lookup(key, need);
        if let Some(ticket) = ticket {
            source().start(self, vec![ticket], Purpose::Miss);
        }
        lookup
    }

    /// Callers box this, so that a hit's future stays small.
    pub(crate) async fn miss<S: Source<K, V>>(
        &self,
        key: K,
        need: Need,
        source: impl FnOnce() -> S,
    ) -> Result<Option<Entry<V>>, Error> {
        let lookup = self.begin(key, need, source);
        self.answer(&lookup, need).await
    }

    pub(crate) async fn read_many(
        &self,
        keys: Vec<K>,
        has_loader: bool,
        source: &impl Source<K, V>,
    ) -> Result<HashMap<K, V>, Error> {
        let (need, mut found) = (Need::of(has_loader), HashMap::with_capacity(keys.len()));
        let (mut lookups, mut tickets, mut refreshes) = (Vec::new(), Vec::new(), Vec::new());
        let mut seen =
            HashSet::with_capacity_and_hasher(keys.len(), foldhash::fast::RandomState::default());
        for key in keys.iter().filter(|key| seen.insert(*key)) {
            match self.access(key, |slot, now| (slot.value.clone(), self.wants_refresh(slot, now)))
            {
                Some((value, is_old)) => {
                    refreshes.extend(
                        (is_old && has_loader).then(|| self.claim_refresh(key.clone())).flatten(),
                    );
                    found.insert(key.clone(), value);
                }
                None => {
                    let (lookup, ticket) = self.lookup(key.clone(), need);
                    lookups.push((key, lookup));
                    tickets.extend(ticket);
                }
            }
        }
        for (tickets, purpose) in [(tickets, Purpose::Miss), (refreshes, Purpose::Background)] {
            if !tickets.is_empty() {
                source.start(self, tickets, purpose);
            }
        }
        // Every load is awaited, so that the rest are cached by the time that one key fails.
        let mut failure = None;
        for (key, lookup) in lookups {
            match self.answer(&lookup, need).await {
                Ok(entry) => found.extend(entry.map(|entry| (key.clone(), entry.value))),
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        failure.map_or(Ok(found), Err)
    }
}
