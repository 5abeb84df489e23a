//! Invalidations that fail, and what their repeats remove and spare.

use std::sync::Arc;

use ebbcache::{ErrorKind, Expiry, SharedTable, Store, Table};
use tokio::sync::{Semaphore, watch};
use tokio::task::{JoinHandle, block_in_place};
use tokio::time::sleep;

use super::rig::*;
use super::tables::*;
use crate::MACHINE;
use crate::fleet::{eventually, ms};
use crate::servers::pair::psql;
use crate::servers::redis;
use crate::servers::site::Kind;

/// Starts a load that has read the old row when this returns, and ends once the gate is open.
async fn slow_load(
    subject: &Subject,
    store: &Store,
    key: &'static str,
    gate: &watch::Sender<bool>,
) -> JoinHandle<Row> {
    let has_read = Arc::new(Semaphore::new(0));
    let (signal, gate) = (has_read.clone(), gate.subscribe());
    let read = move || {
        let (signal, mut gate) = (signal.clone(), gate.clone());
        async move {
            signal.add_permits(1);
            gate.wait_for(|is_open| *is_open).await.unwrap();
            row(OLD)
        }
    };
    let load = if subject.shape.has_loader {
        let builder = subject.builder().loader_fn(move |_| {
            let read = read();
            async { Ok(Some(read.await)) }
        });
        let table = builder.build_shared(store).await.unwrap();
        tokio::spawn(async move { table.get(key).await.unwrap().unwrap() })
    } else if key == BY_INIT {
        let table = subject.on(store).await;
        tokio::spawn(async move { table.get_or_init(key, read).await })
    } else {
        let (table, load) = (subject.on(store).await, || async move { Ok(read().await) });
        tokio::spawn(async move { table.get_or_load(key, load).await.unwrap() })
    };
    has_read.acquire().await.unwrap().forget();
    load
}

const BY_INIT: &str = "by-init";
const BY_LOAD: &str = "by-load";
const WRITTEN_BEFORE: &str = "written-before";
const WRITTEN_AFTER: &str = "written-after";

#[tokio::test(flavor = "multi_thread")]
async fn a_repeat_removes_a_slow_loads_fill_and_spares_a_later_written_value() {
    let _machine = MACHINE.read().await;
    on_both(|rig| async move {
        let (far, gate) = (rig.far(SHORT).await, watch::Sender::new(false));
        let (mut cases, mut loads) = (Vec::new(), Vec::new());
        for shape in Shape::ALL {
            for call in Invalidation::all_for(shape) {
                let subject = Subject::new(shape, &format!("{call:?}"));
                subject.on(&rig.near).await.set(WRITTEN_BEFORE.into(), row(OLD)).await.unwrap();
                for key in [BY_INIT, BY_LOAD] {
                    loads.push(slow_load(&subject, &rig.near, key, &gate).await);
                }
                cases.push((subject, call));
            }
        }
        rig.cut_off(&far).await;
        for (subject, call) in &cases {
            let keys = [BY_INIT, BY_LOAD, WRITTEN_BEFORE, WRITTEN_AFTER];
            assert_eq!(call.run(subject, &far, &keys).await.unwrap_err().kind(), ErrorKind::Store);
        }

        // A node can place its failure on the server's clock only to within a round trip.
        sleep(2 * SHORT).await;
        gate.send_replace(true);
        for load in loads {
            assert_eq!(load.await.unwrap(), row(OLD));
        }
        for (subject, _) in &cases {
            subject.on(&rig.near).await.set(WRITTEN_AFTER.into(), row(NEW)).await.unwrap();
            for key in [BY_INIT, BY_LOAD] {
                assert_eq!(subject.expect(&rig.near, key, Some(OLD)).await, None);
            }
        }

        rig.reconnect();
        let survivors = || async {
            let mut faults = Vec::new();
            for (subject, _) in &cases {
                for key in [BY_INIT, BY_LOAD, WRITTEN_BEFORE] {
                    faults.extend(subject.expect(&rig.near, key, None).await);
                }
            }
            faults
        };
        let mut faults = lasting(2 * PATIENT, survivors).await;
        drain(&far).await;
        for (subject, _) in &cases {
            if !subject.shape.has_loader {
                faults.extend(subject.expect(&rig.near, WRITTEN_AFTER, Some(NEW)).await);
            }
        }
        faults
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn none_of_over_a_hundred_thousand_failed_deletes_is_forgotten() {
    const DELETES: u32 = 100_100;
    let _machine = MACHINE.write().await;
    on_both(|rig| async move {
        let (subject, far) = (Subject::new(Shape::INITS, "many"), rig.far(4 * SHORT).await);
        let (near, table) = (subject.on(&rig.near).await, subject.on(&far).await);
        // The oldest, the middle and the newest of the deletes each have both kinds of value.
        let (loaded, written) = ([0, DELETES / 2, DELETES - 2], [1, DELETES / 2 + 1, DELETES - 1]);
        for (loaded, written) in loaded.into_iter().zip(written) {
            subject.load(&near, &loaded.to_string()).await;
            near.set(written.to_string(), row(OLD)).await.unwrap();
        }
        near.set(KEY.into(), row(NEW)).await.unwrap();

        rig.cut_off(&far).await;
        let keys = Vec::from_iter((0..DELETES).map(|key| key.to_string()));
        assert_eq!(table.delete_many(keys).await.unwrap_err().kind(), ErrorKind::Store);
        rig.reconnect();

        let survivors = || async {
            let mut faults = Vec::new();
            for key in [loaded, written].concat() {
                faults.extend(subject.expect(&rig.near, &key.to_string(), None).await);
            }
            faults
        };
        let mut faults = lasting(6 * PATIENT, survivors).await;
        drain(&far).await;
        faults.extend(subject.expect(&rig.near, KEY, Some(NEW)).await);
        faults
    })
    .await;
}

/// Makes the server refuse to delete entries, and nothing else, or lets it again.
fn refuse_deletes(rig: &Rig, refuses: bool) {
    const TRIGGER: &str = "
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''no''; END';
        CREATE TRIGGER refuse BEFORE DELETE ON ebbcache_entries
        FOR EACH ROW EXECUTE FUNCTION refuse()";
    let server = &rig.site.server;
    block_in_place(|| match (rig.kind, refuses) {
        (Kind::Redis, true) => redis::run(server, "ACL SETUSER default -del -unlink"),
        (Kind::Redis, false) => redis::run(server, "ACL SETUSER default +del +unlink"),
        (Kind::Postgres, true) => drop(psql(server, TRIGGER)),
        (Kind::Postgres, false) => drop(psql(server, "DROP FUNCTION refuse CASCADE")),
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn an_increment_fails_and_adds_nothing_if_the_repeat_ahead_of_it_fails() {
    let _machine = MACHINE.read().await;
    on_both(|rig| async move {
        let counts = || Table::builder().name("counts").local_ttl(ms(0));
        let view: SharedTable<u32, i64> = counts().build_shared(&rig.near).await.unwrap();
        let table = counts().build_shared(&rig.far(4 * SHORT).await).await.unwrap();
        view.increment(1, 10, Expiry::NEVER).await.unwrap();

        refuse_deletes(&rig, true);
        assert_eq!(table.delete(&1).await.unwrap_err().kind(), ErrorKind::Store);
        // A counter with no delete pending still counts.
        let other = table.clone();
        eventually(async move || other.increment(2, 1, Expiry::NEVER).await.is_ok()).await;
        let total = table.increment(1, 1, Expiry::NEVER).await;
        let total = total.map(|entry| entry.value).map_err(|error| error.kind());
        let stored = view.get(&1).await.unwrap();
        refuse_deletes(&rig, false);
        // SQL adds by a swap. One that replaces the doubted count needs no repeat ahead of it.
        if rig.kind == Kind::Postgres && (total, stored) == (Ok(1), Some(1)) {
            return Vec::new();
        }
        if (total, stored) != (Err(ErrorKind::Store), Some(10)) {
            return vec![format!("the increment gave {total:?}, and left {stored:?}")];
        }

        eventually(async move || view.get(&1).await.unwrap().is_none()).await;
        assert_eq!(table.increment(1, 1, Expiry::NEVER).await.unwrap().value, 1);
        Vec::new()
    })
    .await;
}
