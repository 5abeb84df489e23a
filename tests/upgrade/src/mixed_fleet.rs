//! A node of 0.1.0 and a node of this version share a table.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::servers::site::{Kind, Site};

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

macro_rules! node {
    ($version:ident, $site:expr) => {{
        let store = $version::Store::connect(&$site.url).await.unwrap();
        $version::Table::<u32, _>::builder().name("rows").build_shared(&store).await.unwrap()
    }};
}

/// Runs the steps on each store, with each version as `$a`, which connects first.
macro_rules! both_ways {
    (|$a:ident, $b:ident| $steps:block) => {
        for kind in Kind::BOTH {
            let site = Site::new(kind, ms(1));
            let ($a, $b) = (node!(first, site), node!(ebbcache, site));
            $steps
            let site = Site::new(kind, ms(1));
            let ($a, $b) = (node!(ebbcache, site), node!(first, site));
            $steps
        }
    };
}

/// Far sooner than a copy would end by itself.
async fn promptly(mut holds: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !holds().await {
            sleep(ms(5)).await;
        }
    };
    timeout(ms(2_000), wait).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn each_reads_the_others_values_and_hears_its_invalidations() {
    both_ways!(|a, b| {
        for version in 1..=3 {
            a.set_with(1, version, ms(600_000)).await.unwrap();
            promptly(async || b.get(&1).await.unwrap() == Some(version) && b.local().contains(&1))
                .await;
        }
        assert!(a.expire(&1, ms(300)).await.unwrap());
        promptly(async || b.get(&1).await.unwrap().is_none()).await;
        b.set(2, 1).await.unwrap();
        b.set(3, 1).await.unwrap();
        assert!(!a.set_if_absent(2, 2, ms(600_000)).await.unwrap() && a.delete(&2).await.unwrap());
        promptly(async || b.get(&2).await.unwrap().is_none()).await;
        assert!(b.local().contains(&3));
        a.clear().await.unwrap();
        promptly(async || b.get(&3).await.unwrap().is_none()).await;
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn each_respects_the_others_leases_and_its_writes_beat_the_others_loads() {
    both_ways!(|a, b| {
        let slow = a.get_or_load(&1, || async {
            // Past a lease's life, so that it must be renewed.
            sleep(ms(4_000)).await;
            Ok(1)
        });
        let later = async {
            sleep(ms(500)).await;
            b.get_or_load(&1, || async { Ok(2) }).await
        };
        let (slow, later) = tokio::join!(slow, later);
        assert_eq!((slow.unwrap(), later.unwrap()), (1, 1));

        let ((begin, has_begun), (open, gate)) = (oneshot::channel(), oneshot::channel());
        let beaten = a.get_or_load(&2, || async {
            begin.send(()).unwrap();
            Ok(gate.await?)
        });
        let write = async {
            sleep(ms(500)).await;
            has_begun.await.unwrap();
            b.set(2, 7).await.unwrap();
            open.send(1).unwrap();
        };
        tokio::join!(beaten, write).0.unwrap();
        promptly(async || a.get(&2).await.unwrap() == Some(7)).await;
    });
}

/// This version packs a `Vec<u8>` more tightly, except where the other could not read that.
#[tokio::test(flavor = "multi_thread")]
async fn each_reads_the_others_lists_of_bytes() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Buffered {
        Bytes(Vec<u8>),
    }
    let plain = (vec![0_u8, 255], VecDeque::from([200_u8]), [1_u8, 2], BTreeSet::from([9_u8]));
    for buffered in [None, Some(Buffered::Bytes(vec![0, 255]))] {
        let value = (plain.clone(), buffered);
        both_ways!(|a, b| {
            a.set(1, value.clone()).await.unwrap();
            assert_eq!(b.get(&1).await.unwrap(), Some(value.clone()));
        });
    }
}

/// A gap in the log would cost the old node all of its copies.
#[tokio::test(flavor = "multi_thread")]
async fn an_old_node_follows_merged_writes_and_loses_no_other_copy() {
    for kind in Kind::BOTH {
        let site = Site::new(kind, ms(1));
        let (old, new) = (node!(first, site), node!(ebbcache, site));
        old.set(u32::MAX, 1).await.unwrap();
        for version in 1..=3 {
            let set = |key| {
                let new = new.clone();
                async move { new.set(key, version).await.unwrap() }
            };
            let old_writes = async {
                for key in 10_000..10_050 {
                    old.set(key, version).await.unwrap();
                }
            };
            tokio::join!(JoinSet::from_iter((0..2_000).map(set)).join_all(), old_writes);
            promptly(async || {
                let found = old.get_many(0..2_000).await.unwrap();
                found.len() == 2_000 && found.values().all(|found| *found == version)
            })
            .await;
        }
        assert_eq!(new.delete_many(0..2_000).await.unwrap(), 2_000);
        promptly(async || old.get_many(0..2_000).await.unwrap().is_empty()).await;
        assert!(old.local().contains(&u32::MAX), "{kind:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn tags_reports_and_counters_leave_an_old_node_working() {
    for kind in Kind::BOTH {
        let site = Site::new(kind, ms(1));
        let store = ebbcache::Store::connect(&site.url).await.unwrap();
        let builder = ebbcache::Table::<u32, i64>::builder().name("logins");
        let builder = builder.tags_by(|_, _| ["all"]).report_expirations(ms(60_000));
        let logins = builder.build_shared(&store).await.unwrap();
        logins.set_with(1, 1, ms(1)).await.unwrap();

        // It connects beside the new tables, and sweeps.
        let (old, new) = (node!(first, site), node!(ebbcache, site));
        old.set(1, 5_i64).await.unwrap();
        old.set(2, 5).await.unwrap();
        store.invalidate_tag("other").await.unwrap();
        assert_eq!(new.increment(1, 2, ms(600_000)).await.unwrap().value, 7);
        promptly(async || old.get(&1).await.unwrap() == Some(7)).await;
        assert!(old.local().contains(&2), "{kind:?}");
        assert_eq!(logins.expirations().unwrap().recv().await, Some((1, 1)));
    }
}
