//! A server, a node beside it, and nodes whose network fails.

use std::time::{Duration, Instant};

use ebbcache::Store;
use futures::future::join_all;
use tokio::task::block_in_place;
use tokio::time::sleep;

use crate::fleet::{eventually, ms};
use crate::servers::site::{Kind, Site};

/// For a node whose calls are to time out.
pub const SHORT: Duration = Duration::from_millis(500);
/// For a node whose calls are not.
pub const PATIENT: Duration = Duration::from_secs(10);

pub struct Rig {
    pub kind: Kind,
    pub site: Site,
    /// It does not go through the proxy, so no fault reaches it.
    pub near: Store,
}

/// Runs a case on both servers at once. The case gives what it found wrong, so that one run names
/// every kind of table and call that has a fault.
pub async fn on_both<F>(case: fn(Rig) -> F)
where
    F: Future<Output = Vec<String>> + Send + 'static,
{
    let run = |kind| async move {
        let site = block_in_place(|| Site::new(kind, ms(1)));
        let near = Store::builder(&kind.url(site.server.port)).timeout(PATIENT).connect();
        let faults = case(Rig { kind, site, near: near.await.unwrap() }).await;
        Vec::from_iter(faults.iter().map(|fault| format!("{kind:?}: {fault}")))
    };
    let outcomes = join_all(Kind::BOTH.map(|kind| tokio::spawn(run(kind)))).await;
    let faults = Vec::from_iter(outcomes.into_iter().flat_map(Result::unwrap));
    assert!(faults.is_empty(), "{faults:#?}");
}

/// What is still wrong after `limit`, or nothing as soon as nothing is.
pub async fn lasting<F>(limit: Duration, faults: impl Fn() -> F) -> Vec<String>
where
    F: Future<Output = Vec<String>>,
{
    let start = Instant::now();
    loop {
        let faults = faults().await;
        if faults.is_empty() || start.elapsed() > limit {
            return faults;
        }
        sleep(ms(50)).await;
    }
}

pub async fn healthy(store: &Store) {
    let store = store.clone();
    eventually(async move || store.health().is_ok()).await;
}

/// Once it returns, the node has sent its waiting calls and its repeats, and will send no more.
pub async fn drain(store: &Store) {
    healthy(store).await;
    store.close().await.unwrap();
}

impl Rig {
    /// A node behind the proxy.
    pub async fn far(&self, timeout: Duration) -> Store {
        let store = Store::builder(&self.site.url).timeout(timeout).connect_lazy().unwrap();
        healthy(&store).await;
        store
    }

    /// Begins an outage for the nodes behind the proxy, and waits until this one has noticed.
    pub async fn cut_off(&self, far: &Store) {
        self.site.proxy.point_at(0);
        self.site.proxy.cut();
        let far = far.clone();
        eventually(async move || far.health().is_err()).await;
    }

    pub fn reconnect(&self) {
        self.site.proxy.point_at(self.site.server.port);
    }

    /// What the proxy can tell a write to `table` by, whose deciding request has `text` in it.
    ///
    /// On Redis that request may follow harmless ones. On SQL a transaction is held from its first
    /// statement, since it would otherwise wait with its locks, and nothing could overtake it.
    pub fn mark<'a>(&self, table: &'a str, text: &'a str) -> &'a str {
        if self.kind == Kind::Redis { text } else { table }
    }

    /// Waits until the proxy has caught the request that it was to hold.
    pub async fn caught(&self) {
        let start = Instant::now();
        while !self.site.proxy.is_holding() {
            assert!(start.elapsed() < PATIENT, "{:?}: the request was never sent", self.kind);
            sleep(ms(2)).await;
        }
    }
}
