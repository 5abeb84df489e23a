//! `#[memoize]` on a shared table.

use std::sync::atomic::Ordering::SeqCst;

use ebbcache::{BoxError, Loader, memoize};
use futures::future::join_all;

use crate::fleet::*;

struct Service {
    versions: Node,
    source: Source,
}

impl Service {
    #[memoize(table = self.versions)]
    async fn version(&self, key: u32) -> Result<u64, BoxError> {
        Ok(self.source.load(&key).await?.unwrap())
    }
}

pub async fn a_function_runs_once_for_the_fleet(fleet: &Fleet) {
    let ((a, b), source) = (fleet.pair().await, Source::new(true));
    let services = [a, b].map(|versions| Service { versions, source: source.clone() });
    let call_all =
        |key| join_all((0..100).map(|n| services[n % 2].version(key)).collect::<Vec<_>>());
    assert!(call_all(1).await.into_iter().all(|version| version.unwrap() == 1));
    assert_eq!((source.calls(), fleet.stored(1).await), (1, Some(1)));

    source.version.store(u64::MAX, SeqCst);
    assert!(call_all(2).await.iter().all(Result::is_err));
    assert_eq!((source.calls(), fleet.stored(2).await), (101, None));

    source.version.store(2, SeqCst);
    services[0].versions.delete(&1).await.unwrap();
    eventually(async || services[1].version(1).await.unwrap() == 2).await;
}
