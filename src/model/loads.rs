//! The model's loads, which start, finish, fail and lose their callers at random points.

use std::sync::Arc;
use std::task::Poll;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::sync::oneshot;

use super::{Clashing, Run, USUAL, Val, run_other_tasks};
use crate::{BoxError, Error};

type Caller = LocalBoxFuture<'static, Result<Option<Val>, Error>>;

pub(super) struct Load {
    number: usize,
    key: u8,
    gate: oneshot::Sender<Result<Option<Val>, BoxError>>,
    callers: Vec<Caller>,
}

impl Run {
    pub(super) async fn start_load(&mut self, key: u8) {
        let (gate, gated) = oneshot::channel();
        let (table, started) = (self.table.clone(), Arc::new(()));
        let mark = Arc::downgrade(&started);
        let load = move || {
            drop(started);
            async { gated.await? }
        };
        let call = async move { table.get_via(&Clashing(key), load).await };
        let mut caller = tokio::task::unconstrained(call).boxed_local();
        let polled = futures::poll!(&mut caller).map(|result| result.map_err(drop));

        let (now, hit) = (self.oracle.now, self.oracle.access(key));
        let cell = self.oracle.cell(key);
        let remembers = now < cell.not_found_until.max(cell.failing_until);
        if let Poll::Ready(result) = polled {
            assert!(hit.is_some() || remembers);
            return match hit.is_some() || now < cell.not_found_until {
                true => assert_eq!(result, Ok(hit)),
                false => self.check_failure(key, result),
            };
        }
        // A budget may evict what is remembered, and sends no event.
        assert!(hit.is_none() && (!remembers || self.max.is_some()));
        (cell.not_found_until, cell.failing_until) = (0, 0);
        assert_eq!(mark.upgrade().is_none(), cell.claim.is_none(), "one load a key");
        let number = *cell.claim.get_or_insert(self.serial as usize);
        match self.loads.iter_mut().find(|load| load.number == number) {
            Some(load) => load.callers.push(caller),
            None => self.loads.push(Load { number, key, gate, callers: vec![caller] }),
        }
    }

    /// Gives the key that it may have written.
    pub(super) async fn finish_load(&mut self, value: Val) -> Option<u8> {
        let chosen = self.rng.choice(0..self.loads.len())?;
        let Load { number, key, gate, callers } = self.loads.swap_remove(chosen);
        let result = [Ok(Some(value)), Ok(Some(value)), Ok(None), Err(())][self.rng.usize(..4)];
        gate.send(result.map_err(|()| "down".into())).unwrap();
        run_other_tasks().await;
        self.oracle.finish_load(key, number, result, USUAL);
        for caller in callers {
            let seen = caller.now_or_never().expect("a caller still waits").map_err(drop);
            match result {
                Ok(_) => assert_eq!(seen, result),
                Err(()) => self.check_failure(key, seen),
            }
        }
        Some(key)
    }

    pub(super) fn abandon_load(&mut self) {
        if let Some(chosen) = self.rng.choice(0..self.loads.len()) {
            self.loads[chosen].callers.pop();
        }
    }

    fn check_failure(&mut self, key: u8, seen: Result<Option<Val>, ()>) {
        if seen.is_ok() || self.max.is_none() {
            assert_eq!(seen, self.oracle.stale(key).map(Some).ok_or(()));
        }
    }
}
