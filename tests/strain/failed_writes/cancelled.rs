//! Sets whose callers give up, and which reach the store in time all the same.

use ebbcache::{Error, Expiry, Store};
use futures::FutureExt;

use super::rig::*;
use super::tables::*;
use crate::MACHINE;

#[derive(Clone, Copy, Debug)]
enum Write {
    Set,
    SetMany,
    SetIfAbsent,
}

#[derive(Clone, Copy, Debug)]
enum Dropped {
    AfterOnePoll,
    OnceSent,
}

const MOMENTS: [Dropped; 2] = [Dropped::AfterOnePoll, Dropped::OnceSent];
/// What the cancelled call writes.
const GIVEN_UP: &str = "the-row-given-up";

async fn write(table: &Rows, call: Write, key: &str, text: &str) -> Result<(), Error> {
    let (key, value) = (key.to_string(), row(text));
    match call {
        Write::Set => table.set(key, value).await,
        Write::SetMany => table.set_many([(key, value)]).await,
        Write::SetIfAbsent => table.set_if_absent(key, value, Expiry::DEFAULT).await.map(drop),
    }
}

/// Gives a node whose cancelled write, if it is sent at all, waits in the proxy.
async fn cancel(rig: &Rig, subject: &Subject, call: Write, dropped: Dropped) -> Store {
    let far = rig.far(PATIENT / 2).await;
    let table = subject.on(&far).await;
    // The server then has the call's script, so the request that waits is all that it needs.
    write(&table, call, "warm-up", NEW).await.unwrap();
    rig.site.proxy.hold_from(rig.mark(&subject.name, GIVEN_UP));
    let write = write(&table, call, KEY, GIVEN_UP);
    match dropped {
        Dropped::AfterOnePoll => assert!(write.now_or_never().is_none()),
        Dropped::OnceSent => tokio::select! {
            outcome = write => panic!("a call that was held gave {outcome:?}"),
            () = rig.caught() => {}
        },
    }
    far
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancelled_set_does_not_survive_another_nodes_delete() {
    let _machine = MACHINE.read().await;
    on_both(|rig| async move {
        let mut faults = Vec::new();
        for shape in Shape::ALL {
            for call in [Write::Set, Write::SetMany, Write::SetIfAbsent] {
                for dropped in MOMENTS {
                    let subject = Subject::new(shape, &format!("{call:?}-{dropped:?}"));
                    let far = cancel(&rig, &subject, call, dropped).await;
                    subject.on(&rig.near).await.delete(KEY).await.unwrap();
                    rig.site.proxy.release();
                    drain(&far).await;
                    faults.extend(subject.expect(&rig.near, KEY, None).await);
                }
            }
        }
        faults
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancelled_set_removes_a_loaded_value_and_never_empties_a_written_key() {
    let _machine = MACHINE.read().await;
    on_both(|rig| async move {
        let mut faults = Vec::new();
        for shape in Shape::ALL {
            for dropped in MOMENTS {
                let subject = Subject::new(shape, &format!("loaded-{dropped:?}"));
                subject.load(&subject.on(&rig.near).await, KEY).await;
                let far = cancel(&rig, &subject, Write::Set, dropped).await;
                rig.site.proxy.release();
                drain(&far).await;
                faults.extend(subject.expect(&rig.near, KEY, None).await);
            }
        }
        for shape in [Shape::INITS, Shape::TAGGED_INITS] {
            for dropped in MOMENTS {
                let subject = Subject::new(shape, &format!("written-{dropped:?}"));
                subject.on(&rig.near).await.set(KEY.into(), row(OLD)).await.unwrap();
                let far = cancel(&rig, &subject, Write::Set, dropped).await;
                rig.site.proxy.release();
                drain(&far).await;
                let found = subject.view(&rig.near).await.get(KEY).await.unwrap();
                if found != Some(row(OLD)) && found != Some(row(GIVEN_UP)) {
                    faults.push(format!("{}: the written key is {found:?}", subject.name));
                }
            }
        }
        faults
    })
    .await;
}
