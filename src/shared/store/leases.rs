//! The leases that this node's loads hold in the store.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::request::{Action, EncodedKey, LEASE, Request, Space, Token, new_token};
use super::{Store, Tier};
use crate::clock::{Clock, SECOND};
use crate::sync::Mutex;
use crate::tags::Mark;

type Keys = BTreeMap<EncodedKey, Mark>;
type Held = (Arc<Space>, Keys);

/// Those of all loads, so that closing the store can free them.
#[derive(Default)]
pub(super) struct HeldLeases(Mutex<HashMap<Token, Held>>);

impl HeldLeases {
    pub(super) fn release_all(&self, tier: &dyn Tier) {
        let all = std::mem::take(&mut *self.0.lock());
        for (lease, (space, keys)) in all {
            drop(tier.call(holds(&space, lease, keys.into_keys(), Duration::ZERO)));
        }
    }
}

/// If these fail, the leases lapse, and at worst a second node loads the keys.
fn holds(
    space: &Arc<Space>,
    lease: Token,
    keys: impl IntoIterator<Item = EncodedKey>,
    span: Duration,
) -> Vec<Request> {
    keys.into_iter().map(|key| Request::quiet(space, key, Action::Hold { lease, span })).collect()
}

/// Those of one load. Dropping it gives them up, so that other nodes need not wait for them.
pub(crate) struct Leases {
    store: Store,
    space: Arc<Space>,
    pub(crate) token: Token,
}

impl Leases {
    pub(crate) fn new(store: &Store, space: &Arc<Space>) -> Self {
        Self { store: store.clone(), space: space.clone(), token: new_token() }
    }

    /// For a turn, whose token is even.
    pub(crate) fn for_turn(store: &Store, space: &Arc<Space>) -> Self {
        Self { store: store.clone(), space: space.clone(), token: new_token() << 1 }
    }

    pub(crate) fn add(&self, key: EncodedKey, mark: Mark) {
        let mut all = self.store.leases.0.lock();
        let (_, keys) = all.entry(self.token).or_insert_with(|| (self.space.clone(), Keys::new()));
        keys.insert(key, mark);
    }

    /// `None` if the load has no lease on the key.
    pub(crate) fn mark(&self, key: &EncodedKey) -> Option<Mark> {
        self.with_keys(|keys| keys.get(key).copied())
    }

    /// Says whether the load had that lease.
    pub(crate) fn forget(&self, key: &EncodedKey) -> bool {
        self.with_keys(|keys| keys.remove(key).is_some())
    }

    fn with_keys<T: Default>(&self, work: impl FnOnce(&mut Keys) -> T) -> T {
        let mut all = self.store.leases.0.lock();
        all.get_mut(&self.token).map(|(_, keys)| work(keys)).unwrap_or_default()
    }

    /// It renews on the clock's whole seconds, so that many loads share a round trip.
    pub(crate) async fn renew_for_ever(&self, clock: Clock) {
        loop {
            let late = (clock.now() + SECOND / 2) % SECOND;
            tokio::time::sleep(Duration::from_micros(SECOND + SECOND / 2 - late)).await;
            self.hold(self.with_keys(|keys| keys.keys().cloned().collect()), LEASE).await;
        }
    }

    pub(crate) async fn release(&self, keys: impl IntoIterator<Item = &EncodedKey>) {
        let keys = keys.into_iter().filter(|key| self.forget(key)).cloned().collect();
        self.hold(keys, Duration::ZERO).await;
    }

    async fn hold(&self, keys: Vec<EncodedKey>, span: Duration) {
        if !keys.is_empty() {
            self.store.tier.call(holds(&self.space, self.token, keys, span)).await;
        }
    }
}

impl Drop for Leases {
    fn drop(&mut self) {
        let held = self.store.leases.0.lock().remove(&self.token);
        if let Some((space, keys)) = held.filter(|(_, keys)| !keys.is_empty()) {
            drop(self.store.tier.call(holds(&space, self.token, keys.into_keys(), Duration::ZERO)));
        }
    }
}
