//! Sets that fail. Each removes an old value that can be loaded again, and leaves a written one.

use ebbcache::{ErrorKind, Store};
use futures::future::join_all;

use super::rig::*;
use super::tables::*;
use crate::MACHINE;

const LOADED: &str = "loaded";
const WRITTEN: &str = "written";

async fn with_old_values(rig: &Rig, shape: Shape, case: &str) -> Subject {
    let subject = Subject::new(shape, case);
    let near = subject.on(&rig.near).await;
    subject.load(&near, LOADED).await;
    near.set(WRITTEN.into(), row(OLD)).await.unwrap();
    subject
}

async fn fail_to_set(subject: &Subject, far: &Store, text: &str, kind: ErrorKind) {
    let table = subject.on(far).await;
    for key in [LOADED, WRITTEN] {
        assert_eq!(table.set(key.into(), row(text)).await.unwrap_err().kind(), kind);
    }
}

/// What is wrong once the node has made its repeats.
async fn judge(rig: &Rig, far: &Store, subjects: &[Subject]) -> Vec<String> {
    let survivors = || async {
        let mut faults = Vec::new();
        for subject in subjects {
            faults.extend(subject.expect(&rig.near, LOADED, None).await);
        }
        faults
    };
    let mut faults = lasting(PATIENT, survivors).await;
    drain(far).await;
    for subject in subjects {
        let wanted = (!subject.shape.has_loader).then_some(OLD);
        faults.extend(subject.expect(&rig.near, WRITTEN, wanted).await);
    }
    faults
}

#[tokio::test(flavor = "multi_thread")]
async fn a_set_of_a_value_that_cannot_be_stored_removes_the_old_row() {
    let _machine = MACHINE.read().await;
    on_both(|rig| async move {
        let (far, huge, mut subjects) = (rig.far(PATIENT).await, "v".repeat(33 << 20), Vec::new());
        for shape in Shape::ALL {
            for (text, kind) in [(&*huge, ErrorKind::TooLarge), (UNENCODABLE, ErrorKind::Codec)] {
                let subject = with_old_values(&rig, shape, &format!("{kind:?}")).await;
                fail_to_set(&subject, &far, text, kind).await;
                subjects.push(subject);
            }
            let subject = with_old_values(&rig, shape, "set_many").await;
            let entries = [LOADED, WRITTEN].map(|key| (key.to_string(), row(UNENCODABLE)));
            let outcome = subject.on(&far).await.set_many(entries).await;
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Codec);
            subjects.push(subject);
        }
        judge(&rig, &far, &subjects).await
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_set_in_an_outage_removes_the_old_row() {
    let _machine = MACHINE.read().await;
    on_both(|rig| async move {
        let (far, mut subjects) = (rig.far(SHORT).await, Vec::new());
        rig.cut_off(&far).await;
        for shape in Shape::ALL {
            let subject = with_old_values(&rig, shape, "outage").await;
            fail_to_set(&subject, &far, NEW, ErrorKind::Store).await;
            subjects.push(subject);
        }
        rig.reconnect();
        judge(&rig, &far, &subjects).await
    })
    .await;
}

/// Overwrites old values with more than the link carries in five timeouts. Gives the keys whose
/// sets got `Overloaded`.
async fn flood(rig: &Rig, far: &Store, subject: &Subject, is_written: bool) -> Vec<String> {
    let (near, table) = (subject.on(&rig.near).await, subject.on(far).await);
    let keys = Vec::from_iter((0..300).map(|key: u32| key.to_string()));
    near.clear().await.unwrap();
    if is_written {
        let entries = Vec::from_iter(keys.iter().map(|key| (key.clone(), row(OLD))));
        near.set_many(entries).await.unwrap();
    } else {
        join_all(Vec::from_iter(keys.iter().map(|key| subject.load(&near, key)))).await;
    }
    let value = Row("v".repeat(40_000));
    let sets = Vec::from_iter(keys.iter().map(|key| table.set(key.clone(), value.clone())));
    let outcomes = join_all(sets).await.into_iter().map(|it| it.map_err(|error| error.kind()));
    let refused = keys.into_iter().zip(outcomes).filter(|it| it.1 == Err(ErrorKind::Overloaded));
    refused.map(|(key, _)| key).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn an_overloaded_set_removes_the_old_row() {
    let _machine = MACHINE.write().await;
    on_both(|rig| async move {
        let far = rig.far(SHORT).await;
        let [loader, inits, logins] = &[
            Subject::new(Shape::LOADER, LOADED),
            Subject::new(Shape::INITS, LOADED),
            Subject::new(Shape::INITS, WRITTEN),
        ];
        rig.site.proxy.set_bandwidth(Some(32));
        let mut floods = 0;
        // A busy machine may turn a flood into an outage, whose calls fail in another way.
        let refused = loop {
            let floods_at_once = [(loader, false), (inits, false), (logins, true)]
                .map(|(subject, is_written)| flood(&rig, &far, subject, is_written));
            let refused = join_all(floods_at_once).await;
            if !refused.iter().any(Vec::is_empty) {
                break refused;
            }
            floods += 1;
            assert!(floods < 5, "some table's sets never got `Overloaded`");
            healthy(&far).await;
        };
        rig.site.proxy.set_bandwidth(None);

        let survivors = || async {
            let mut faults = Vec::new();
            for (subject, keys) in [(loader, &refused[0]), (inits, &refused[1])] {
                let left =
                    subject.view(&rig.near).await.get_many(keys.clone()).await.unwrap().len();
                let fault = || format!("{}: {left} of {} old rows stay", subject.name, keys.len());
                faults.extend((left > 0).then(fault));
            }
            faults
        };
        let mut faults = lasting(PATIENT, survivors).await;
        drain(&far).await;
        for key in &refused[2] {
            faults.extend(logins.expect(&rig.near, key, Some(OLD)).await);
        }
        faults
    })
    .await;
}
