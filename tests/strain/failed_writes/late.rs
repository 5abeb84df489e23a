//! Writes that time out, and reach the server after their repeats and after later writes.

use std::time::Instant;

use ebbcache::{Error, ErrorKind, Expiry, SharedTable, Store, Table};
use tokio::time::sleep;

use super::rig::*;
use super::tables::*;
use crate::MACHINE;
use crate::fleet::ms;
use crate::servers::site::Kind;

/// Makes a call whose request with `mark` in it stays in the proxy.
async fn time_out<T>(rig: &Rig, mark: &str, call: impl Future<Output = Result<T, Error>>) {
    rig.site.proxy.hold_from(mark);
    assert_eq!(call.await.err().map(|error| error.kind()), Some(ErrorKind::Store), "{mark}");
    rig.caught().await;
}

/// Once it returns, the server has run the request that was held.
async fn deliver_late(rig: &Rig) {
    let (proxy, start) = (&rig.site.proxy, Instant::now());
    proxy.hang_up_on_held();
    // The deadline passed as the call failed. This leaves no doubt of it on the server's clock.
    sleep(SHORT / 5).await;
    proxy.release();
    while proxy.late() > 0 {
        assert!(start.elapsed() < PATIENT, "the server kept the late connection");
        sleep(ms(5)).await;
    }
}

async fn delete_until_it_works(table: &Rows) {
    let failure =
        || async { Vec::from_iter(table.delete(KEY).await.err().map(|it| it.to_string())) };
    assert_eq!(lasting(PATIENT, failure).await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_late_set_does_not_undo_a_delete() {
    let _machine = MACHINE.read().await;
    on_both(|rig| async move {
        let mut faults = Vec::new();
        for shape in Shape::ALL {
            let (subject, far) = (Subject::new(shape, "set"), rig.far(SHORT).await);
            // The server then has the call's script, so the late request is all that it needs.
            subject.on(&rig.near).await.set(KEY.into(), row(NEW)).await.unwrap();
            let table = subject.on(&far).await;
            time_out(&rig, rig.mark(&subject.name, OLD), table.set(KEY.into(), row(OLD))).await;
            delete_until_it_works(&table).await;
            drain(&far).await;
            deliver_late(&rig).await;
            faults.extend(subject.expect(&rig.near, KEY, None).await);
        }
        faults
    })
    .await;
}

async fn late_invalidation(rig: &Rig, shape: Shape, call: Invalidation) -> Option<String> {
    let (subject, far) = (Subject::new(shape, &format!("{call:?}")), rig.far(SHORT).await);
    let near = subject.on(&rig.near).await;
    // The server then has the call's scripts.
    near.set(KEY.into(), row(OLD)).await.unwrap();
    call.run(&subject, &rig.near, &[KEY]).await.unwrap();
    near.set(KEY.into(), row(OLD)).await.unwrap();

    time_out(rig, rig.mark(&subject.name, KEY), call.run(&subject, &far, &[KEY])).await;
    let survivor = || async { Vec::from_iter(subject.expect(&rig.near, KEY, None).await) };
    assert_eq!(lasting(PATIENT, survivor).await, [""; 0], "the repeat never came");
    drain(&far).await;

    near.set(KEY.into(), row(NEW)).await.unwrap();
    deliver_late(rig).await;
    subject.expect(&rig.near, KEY, Some(NEW)).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_late_invalidation_does_not_remove_a_later_written_value() {
    let _machine = MACHINE.read().await;
    on_both(|rig| async move {
        let mut faults = Vec::new();
        for shape in [Shape::INITS, Shape::TAGGED_INITS, Shape::LOADER] {
            for call in [Invalidation::Delete, Invalidation::Clear] {
                faults.extend(late_invalidation(&rig, shape, call).await);
            }
        }
        faults.extend(late_invalidation(&rig, Shape::TAGGED_INITS, Invalidation::Tag).await);
        faults
    })
    .await;
}

async fn counts(store: &Store) -> SharedTable<u32, i64> {
    Table::builder().name("counts").local_ttl(ms(0)).build_shared(store).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_late_increment_adds_nothing() {
    /// Redis is sent its digits, and SQL its bytes, which the proxy can find as text.
    const STEP: i64 = u32::from_be_bytes(*b"slow") as i64;
    let _machine = MACHINE.read().await;
    on_both(|rig| async move {
        let (near, far) = (counts(&rig.near).await, rig.far(SHORT).await);
        near.increment(1, 0, Expiry::NEVER).await.unwrap();
        let table = counts(&far).await;
        let mark = if rig.kind == Kind::Redis { STEP.to_string() } else { "slow".into() };
        time_out(&rig, &mark, table.increment(1, STEP, Expiry::NEVER)).await;
        drain(&far).await;
        deliver_late(&rig).await;
        let count = near.get(&1).await.unwrap();
        Vec::from_iter((count != Some(0)).then(|| format!("the count is {count:?}")))
    })
    .await;
}
