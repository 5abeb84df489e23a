//! Three nodes that read, commit and invalidate at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use futures::future::{join_all, try_join_all};

use crate::fleet::*;

pub async fn the_store_never_holds_an_invalidated_version(fleet: &Fleet) {
    let (source, invalidated) = (Source::new(true), Arc::new(AtomicU64::new(0)));
    let nodes = join_all((0..3).map(|node| fleet.loading(node, &source))).await;
    let uncached = fleet.builder().local_ttl(ms(0)).build_shared(&fleet.stores[2]).await.unwrap();
    let tasks = (0..9).map(|seed| {
        let (node, source, invalidated) =
            (nodes[seed % 3].clone(), source.clone(), invalidated.clone());
        let (mut rng, probe) =
            (fastrand::Rng::with_seed(seed as u64), (seed == 0).then(|| Node::clone(&uncached)));
        tokio::spawn(async move {
            for _ in 0..if probe.is_some() { 600 } else { 200 } {
                let floor = invalidated.load(SeqCst);
                if let Some(probe) = &probe {
                    assert!(probe.get(&1).await.unwrap().is_none_or(|version| version >= floor));
                } else if rng.u8(..4) == 0 {
                    let version = source.version.fetch_add(1, SeqCst) + 1;
                    node.delete(&1).await.unwrap();
                    invalidated.fetch_max(version, SeqCst);
                    assert!(
                        node.get(&1).await.unwrap() >= Some(version),
                        "a node reads its own writes"
                    );
                } else {
                    node.get(&1).await.unwrap();
                }
            }
        })
    });
    try_join_all(tasks).await.unwrap();
    for node in &nodes {
        eventually(async || node.get(&1).await.unwrap() == Some(source.version.load(SeqCst))).await;
    }
}
