//! The model's calls of `compute`, which queue, and decide, fail or are cancelled at random points.

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::sync::oneshot;

use super::{Clashing, Run, USUAL, Val};
use crate::{Change, ComputeError};

pub(super) struct Compute {
    key: u8,
    call: LocalBoxFuture<'static, Result<Option<Val>, ComputeError<()>>>,
    shown: oneshot::Receiver<Option<Val>>,
    gate: oneshot::Sender<Result<Change<Val>, ()>>,
}

impl Run {
    pub(super) fn start_compute(&mut self, key: u8) {
        let (table, (gate, gated), (show, shown)) =
            (self.table.clone(), oneshot::channel(), oneshot::channel());
        let call = async move {
            let decide = async |seen| {
                show.send(seen).unwrap();
                let inner = table.compute(Clashing(key), async |_| Ok::<_, ()>(Change::Delete));
                assert_eq!(inner.await, Err(ComputeError::Deadlock));
                gated.await.unwrap()
            };
            table.compute(Clashing(key), decide).await
        };
        let mut call = tokio::task::unconstrained(call).boxed_local();
        assert!((&mut call).now_or_never().is_none());
        let mut compute = Compute { key, call, shown, gate };
        let must_wait = self.computes.iter().any(|earlier| earlier.key == key);
        assert_eq!(
            compute.shown.try_recv().ok(),
            (!must_wait).then(|| self.oracle.begin_compute(key))
        );
        self.computes.push(compute);
    }

    /// Ends the oldest, which has its key's turn.
    pub(super) fn finish_compute(&mut self, value: Val) {
        if self.computes.is_empty() {
            return;
        }
        let (Compute { key, call, gate, .. }, (expiry, spans)) =
            (self.computes.remove(0), self.expiry());
        let changes =
            [Change::Keep, Change::Delete, Change::Set(value), Change::SetWith(value, expiry)];
        let change = changes.get(self.rng.usize(..6)).cloned().ok_or(());
        let stands = std::mem::take(&mut self.oracle.cell(key).is_computing);
        match change.as_ref().ok().filter(|_| stands) {
            Some(Change::Delete) => _ = self.oracle.delete(key),
            Some(Change::Set(_)) => _ = self.oracle.set(key, value, USUAL),
            Some(Change::SetWith(..)) => _ = self.oracle.set(key, value, spans),
            _ => {}
        }
        gate.send(change.clone()).unwrap();
        let is_cancelled = change.is_err() && self.rng.bool();
        let result = Some(call).filter(|_| !is_cancelled).map(|call| call.now_or_never().unwrap());
        self.follow_events(Some(key));
        let expected = match change {
            Err(()) => Err(ComputeError::Failed(())),
            Ok(change) if !stands && change != Change::Keep => Err(ComputeError::Conflict),
            Ok(_) => Ok(self.oracle.value(key)),
        };
        assert!(result.is_none_or(|result| result == expected));

        if let Some(next) = self.computes.iter_mut().find(|next| next.key == key) {
            assert!((&mut next.call).now_or_never().is_none());
            assert_eq!(next.shown.try_recv(), Ok(self.oracle.begin_compute(key)));
        }
    }
}
