//! What `close` says of the invalidations that its node still owed.

use ebbcache::ErrorKind;
use futures::future::join_all;

use super::rig::*;
use super::tables::*;
use crate::MACHINE;

const CALLS: [Invalidation; 3] = [Invalidation::Delete, Invalidation::Clear, Invalidation::Tag];

#[tokio::test(flavor = "multi_thread")]
async fn close_fails_if_an_invalidation_was_not_delivered() {
    let _machine = MACHINE.read().await;
    on_both(|rig| async move {
        let mut nodes = Vec::new();
        for shape in [Shape::TAGGED_INITS, Shape::TAGGED_LOADER] {
            for call in CALLS {
                nodes.push((Subject::new(shape, &format!("{call:?}")), call, rig.far(SHORT).await));
            }
        }
        for (subject, call, far) in &nodes {
            rig.cut_off(far).await;
            assert_eq!(call.run(subject, far, &[KEY]).await.unwrap_err().kind(), ErrorKind::Store);
        }
        let outcomes = join_all(Vec::from_iter(nodes.iter().map(|(.., far)| far.close()))).await;
        let mut faults = Vec::new();
        for ((subject, ..), outcome) in nodes.iter().zip(outcomes) {
            let outcome = outcome.map_err(|error| error.kind());
            if outcome != Err(ErrorKind::Store) {
                faults.push(format!("{}: close gave {outcome:?}", subject.name));
            }
        }
        faults
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn close_succeeds_once_it_has_delivered_what_was_owed() {
    let _machine = MACHINE.read().await;
    on_both(|rig| async move {
        let (far, mut subjects) = (rig.far(4 * SHORT).await, Vec::new());
        rig.cut_off(&far).await;
        for call in CALLS {
            let subject = Subject::new(Shape::TAGGED_INITS, &format!("{call:?}"));
            subject.load(&subject.on(&rig.near).await, KEY).await;
            assert_eq!(
                call.run(&subject, &far, &[KEY]).await.unwrap_err().kind(),
                ErrorKind::Store
            );
            subjects.push(subject);
        }
        rig.reconnect();
        let outcome = far.close().await;
        let mut faults = Vec::from_iter(outcome.err().map(|error| format!("close: {error}")));
        for subject in &subjects {
            faults.extend(subject.expect(&rig.near, KEY, None).await);
        }
        faults
    })
    .await;
}
